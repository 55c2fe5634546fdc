"""The reader of Occ3D-nuScenes: `gts/`, with `annotations.json` or the nuScenes tables."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from occ4d.datasets.checks.issues import report_issue
from occ4d.datasets.checks.limits import MAX_POSITION
from occ4d.datasets.readers import nuscenes_tables
from occ4d.datasets.readers.label_directory import DEFAULT_NAME, find_label_directory
from occ4d.datasets.readers.scenes import NO_MOTION, Scene, Split, check_names, choose_split
from occ4d.errors import Occ4dError
from occ4d.fileio.caches import parse_with_cache
from occ4d.fileio.files import read_json
from occ4d.geometry.poses import build_pose_matrix, is_rigid

ANNOTATIONS = "annotations.json"
Record = dict[str, Any]
Frames = dict[str, Record]  # by sample token


@dataclass(frozen=True)
class LabelledScene(Scene):
    label_paths: list[str]
    pose_file: Path


def read_split(
    root: Path,
    split: str | None,
    release: str | None = None,
    labels_root: Path | None = None,
    prediction_roots: Collection[Path] = (),
) -> Split[LabelledScene]:
    """Index one split of a data root.

    Args:
        split: its name; None reads every scene.
        release: a directory of nuScenes tables to take the poses from. By default they come from
            `annotations.json`, or else from the release that `choose_release` selects.
        labels_root: the directory of the labels. By default it is searched for, unless the index
            names other paths than those in `gts/`.
        prediction_roots: directories that the search excludes.
    """
    check_root(root)
    source = root / ANNOTATIONS
    with translate_format_errors(source):
        index = read_annotations(root)
        use_annotations = index is not None and release in (None, index.get("release"))
    if not use_annotations:
        release = _choose_release(root, release, split)
        source = root / release
    with translate_format_errors(source):
        if index is not None and use_annotations:
            release, frames = index.get("release"), index["scene_infos"]
            splits = {k.removesuffix("_split"): index[k] for k in index if k.endswith("_split")}
        else:
            frames = parse_with_cache(source, nuscenes_tables.read_keyframes)
            splits = nuscenes_tables.read_splits(source)
        split, names, listed = choose_split(splits, frames, split, source)
        scenes = [build_scene(root, name, frames[name], source) for name in names]
    if not use_annotations:
        scenes = [replace(scene, pose_file=source / "ego_pose.json") for scene in scenes]
    default = root / DEFAULT_NAME
    if labels_root is None and all(
        Path(path).is_relative_to(default) for scene in scenes for path in scene.label_paths[:1]
    ):
        labels_root = find_label_directory(root, prediction_roots)
    if labels_root is not None and labels_root != default:
        scenes = [relocate_labels(scene, labels_root) for scene in scenes]
    synthetic = index is not None and "synthetic" in index
    return Split(split, release, scenes, listed, synthetic)


def relocate_labels(scene: LabelledScene, labels_root: Path) -> LabelledScene:
    paths = [f"{labels_root}/{scene.name}/{token}/labels.npz" for token in scene.tokens]
    return replace(scene, label_paths=paths)


def check_root(root: Path) -> None:
    if not root.is_dir():
        raise Occ4dError(
            f"The data root {root} does not exist. Point --data-root at an Occ3D download, or "
            "write the demo world with `occ4d synth`."
        )


@contextmanager
def translate_format_errors(source: Path) -> Iterator[None]:
    """Convert errors from an unexpected structure of `source` to an Occ4dError that names it."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise Occ4dError(
            f"{source} is incomplete or of another format ({error!r:.100}). Download it again."
        ) from None


def read_annotations(root: Path) -> Record | None:
    source = root / ANNOTATIONS
    return parse_with_cache(source, _parse_annotations) if source.exists() else None


def _parse_annotations(source: Path) -> Record:
    return read_json(source, object_hook=_drop_cameras)


