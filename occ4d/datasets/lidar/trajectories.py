"""Poses that have their own times, sampled at the times of scans."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.recordings.pose_formats import TimedPoses, is_kitti_file, read_csv_poses
from occ4d.errors import Occ4dError
from occ4d.geometry.poses import interpolate_poses

MAX_POSE_GAP = 1.0  # seconds between two poses, over which a scan's pose is still interpolated
TIME_TOLERANCE = 1e-3  # seconds, within which a pose belongs to a scan


def read_timed_poses(path: Path) -> TimedPoses | None:
    """Read a TUM, EuRoC or CSV file. Return None for KITTI's form, which has no times."""
    return None if is_kitti_file(path) else read_csv_poses(path)


def sample_poses(times: NDArray, poses: NDArray, scan_times: NDArray, source: str) -> NDArray:
    """Interpolate (M, 4, 4) `poses` at increasing `times` to (N, 4, 4) poses at `scan_times`.

    A scan before the first pose or just after the last gets NaN, since estimators take time to
    start. From the first pose on, more than `MAX_POSE_GAP` without one is an error.
    """
    clipped = scan_times.clip(times[0], times[-1])
    after = times.searchsorted(clipped)
    before = (after - 1).clip(0)
    distances = np.minimum(abs(scan_times - times[before]), abs(times[after] - scan_times))
    is_outside = abs(scan_times - clipped) > TIME_TOLERANCE
    gaps = np.where(is_outside, scan_times - clipped, times[after] - times[before])
    if len(frames := np.flatnonzero((distances > TIME_TOLERANCE) & (gaps > MAX_POSE_GAP))):
        raise Occ4dError(
            f"{source} has no pose for frame {frames[0]}, at {scan_times[frames[0]]:.3f} s: its "
            f"nearest is at {times[abs(times - scan_times[frames[0]]).argmin()]:.3f} s. Give poses "
            "on the scans' clock with --poses, or estimate them with --odometry."
        )
    return np.where(is_outside[:, None, None], np.nan, interpolate_poses(times, poses, clipped))
