"""Ego poses from CSV files. The ego frame has x forward, y left and z up."""

from pathlib import Path

from scipy.spatial.transform import Rotation

from occ4d.datasets.checks.issues import report_issue
from occ4d.datasets.readers.occ3d import Frames, LabelledScene, build_scene
from occ4d.datasets.recordings.csv_files import (
    Columns,
    parse_count,
    parse_number,
    parse_radians,
    read_csv,
)
from occ4d.datasets.recordings.description import format_token, get_label_path

POSE_COLUMNS = ("frame", "time", "x", "y", "z", "qw", "qx", "qy", "qz")
_SCHEMAS: list[Columns] = [
    dict.fromkeys(POSE_COLUMNS[1:], parse_number),
    dict.fromkeys(POSE_COLUMNS[1:5], parse_number)
    | dict.fromkeys(("roll", "pitch", "yaw"), parse_radians),
]


def read_drive(path: Path, name: str, numbered: bool = True) -> LabelledScene:
    """Read a drive from a CSV file of poses. It needs a `frame` column only if `numbered`."""
    frames: Frames = {}
    for location, row in read_csv(
        path, *({"frame": parse_count, **f} if numbered else f for f in _SCHEMAS)
    ):
        if (token := format_token(row.get("frame", len(frames)))) in frames:
            report_issue(location, f"{location} repeats frame {row['frame']}. Remove one.")
        if "yaw" in row:
            rotation = Rotation.from_euler("xyz", [row["roll"], row["pitch"], row["yaw"]])
            row |= zip(("qx", "qy", "qz", "qw"), rotation.as_quat(), strict=True)
        values = [row[key] for key in POSE_COLUMNS[2:]]
        pose = dict(translation=values[:3], rotation=values[3:])
        frames[token] = dict(
            timestamp=row["time"] * 1e6, ego_pose=pose, gt_path=get_label_path(token)
        )
    return build_scene(path.parent, name, frames, path)
