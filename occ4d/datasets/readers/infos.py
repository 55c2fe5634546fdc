"""The reader of other projects' info pickles, which list one split's frames of Occ3D-nuScenes.

| Format | Records | Scene | Pose |
|---|---|---|---|
| OccWorld | `infos`, by scene | The key | Translation and quaternion |
| I²-World, BEVDet | `infos` | In `occ_path` | The same |
| MMDetection3D v1 | `infos` | The token's directory | The same |
| MMDetection3D v2 | `data_list` | The token's directory | A matrix |
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from occ4d.datasets.checks.issues import report_issue
from occ4d.datasets.readers import nuscenes_tables, occ3d
from occ4d.datasets.readers.label_directory import find_label_directory
from occ4d.datasets.readers.occ3d import Frames, LabelledScene, Record
from occ4d.datasets.readers.scenes import DEMO_SCENES, Split
from occ4d.errors import Occ4dError
from occ4d.fileio.pickles import read_pickle

_MAX_SECONDS = 1e11  # as Unix time, the year 5138; in microseconds, the second day of 1970


@dataclass(frozen=True)
class PickledSplit(Split[LabelledScene]):
    """A split that a pickle defines.

    Attributes:
        misnamed: whether its name is that of a known split with different scenes or frames.
    """

    misnamed: bool


def read_split(
    root: Path,
    source: Path,
    split: str | None,
    release: str | None,
    labels_root: Path | None = None,
    prediction_roots: Collection[Path] = (),
) -> PickledSplit:
    """Index the frames that the pickle `source` lists.

    Args:
        split: the name to report, which selects no frames. None uses the file's name.
        labels_root, prediction_roots: as in `occ3d.read_split`.
    """
    occ3d.check_root(root)
    if not source.is_file():
        raise Occ4dError(f"{source} is missing. Give ann_file in the data root, or as a full path.")
    labels_root = labels_root or find_label_directory(root, prediction_roots)
    with occ3d.translate_format_errors(source):
        frames = _group_by_scene(read_pickle(source), labels_root, source)
        available = [name for name in sorted(frames) if (labels_root / name).is_dir()]
        scenes = [
            occ3d.build_scene(root, name, frames[name], source, _convert_info) for name in available
        ]
    scenes = [occ3d.relocate_labels(scene, labels_root) for scene in scenes]
    if not scenes:
        raise Occ4dError(
            f"{root} has labels for no scene of {source}. Point --data-root at the directory that "
            "contains gts/."
        )
    with occ3d.translate_format_errors(root / occ3d.ANNOTATIONS):
        index, name = occ3d.read_annotations(root) or {}, split or source.stem
        misnamed = _is_misnamed(frames, name, index, root)
        release = release or index.get("release")
    synthetic = "synthetic" in index or any(scene.startswith(DEMO_SCENES) for scene in available)
    return PickledSplit(name, release, scenes, len(frames), synthetic, misnamed)


def _group_by_scene(content: Any, labels_root: Path, source: Path) -> dict[str, Frames]:
    records = content.get("infos", content.get("data_list")) if isinstance(content, dict) else None
    if isinstance(records, dict) and all(
        isinstance(scene_records, list | tuple) for scene_records in records.values()
    ):
        scene_record_pairs = [(scene, record) for scene in records for record in records[scene]]
    elif not isinstance(records, list):
        raise Occ4dError(
            f"{source} has neither `infos` nor `data_list`. Name an info pickle of OccWorld, "
            "I²-World, BEVDet or MMDetection3D as ann_file."
        )
    elif all("occ_path" in record for record in records):
        scene_record_pairs = [(_parse_scene_name(record["occ_path"]), record) for record in records]
    else:
        scene_record_pairs = list(
            zip(_find_scenes(records, labels_root, source), records, strict=True)
        )
    frames: dict[str, Frames] = defaultdict(dict)
    for scene, record in scene_record_pairs:
        if (token := record["token"]) in frames[scene]:
            frame = f"frame {token} of {scene}"
            report_issue(frame, f"{source} lists {frame} twice. Remove one.")
        frames[scene][token] = record
    return dict(frames)


def _parse_scene_name(occ_path: str) -> str:
    """Return the scene of a path that ends in `<scene>/<token>`.

    The prefix is ignored: it is the data root of whoever wrote the file.
    """
    return PureWindowsPath(occ_path.removesuffix("labels.npz")).parent.name  # either separator


def _find_scenes(records: list[Record], labels_root: Path, source: Path) -> list[str]:
    scenes = {directory.name: directory.parent.name for directory in labels_root.glob("*/*")}
    tokens = [record["token"] for record in records]
    # Without scene names, an absent scene is indistinguishable from missing frames in a present
    # one.
    if missing := [token for token in tokens if token not in scenes]:
        raise Occ4dError(
            f"{labels_root} lacks {len(missing)} of the {len(tokens)} frames of {source}, such as "
            f"{missing[0]}. Unpack all of the labels, or use a pickle that names its scenes."
        )
    return [scenes[token] for token in tokens]


def _convert_info(info: Record) -> Record:
    """Convert a frame's `info` to a record of `annotations.json`."""
    if "ego2global" in info and "ego2global_rotation" not in info:
        pose = occ3d.to_pose_record(info["ego2global"])
    else:
        pose = {key: info[f"ego2global_{key}"] for key in ("translation", "rotation")}
    time = float(info["timestamp"])
    return dict(timestamp=time * 1e6 if time < _MAX_SECONDS else time, ego_pose=pose)


def _is_misnamed(frames: Mapping[str, Frames], split: str, index: Record, root: Path) -> bool:
    """Return whether `frames` differ from the root's list for `split`, or else the official one."""
    listed = index.get(f"{split}_split") or nuscenes_tables.read_splits(root).get(split)
    if listed is None:
        return False
    scene_infos = index.get("scene_infos", {})
    return set(listed) != set(frames) or any(
        set(scene_infos[scene]) != set(frames[scene]) for scene in frames if scene in scene_infos
    )
