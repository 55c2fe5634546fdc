"""Drives as raw LiDAR logs in KITTI's layout, without labels or calibration."""

from pathlib import Path

import numpy as np

from occ4d.datasets.lidar.kitti import POSES, SCANS, TIMES
from occ4d.datasets.readers.occ3d_classes import FRAME_PERIOD
from occ4d.fileio.files import atomic_path
from occ4d.synthetic.generator import generate_scene
from occ4d.synthetic.rig import LIDAR
from occ4d.synthetic.sensors import simulate_lidar
from occ4d.synthetic.stage import build_render_scene

DIRECTORY = "logs"
RATE = 10  # Hz


def write_log(
    root: Path, seed: int, split: str, index: int, keyframes: int, traffic: str
) -> list[str]:
    """Write a log that lasts as long as `keyframes` at 2 Hz, and return the paths of its files."""
    scan_count = round(keyframes * FRAME_PERIOD * RATE)
    scene = generate_scene(seed, split, index, scan_count, 1 / RATE, traffic)
    directory, paths = f"{DIRECTORY}/{split}/{scene.name}", []
    for frame, scan in enumerate(simulate_lidar(scene, build_render_scene(scene))):
        paths.append(f"{directory}/{SCANS}/{frame:06d}.bin")
        with atomic_path(root / paths[-1]) as temporary_path:
            (scan.points[:, :4] / np.array([1, 1, 1, 255], np.float32)).tofile(temporary_path)
    poses = scene.town_from_ego @ LIDAR.ego_from_sensor
    poses = np.linalg.inv(poses[0]) @ poses  # as odometry leaves them
    tables = {
        POSES: poses[:, :3].reshape(-1, 12),
        TIMES: (scene.timestamps - scene.timestamps[0]) / 1e6,
    }
    for name, rows in tables.items():
        paths.append(f"{directory}/{name}")
        with atomic_path(root / paths[-1]) as temporary_path:
            np.savetxt(temporary_path, rows, "%.9e")
    return paths
