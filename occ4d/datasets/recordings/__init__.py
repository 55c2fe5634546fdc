"""Recordings with a custom grid, classes, frame rate and cameras: docs/reference/recordings.md."""

from occ4d.datasets.recordings.pose_formats import (
    read_csv_poses,
    read_euroc_poses,
    read_kitti360_poses,
    read_kitti_poses,
    read_tum_poses,
)
from occ4d.datasets.recordings.writer import RecordingWriter

__all__ = [
    "RecordingWriter",
    "read_csv_poses",
    "read_euroc_poses",
    "read_kitti360_poses",
    "read_kitti_poses",
    "read_tum_poses",
]
