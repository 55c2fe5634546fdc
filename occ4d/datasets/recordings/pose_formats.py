"""Readers of other tools' pose files. All return `world_from_ego`: x forward, y left and z up."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.checks.pose_errors import (
    CAMERA_FROM_EGO,
    Y_FORWARD_FROM_EGO,
    Z_DOWN_FROM_EGO,
    Poses,
)
from occ4d.datasets.checks.pose_plausibility import (
    MIN_FORWARD_FRACTION,
    compute_forward_fraction,
    compute_max_distance,
)
from occ4d.datasets.readers.occ3d import build_scene, to_pose_record
from occ4d.datasets.recordings.csv_files import parse_count, parse_number, read_text
from occ4d.datasets.recordings.pose_files import read_drive
from occ4d.errors import ArgumentError, Occ4dError

Line = tuple[int, str]  # its number, from 1, and its text
TimedPoses = tuple[NDArray[np.float64], Poses]

# `axes` → `sensor_from_ego`
SENSOR_AXES = {
    "camera": CAMERA_FROM_EGO,
    "ego": np.eye(4),
    "y-forward": Y_FORWARD_FROM_EGO,
    "z-down": Z_DOWN_FROM_EGO,
}
MIN_INFERENCE_DISTANCE = 2.0  # metres from the start, below which the direction may be noise
_EUROC_HEADER = re.compile(r"\W*time[^,;\t]*\W+p_(RS_R_)?x", re.IGNORECASE)
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_MAX_SECONDS = 1e11  # as Unix time, the year 5138
_READER_BY_COLUMN_COUNT = {
    8: "read_tum_poses",
    12: "read_kitti_poses",
    13: "read_kitti360_poses",
    17: "read_kitti360_poses",
}


def read_csv_poses(path: str | Path) -> TimedPoses:
    """Return (N,) times in seconds and (N, 4, 4) `world_from_ego`, in time order.

    The columns are `time`, `x`, `y`, `z` and either `qw`, `qx`, `qy`, `qz` or, in radians, `roll`,
    `pitch`, `yaw`. A TUM or EuRoC file is recognised, and read with `axes="ego"`.
    """
    header, lines = _read_lines(path)
    if _EUROC_HEADER.match(header):
        return read_euroc_poses(path)
    if re.fullmatch(r"([-+.\deE]+\s+){7}[-+.\deE]+", lines[0][1]):
        return read_tum_poses(path)
    drive = read_drive(Path(path), "its rows", numbered=False)
    return drive.times, drive.world_from_ego


def read_tum_poses(path: str | Path, axes: str = "ego") -> TimedPoses:
    """Return (N,) seconds and (N, 4, 4) `world_from_ego` from lines `time x y z qx qy qz qw`.

    Args:
        axes: of the sensor whose poses these are; a key of `SENSOR_AXES`.
    """
    header, lines = _read_lines(path)
    expected = "8 numbers: time x y z qx qy qz qw"
    if _EUROC_HEADER.match(header):  # it may have 8 columns too, in another order
        raise Occ4dError(f"{path} has the header of a EuRoC file. Use read_euroc_poses.")
    rows = np.array([_parse_numbers(path, line, (8,), expected) for line in lines])
    if (max_time := rows[:, 0].max()) > _MAX_SECONDS:
        raise Occ4dError(
            f"{path} has the time {max_time:.3g}. Give seconds, or use read_euroc_poses."
        )
    return _build_timed_poses(path, lines, _order_quaternions(rows, header, "xyzw"), axes)


def read_euroc_poses(path: str | Path, axes: str = "ego") -> TimedPoses:
    """Read like `read_tum_poses`, from rows of nanoseconds, x, y, z, qw, qx, qy, qz.

    Further columns are ignored.
    """
    header, lines = _read_lines(path)
    lines = [(line_number, ",".join(_SEPARATOR.split(text)[:8])) for line_number, text in lines]
    expected = "8 numbers: nanoseconds, x, y, z, qw, qx, qy, qz"
    rows = np.array([_parse_numbers(path, line, (8,), expected) for line in lines])
    for (line_number, _), time in zip(lines, rows[:, 0], strict=True):
        if time % 1:  # such as TUM's seconds
            raise Occ4dError(f"Line {line_number} of {path} is no pose. Give {expected}.")
    rows[:, 0] /= 1e9
    return _build_timed_poses(path, lines, _order_quaternions(rows, header, "wxyz"), axes)


def read_kitti_poses(
    path: str | Path, calibration: str | Path | None = None, axes: str | None = None
) -> Poses:
    """Return (N, 4, 4) `world_from_ego` from a file with a 3 x 4 matrix in each line.

    Args:
        calibration: the sequence's `calib.txt`. A camera's poses then become the Velodyne's, by its
            `Tr`. Otherwise the ego frame is at the sensor.
        axes: of the sensor; a key of `SENSOR_AXES`. KITTI's files have a camera's, and those of
            LiDAR odometry the LiDAR's, so by default the direction of travel decides.
    """
    poses = np.array([_parse_matrix(path, line) for line in _read_lines(path)[1]])
    axes = _infer_axes(poses) if axes is None else axes
    sensor_from_ego = _get_sensor_from_ego(axes)
    if calibration is not None:
        lines = [line for line in _read_lines(calibration)[1] if line[1].startswith("Tr:")]
        if not lines:
            raise Occ4dError(f"{calibration} has no line `Tr:`. Use the one that has the LiDAR's.")
        camera_from_lidar = _parse_matrix(calibration, (lines[0][0], lines[0][1][3:]))
        sensor_from_ego = camera_from_lidar if axes == "camera" else sensor_from_ego
    return np.linalg.inv(sensor_from_ego) @ poses @ sensor_from_ego


def read_kitti360_poses(path: str | Path) -> tuple[NDArray[np.int64], Poses]:
    """Return (N,) frame numbers, which have gaps, and (N, 4, 4) `world_from_ego` at the sensor.

    `poses.txt` has the IMU's 3 x 4 matrices (x forward, y right, z down), and `cam0_to_world.txt`
    the camera's 4 x 4 ones. The world frame, which has z up, is kept.
    """
    frames, poses = [], []
    for line_number, text in _read_lines(path)[1]:
        expected = "a frame number and a rigid matrix as 12 or 16 numbers"
        frame, *values = _parse_numbers(path, (line_number, text), (13, 17), expected)
        try:
            frames.append(np.int64(parse_count(f"{frame:.1f}")))
            matrix = np.reshape(values if len(values) == 16 else [*values, 0, 0, 0, 1], (4, 4))
            to_pose_record(matrix)
        except (ValueError, OverflowError):
            raise Occ4dError(f"Line {line_number} of {path} is no pose. Give {expected}.") from None
        poses.append(matrix @ (CAMERA_FROM_EGO if len(values) == 16 else Z_DOWN_FROM_EGO))
    return np.array(frames), np.array(poses)


def read_times(path: Path) -> NDArray[np.float64]:
    """Return the (N,) seconds of a file with one in each line, such as KITTI's `times.txt`."""
    times = []
    for line_number, text in _read_lines(path)[1]:
        try:
            times.append(parse_number(text))
        except ValueError as requirement:
            raise Occ4dError(
                f"Line {line_number} of {path} is no time. Give {requirement}."
            ) from None
    return np.array(times)


