"""The reader of recordings: `<split>/<scene>/`, with poses and labels, or images and boxes."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from occ4d.datasets.checks.issues import report_errors, report_issue
from occ4d.datasets.checks.limits import MAX_BOX_SIDE, MAX_POSITION
from occ4d.datasets.readers.nuscenes import SensorScene
from occ4d.datasets.readers.nuscenes_index import BOX, to_pose_matrices
from occ4d.datasets.readers.occ3d import LabelledScene
from occ4d.datasets.readers.scenes import DEMO_SCENES, Split, choose_split
from occ4d.datasets.recordings.csv_files import (
    Columns,
    parse_count,
    parse_name,
    parse_number,
    parse_radians,
    read_csv,
)
from occ4d.datasets.recordings.description import (
    BOXES,
    IMPORT_RECORD,
    POSES,
    Description,
    format_token,
)
from occ4d.datasets.recordings.pose_files import read_drive
from occ4d.geometry.poses import extract_quaternion

RATE_TOLERANCE = 0.1  # the maximum relative difference of the median step from the period
_FULL_VISIBILITY = 4  # nuScenes' highest visibility


def _parse_length(cell: str) -> float:
    if not 0 < (length := parse_number(cell)) <= MAX_BOX_SIDE:
        raise ValueError(f"a positive number of metres, at most {MAX_BOX_SIDE:g}")
    return length


def _parse_coordinate(cell: str) -> float:
    if abs(coordinate := parse_number(cell)) > MAX_POSITION:
        raise ValueError(f"metres, from -{MAX_POSITION:g} to {MAX_POSITION:g}")
    return coordinate


BOX_COLUMNS: Columns = {
    **{"frame": parse_count, "track": parse_name, "class": parse_name},
    **dict.fromkeys(("x", "y", "z"), _parse_coordinate),
    **dict.fromkeys(("length", "width", "height"), _parse_length),
    "yaw": parse_radians,
}
BoxRows = dict[tuple[int, str], dict]  # by frame and track


@dataclass(frozen=True)
class Drive(LabelledScene):
    directory: Path


def find_drives(root: Path) -> dict[str, Path]:
    """Map scene names to directories.

    Scenes that are still being written are hidden and skipped.
    """
    parts = (POSES, "labels", "images")
    directories = {path.parent for path in root.glob("[!.]*/[!.]*/*") if path.name in parts}
    directories |= {path for path in root.glob("[!.]*/[!.]*") if not path.exists()}  # broken links
    drives: dict[str, Path] = {}
    for directory in sorted(directories):
        if (first := drives.setdefault(directory.name, directory)) != directory:
            report_issue(directory, f"{directory} has the name of {first}. Rename one.")
    return drives


def read_split(root: Path, split: str | None, description: Description) -> Split[Drive]:
    drives, splits = find_drives(root), defaultdict(list)
    for scene, directory in drives.items():
        splits[directory.parent.name].append(scene)
    split, names, _ = choose_split(splits, drives, split, root)
    scenes = []
    for scene in names:
        with report_errors(drives[scene] / POSES):
            scenes.append(read_scene(drives[scene], scene, description))
    demo_scenes = (drives[name] for name in names if name.startswith(DEMO_SCENES))
    synthetic = any((directory / IMPORT_RECORD).exists() for directory in demo_scenes)
    return Split(split, None, scenes, len(scenes), synthetic)


def read_scene(directory: Path, scene: str, description: Description) -> Drive:
    drive, rate = read_drive(directory / POSES, scene), description.frame_rate
    # With fewer steps, the median is unreliable, since one step may be a gap.
    if len(steps := np.diff(drive.times)) > 2 and abs(np.median(steps) * rate - 1) > RATE_TOLERANCE:
        report_issue(
            directory / POSES,
            f"The frames of {directory / POSES} are {np.median(steps):.3g} s apart, but the "
            f"recording's frame_rate is {rate:g} Hz. Correct it, or give times in seconds.",
        )
    return Drive(**vars(drive), directory=directory)


def build_sensor_scene(drive: Drive, description: Description) -> SensorScene:
    """Convert `drive` to the scene type of camera data sets.

    Without `boxes.csv` it has no boxes.
    """
    names, rig, frames = list(description.cameras), description.cameras.values(), len(drive.tokens)
    files = [
        [
            camera.get_image_path(name, token).encode()
            for name, camera in zip(names, rig, strict=True)
        ]
        for token in drive.tokens
    ]
    ego_from_cameras = np.array([camera.ego_from_camera for camera in rig])
    sensors = dict(
        file=np.array(files).reshape(frames, len(rig)),
        world_from_sensor=drive.world_from_ego[:, None] @ ego_from_cameras,
        intrinsics=np.tile([camera.intrinsics for camera in rig], (frames, 1, 1, 1)),
        image_size=np.tile([camera.size[::-1] for camera in rig], (frames, 1, 1)),
    )
    boxes = np.zeros(0, BOX)
    with report_errors(drive.directory / BOXES):
        boxes = read_boxes(drive, description) if (drive.directory / BOXES).exists() else boxes
    return SensorScene(
        name=drive.name,
        tokens=drive.tokens,
        times=drive.times,
        world_from_ego=drive.world_from_ego,
        root=drive.directory,
        token=drive.name,
        first_frame=0,
        frames=sensors,
        boxes=boxes,
        channels=names,
        categories=description.classes[:-1],
    )


def add_box(rows: BoxRows, frame: int, row: dict, location: str, classes: list[str]) -> None:
    if row["class"] not in classes:
        report_issue(location, f"{location} has class {row['class']!r}. Use {', '.join(classes)}.")
    elif rows.setdefault((frame, row["track"]), row) is not row:
        report_issue(
            location, f"{location} repeats a track in its frame. Use one track per object."
        )


def read_boxes(drive: Drive, description: Description) -> NDArray:
    """Return `BOX` records in the world frame, sorted by frame and track."""
    frames = {token: frame for frame, token in enumerate(drive.tokens)}
    classes = description.classes[:-1]
    rows: BoxRows = {}
    for location, row in read_csv(drive.directory / BOXES, BOX_COLUMNS):
        if (frame := frames.get(format_token(row["frame"]))) is None:
            report_issue(
                location,
                f"{location} is in frame {row['frame']}, which has no pose. Add it to {POSES}.",
            )
        else:
            add_box(rows, frame, row, location, classes)
    return build_boxes(rows, drive.world_from_ego, classes)


def build_boxes(rows: BoxRows, world_from_ego: NDArray, classes: list[str]) -> NDArray:
    """Convert rows in the ego frames of (N, 4, 4) poses to the records of `read_boxes`."""
    tracks = {track: n for n, track in enumerate(sorted({track for _, track in rows}))}
    boxes, keys = np.zeros(len(rows), BOX), sorted(rows)

    def stack_columns(*names: str) -> NDArray:
        return np.array([[rows[key][name] for name in names] for key in keys]).reshape(
            -1, len(names)
        )

    boxes["frame"], boxes["track"] = [f for f, _ in keys], [tracks[track] for _, track in keys]
    boxes["category"] = [classes.index(rows[key]["class"]) for key in keys]
    boxes["size"], boxes["visibility"] = (
        stack_columns("length", "width", "height"),
        _FULL_VISIBILITY,
    )
    half_angles = stack_columns("yaw") / 2
    quaternions = np.cos(half_angles) * (1, 0, 0, 0) + np.sin(half_angles) * (0, 0, 0, 1)
    poses = world_from_ego[boxes["frame"]] @ to_pose_matrices(
        np.hstack([stack_columns(*"xyz"), quaternions])
    )
    boxes["pose"] = np.hstack([poses[:, :3, 3], extract_quaternion(torch.from_numpy(poses))])
    return boxes
