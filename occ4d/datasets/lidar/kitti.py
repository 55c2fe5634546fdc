"""The reader of KITTI-style sequences: `velodyne/*.bin`, `poses.txt` and `times.txt`."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.checks.pose_errors import CAMERA_FROM_EGO
from occ4d.datasets.checks.pose_plausibility import compute_forward_fraction, compute_max_distance
from occ4d.datasets.lidar.log import (
    Cloud,
    Log,
    ReaderOptions,
    check_times,
    get_log_name,
    read_records,
)
from occ4d.datasets.lidar.semantic_kitti import convert_labels
from occ4d.datasets.lidar.trajectories import read_timed_poses, sample_poses
from occ4d.datasets.recordings import pose_formats
from occ4d.datasets.recordings.csv_files import read_text
from occ4d.errors import Occ4dError

SCANS, LABELS = "velodyne", "labels"
POSES, TIMES, CALIBRATION = "poses.txt", "times.txt", "calib.txt"


def find_sequences(source: Path) -> list[Path]:
    """Return `source` if it is a sequence, or else the sequences up to three levels below it."""
    for depth in range(4):
        if directories := sorted(source.glob("[!.]*/" * depth + f"{SCANS}/")):
            return [directory.parent for directory in directories]
    return []


def read_sequence(directory: Path, options: ReaderOptions) -> Log:
    paths = sorted((directory / SCANS).glob("[!.]*.bin"), key=_split_numbers)
    if not paths:
        raise Occ4dError(f"{directory / SCANS} has no .bin file of float32 x, y, z and intensity.")
    has_labels = not options.no_labels and any((directory / LABELS).glob("*.label"))

    def read_clouds(indices: Sequence[int]) -> Iterator[Cloud]:
        for index in indices:
            path = paths[index]
            width = 5 if path.name.endswith(".pcd.bin") else 4  # nuScenes' files have a ring too
            points, labels = read_records(path, index, "<f4", width)[:, :3], None
            if has_labels:
                labels = _read_labels(directory / LABELS / f"{path.stem}.label", index, len(points))
            yield Cloud(str(path), points, labels)

    times, name = _read_times(directory / TIMES, paths, options.scan_rate), get_log_name(directory)
    candidates = directory / POSES, directory.resolve().parent.parent / "poses" / f"{name}.txt"
    pose_file = (
        None if options.odometry else options.poses or next(filter(Path.exists, candidates), None)
    )
    poses, pose_source = None, ""
    if pose_file:
        poses, pose_source = _read_poses(pose_file, directory / CALIBRATION, paths, times, options)
    return Log(name, times, poses, read_clouds, pose_source, "point labels" * has_labels)


def _split_numbers(path: Path) -> list[str | Decimal]:
    """Return a key that sorts frame numbers and timestamps by value, however they are padded."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", path.name)
    return [Decimal(part) if index % 2 else part for index, part in enumerate(parts)]


def _read_labels(path: Path, frame: int, point_count: int) -> NDArray[np.uint8]:
    if not path.exists():
        raise Occ4dError(f"{path} (frame {frame}) is missing. Copy it, or pass --no-labels.")
    if len(values := read_records(path, frame, "<u4", 1)[:, 0]) != point_count:
        raise Occ4dError(
            f"{path} (frame {frame}) has {len(values)} labels, but its scan has {point_count} "
            "points. One of them is truncated: copy both again."
        )
    return convert_labels(values, f"{path} (frame {frame})")


def _read_times(path: Path, scans: list[Path], scan_rate: float | None) -> NDArray[np.float64]:
    if scan_rate is not None:
        numbers = _get_scan_numbers(scans)
        is_frame_number = numbers is not None and np.median(np.diff(numbers, prepend=-1)) == 1
        return np.array(numbers if is_frame_number else range(len(scans))) / scan_rate
    if not path.exists():
        raise Occ4dError(f"{path} is missing. Give the sensor's rate in Hz with --scan-rate.")
    times = _select_rows(pose_formats.read_times(path), scans, path, "time")
    check_times(times, path)
    return times


def _read_poses(
    path: Path, calibration: Path, scans: list[Path], times: NDArray, options: ReaderOptions
) -> tuple[NDArray, str]:
    """Return (N, 4, 4) `world_from_sensor` in the axes of the points, and how it was read."""
    if (timed_poses := read_timed_poses(path)) is not None:
        return sample_poses(*timed_poses, times, str(path)), str(path)
    poses, note = pose_formats.read_kitti_poses(path, axes="ego"), ""  # as they are written
    is_moving = compute_max_distance(poses) >= pose_formats.MIN_INFERENCE_DISTANCE
    moves_along_z = is_moving and compute_forward_fraction(poses @ CAMERA_FROM_EGO) > 0.5
    has_transform = calibration.exists() and "Tr:" in read_text(calibration)
    if has_transform and (moves_along_z or not is_moving):
        poses = pose_formats.read_kitti_poses(path, calibration, axes="camera")
        note = f" (a camera's, converted by {CALIBRATION})"
    elif moves_along_z and options.up is None:  # the calib.txt of KITTI's images has no `Tr`
        poses = pose_formats.read_kitti_poses(path, axes="camera")
        note = f" (a camera's; without `Tr` in {CALIBRATION}, taken to look along the LiDAR's x)"
    return _select_rows(poses, scans, path, "pose"), f"{path}{note}"


def _select_rows(rows: NDArray, scans: list[Path], path: Path, noun: str) -> NDArray:
    """Return each scan's row of the file `path`: by its number, if some scans have been removed."""
    if len(rows) == len(scans):
        return rows
    numbers = _get_scan_numbers(scans) or list(range(len(scans)))
    if (frame := np.searchsorted(numbers, len(rows))) < len(scans):
        raise Occ4dError(
            f"{path} has {len(rows)} rows, and so no {noun} for {scans[frame]} (frame {frame}). "
            "Give it a row for each scan."
        )
    if _get_scan_numbers(scans) is None:
        raise Occ4dError(f"{path} has {len(rows)} rows for {len(scans)} scans. Give one for each.")
    if numbers[0] == 1:
        raise Occ4dError(
            f"{path} has {len(rows)} rows for {len(scans)} scans, and {scans[0].name} may belong "
            "to its first or its second row. Remove the rows of the missing scans."
        )
    return rows[numbers]


def _get_scan_numbers(scans: list[Path]) -> list[int] | None:
    stems = [path.name.removesuffix(".bin").removesuffix(".pcd") for path in scans]
    return list(map(int, stems)) if all(map(str.isdecimal, stems)) else None
