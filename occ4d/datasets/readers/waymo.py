"""Occ3D-Waymo: its reader, and its windows in the classes of Occ3D-nuScenes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from occ4d.datasets.labels.semantic import LabelFormat
from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.datasets.readers import occ3d
from occ4d.datasets.readers.boxes import Boxes
from occ4d.datasets.readers.occ3d import Frames, LabelledScene, Record
from occ4d.datasets.readers.occ3d_classes import CLASSES
from occ4d.datasets.readers.scenes import Split
from occ4d.errors import Occ4dError
from occ4d.fileio.pickles import read_pickle
from occ4d.registry import DATASETS

RATE = 10  # Hz, of the files
# Class name → its labels in Occ3D-Waymo's files.
CLASS_MAP = {
    "others": (0,),
    "bicycle": (4, 8),  # cyclist, bicycle
    "car": (1,),  # any vehicle
    "motorcycle": (9,),
    "pedestrian": (2,),
    "traffic_cone": (7,),
    "driveable_surface": (13,),
    "sidewalk": (14,),  # anything walkable
    "manmade": (3, 5, 6, 10),  # sign, traffic light, pole, building
    "vegetation": (11, 12),  # vegetation, trunk
    "free": (23,),
}
WAYMO = LabelFormat(
    "voxel_label",
    dict(camera="final_voxel_state", lidar="origin_voxel_state"),
    {label: CLASSES.index(name) for name, labels in CLASS_MAP.items() for label in labels},
)


@dataclass(frozen=True)
class SplitFiles:
    """The paths of a split in a data root: its labels, its list of frames and its poses."""

    directory: str
    infos: str
    poses: str

    def get_label_path(self, scene: int, frame: int) -> str:
        return f"{self.directory}/{scene:03d}/{frame:03d}_04.npz"


SPLITS = dict(
    train=SplitFiles("training", "waymo_infos_train.pkl", "cam_infos.pkl"),
    val=SplitFiles("validation", "waymo_infos_val.pkl", "cam_infos_vali.pkl"),
)


@DATASETS.register_module()
class Occ3DWaymoDataset(Occ3DDataset):
    """Semantic grids of Occ3D-Waymo. `labelled` names the classes that they can contain.

    Args:
        rate: 10 or 2 frames a second.
    """

    NAME = "occ3d-waymo"
    OFFICIAL: ClassVar = dict(train=(798, None), val=(202, None))
    LABELS = WAYMO
    LABELS_HINT = "Unpack all of that scene's labels, or remove its directory to leave it out."
    METAINFO: ClassVar[dict[str, Any]] = dict(
        Occ3DDataset.METAINFO,
        frame_period=1 / RATE,
        labelled=tuple(name for name in CLASS_MAP if name != "free"),
    )

    def __init__(
        self,
        data_root: str | Path = "data/waymo",
        rate: int = RATE,
        metainfo: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if rate not in (RATE, 2):
            raise Occ4dError(f"Occ3D-Waymo's rate is {rate!r}. Use {RATE} or 2 (Hz).")
        if options.get("ann_file"):
            raise Occ4dError("Occ3D-Waymo finds its pickles in the data root. Remove ann_file.")
        if options.get("labels_root"):
            raise Occ4dError("Occ3D-Waymo has a directory for each split. Remove labels_root.")
        self.rate = int(rate)
        super().__init__(data_root, metainfo=dict(metainfo or {}, frame_period=1 / rate), **options)

    def read_split(self, root: Path, split: str | None, release: str | None) -> Split:
        return read_split(root, split, RATE // self.rate)

    def read_boxes(self) -> tuple[Boxes, Boxes]:
        return {}, {}  # any boxes in the root are of other drives


def read_split(root: Path, split: str | None, stride: int = 1) -> Split[LabelledScene]:
    """Index the scenes of a split that have a directory of labels.

    Args:
        split: `train` or `val`; None reads each that the root has a directory for.
        stride: keep every n-th frame of the split's complete list, in time order.
    """
    occ3d.check_root(root)
    if split not in (None, *SPLITS):
        raise Occ4dError(f"Occ3D-Waymo has no split {split!r}. Use {' or '.join(SPLITS)}.")
    requested = [files for name, files in SPLITS.items() if split in (None, name)]
    parts = [
        _read_split_files(root, files, stride)
        for files in requested
        if (root / files.directory).is_dir()
    ]
    if not (scenes := [scene for part in parts for scene in part.scenes]):
        raise Occ4dError(
            f"{root} has no scene in {' or '.join(files.directory + '/' for files in requested)}. "
            "Point --data-root at an Occ3D-Waymo download, or at a demo world with the part "
            "`waymo`."
        )
    listed, synthetic = sum(p.scenes_listed for p in parts), any(p.synthetic for p in parts)
    return Split(split or "all", None, scenes, listed, synthetic)


def _read_split_files(root: Path, files: SplitFiles, stride: int) -> Split[LabelledScene]:
    source, listed = root / files.infos, set()
    frames: dict[int, Frames] = defaultdict(dict)
    with occ3d.translate_format_errors(source):
        infos = sorted(read_pickle(source), key=lambda info: int(info["timestamp"]))
        for position, info in enumerate(infos):
            index = int(info["image"]["image_idx"])
            scene, frame = divmod(index % 1_000_000, 1000)
            listed.add(scene)
            # The position continues across scenes, including absent ones, to select I²-World's
            # frames.
            if position % stride == 0:
                frames[scene][f"{index:07d}"] = dict(time=info["timestamp"], at=(scene, frame))
        synthetic = any("synthetic" in info for info in infos)
    del infos  # it may take gigabytes, and so may the poses
    parse = partial(_convert_info, files, read_pickle(root / files.poses))
    scenes = [
        occ3d.build_scene(root, f"{files.directory}-{scene:03d}", frames[scene], source, parse)
        for scene in sorted(frames)
        if (root / files.get_label_path(scene, 0)).parent.is_dir()
    ]
    scenes = [replace(scene, pose_file=root / files.poses) for scene in scenes]
    return Split(files.directory, None, scenes, len(listed), synthetic)


def _convert_info(files: SplitFiles, poses: Any, info: Record) -> Record:
    """Convert a frame's `info` to a record of Occ3D-nuScenes' `annotations.json`."""
    scene, frame = info["at"]
    try:
        pose = occ3d.to_pose_record(poses[scene][frame][0]["ego2global"])
    except (LookupError, TypeError):
        raise ValueError(f"{files.poses} has no pose for it") from None
    except ValueError as error:
        raise ValueError(f"in {files.poses}, {error}") from None
    return dict(timestamp=info["time"], ego_pose=pose, gt_path=files.get_label_path(scene, frame))