def to_pose_record(world_from_ego: ArrayLike) -> Record:
    """Convert a (4, 4) matrix to an `ego_pose` record. Raise ValueError unless it is rigid."""
    pose = np.array(world_from_ego, dtype=np.float64)
    if pose.shape != (4, 4):
        raise ValueError("its pose is not a 4 x 4 matrix")
    if not (np.isfinite(pose).all() and is_rigid(pose)):
        raise ValueError("its pose is not a rotation and a translation")
    _check_position(pose[:3, 3])
    x, y, z, w = Rotation.from_matrix(pose[:3, :3]).as_quat()
    return dict(translation=pose[:3, 3], rotation=(w, x, y, z))


def _check_position(position: Iterable[float]) -> None:
    if max(map(abs, position)) > MAX_POSITION:
        raise ValueError(f"its translation exceeds {MAX_POSITION:g} m, so it is not in metres")


def _drop_cameras(record: Record) -> Record:
    record.pop("camera_sensor", None)  # most of the file
    return record


def _choose_release(root: Path, requested: str | None, split: str | None) -> str:
    if not nuscenes_tables.list_releases(root):
        problem = (
            f"no release {requested}"
            if requested
            else "neither annotations.json nor nuScenes tables"
        )
        raise Occ4dError(
            f"{root} has {problem}. Point --data-root at the directory that contains gts/."
        )
    return nuscenes_tables.choose_release(root, requested, split)


def build_scene(
    root: Path, name: str, frames: Frames, source: Path, parse: Callable[[Record], Record] = dict
) -> LabelledScene:
    """Check a scene's frames, and put them in time order.

    Args:
        source: the file that lists them.
        parse: turns a record into one of `annotations.json`, with `timestamp` in microseconds,
            `ego_pose`, and `gt_path` unless that is the default path.
    """
    if not frames:
        report_issue(name, f"{source} lists no frame for {name}. Remove it from its split.")
    by_time: dict[float, tuple[str, str, list[float]]] = {}
    for token, record in frames.items():
        frame, pose_vector = f"frame {token} of {name}", list(NO_MOTION)
        with _report_frame_errors(source, frame):
            check_names(name, token)
            record = parse(record)
            with _report_frame_errors(source, frame):  # its time and its file can still be checked
                pose_vector = _parse_pose_vector(record["ego_pose"])
            if not np.isfinite(time := float(record["timestamp"]) / 1e6):
                raise ValueError("its timestamp is not finite")
            if time in by_time:
                raise ValueError("two frames share a timestamp")
            path = record.get("gt_path", f"gts/{name}/{token}/labels.npz").replace("\\", "/")
            by_time[time] = token, str(root / path), pose_vector
    times = sorted(by_time)
    tokens, paths, poses = ([by_time[time][part] for time in times] for part in range(3))
    vectors = torch.tensor(poses, dtype=torch.float64).reshape(-1, 7)
    return LabelledScene(
        name=name,
        tokens=list(map(str, tokens)),
        times=np.array(times),
        world_from_ego=build_pose_matrix(*vectors.split([3, 4], dim=1)).numpy(),
        label_paths=list(map(str, paths)),
        pose_file=source,
    )


@contextmanager
def _report_frame_errors(source: Path, frame: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        report_issue(frame, f"{source}: fix or remove {frame}: {problem}.")


def _parse_pose_vector(pose: Record) -> list[float]:
    """Return the translation and the quaternion of `pose` as seven validated numbers."""
    x, y, z = map(float, pose["translation"])
    qw, qx, qy, qz = rotation = list(map(float, pose["rotation"]))
    if not np.isfinite([x, y, z]).all():
        raise ValueError("its translation is not finite")
    _check_position((x, y, z))
    if not abs(np.linalg.norm(rotation) - 1) < 0.01:
        raise ValueError("its rotation is not a unit quaternion")
    return [x, y, z, qw, qx, qy, qz]