def is_kitti_file(path: Path) -> bool:
    """Return whether the first row of a pose file is a 3 x 4 matrix."""
    return bool(re.fullmatch(r"([-+.\deE]+[\s,;]+){11}[-+.\deE]+", _read_lines(path)[1][0][1]))


def _infer_axes(poses: Poses) -> str:
    """Return the axes in which the ego clearly drives forward, or else `camera`."""
    if compute_max_distance(poses) >= MIN_INFERENCE_DISTANCE:
        for axes, sensor_from_ego in SENSOR_AXES.items():
            if compute_forward_fraction(poses @ sensor_from_ego) > MIN_FORWARD_FRACTION:
                return axes
    return "camera"


def _get_sensor_from_ego(axes: str) -> NDArray[np.float64]:
    if axes not in SENSOR_AXES:
        raise ArgumentError(f"`axes` is {axes!r}. Use {', '.join(SENSOR_AXES)}.")
    return SENSOR_AXES[axes]


def _order_quaternions(rows: NDArray[np.float64], header: str, default: str) -> NDArray[np.float64]:
    """Return (N, 8) rows with qw first. An order in `header` overrides `default`."""
    order = "".join(re.findall(r"\bq_?(?:rs_)?([wxyz])\b", header.lower()))
    order = order if sorted(order) == sorted(default) else default
    return rows[:, [0, 1, 2, 3, *(4 + order.index(name) for name in "wxyz")]]


def _build_timed_poses(
    path: str | Path, lines: Sequence[Line], rows: NDArray[np.float64], axes: str
) -> TimedPoses:
    """Validate and sort (N, 8) rows of seconds, x, y, z, qw, qx, qy, qz."""
    records = {
        str(line_number): dict(
            timestamp=row[0] * 1e6, ego_pose=dict(translation=row[1:4], rotation=row[4:])
        )
        for (line_number, _), row in zip(lines, rows.tolist(), strict=True)
    }
    scene = build_scene(Path(path).parent, "its lines", records, Path(path))
    sensor_from_ego = _get_sensor_from_ego(axes)
    poses = scene.world_from_ego @ sensor_from_ego
    # Odometry's world is the first sensor frame, which needs the same change of axes to have z up.
    if np.median(poses[:, 2, 2]) < 0.5:
        poses = np.linalg.inv(sensor_from_ego) @ poses
    return scene.times, poses


def _read_lines(path: str | Path) -> tuple[str, list[Line]]:
    """Return the last comment before the data, and the lines that are not blank or comments."""
    header, lines = "", list[Line]()
    for line_number, text in enumerate(map(str.strip, read_text(Path(path)).splitlines()), 1):
        if text.startswith("#") or _EUROC_HEADER.match(text):
            header = header if lines else text
        elif text:
            lines.append((line_number, text))
    if not lines:
        raise Occ4dError(f"{path} is empty. Copy it again.")
    return header, lines


def _parse_numbers(
    path: str | Path, line: Line, column_counts: Sequence[int], expected: str
) -> list[float]:
    line_number, text = line
    cells, hint = _SEPARATOR.split(text.strip()), f"Give {expected}"
    if len(cells) in column_counts:
        with suppress(ValueError):
            return list(map(parse_number, cells))
    elif len(cells) in _READER_BY_COLUMN_COUNT:
        reader = "read_csv_poses" if "," in text else _READER_BY_COLUMN_COUNT[len(cells)]
        hint = f"It has {len(cells)} columns. {hint}, or use {reader}"
    raise Occ4dError(f"Line {line_number} of {path} is no pose. {hint}.")


def _parse_matrix(path: str | Path, line: Line) -> NDArray[np.float64]:
    expected = "a rigid 3 x 4 matrix as 12 numbers"
    matrix = np.reshape([*_parse_numbers(path, line, (12,), expected), 0, 0, 0, 1], (4, 4))
    try:
        to_pose_record(matrix)
    except ValueError:
        raise Occ4dError(f"Line {line[0]} of {path} is no pose. Give {expected}.") from None
    return matrix
