"""The logs that a path contains, whatever its layout."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from occ4d.datasets.lidar import kitti, nuscenes, rosbag
from occ4d.datasets.lidar.log import Log, ReaderOptions, get_log_name
from occ4d.datasets.readers.nuscenes_tables import list_releases
from occ4d.errors import Occ4dError

_APPLICABLE_OPTIONS = {
    "a ROS bag": {"topic", "pose_topic", "poses"},
    "a nuScenes root": {"release"},
    "a KITTI-style sequence": {"scan_rate", "poses"},
}


def find_logs(source: Path, options: ReaderOptions) -> list[tuple[str, Callable[[], Log]]]:
    """Return the name of each log in `source`, and a function that reads its index."""
    logs: list[tuple[str, Callable[[], Log]]]
    if not source.exists():
        raise Occ4dError(f"{source} does not exist. Name a LiDAR log.")
    if rosbag.is_bag(source):
        layout = "a ROS bag"
        logs = [(rosbag.get_name(source), partial(rosbag.read_bag, source, options))]
    elif list_releases(source):
        layout, scenes = "a nuScenes root", nuscenes.find_scenes(source, options.release)
        logs = [(scene.name, partial(nuscenes.read_scene, scene, options)) for scene in scenes]
    elif paths := kitti.find_sequences(source):
        layout = "a KITTI-style sequence"
        logs = [(get_log_name(p), partial(kitti.read_sequence, p, options)) for p in paths]
    else:
        raise Occ4dError(
            f"{source} is no LiDAR log. Name a directory with {kitti.SCANS}/*.bin, a nuScenes "
            f"root, a ROS 2 bag's directory, or a {', '.join(rosbag.SUFFIXES)} file."
        )
    for key in sorted(set.union(*_APPLICABLE_OPTIONS.values()) - _APPLICABLE_OPTIONS[layout]):
        if getattr(options, key) is not None:
            raise Occ4dError(f"--{key.replace('_', '-')} has no effect on {layout}. Leave it out.")
    return logs
