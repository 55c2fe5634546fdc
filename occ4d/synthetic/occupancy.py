"""Sparse voxel labels from LiDAR returns, in the form of nuScenes-Occupancy."""

from collections.abc import Iterator

import numpy as np

from occ4d.datasets.labels.observed import FILE_GRID
from occ4d.synthetic.rig import LIDAR
from occ4d.synthetic.scene import Scene
from occ4d.synthetic.sensors import Scan
from occ4d.synthetic.surfaces import stack_owner_poses

_SHAPE, _VOXEL, _ORIGIN = FILE_GRID.shape, FILE_GRID.voxel_size, FILE_GRID.origin
_DEDUPLICATION_CELL = 0.1  # metres; an actor keeps one return in each such cube


def iter_occupancy_frames(scene: Scene, scans: list[Scan]) -> Iterator[np.ndarray]:
    """Yield each frame's (n, 4) int16 rows of z, y, x and class, on the grid in its LiDAR frame.

    The static scene uses only that frame's returns, and each actor those of all frames. The class
    indices are Occ3D's, with `others` as noise.
    """
    lidar_from_town = np.linalg.inv(scene.town_from_ego @ LIDAR.ego_from_sensor)
    lidar_from_owner = lidar_from_town[:, None] @ stack_owner_poses(scene)
    points, owners, labels = _gather_actors(scans, np.linalg.inv(lidar_from_owner))
    for scan, poses in zip(scans, lidar_from_owner, strict=True):
        town = scan.owners == 0
        # The first point in a voxel sets its label, so actors take precedence over the ground.
        xyz = np.concatenate([_move(poses, owners, points), scan.points[town, :3]])
        classes = np.concatenate([labels, scan.labels[town]])
        cells = np.floor((xyz - _ORIGIN) / _VOXEL).astype(int)
        inside = ((cells >= 0) & (cells < _SHAPE)).all(axis=1)
        rows = np.column_stack([cells[:, ::-1], classes])[inside]
        yield rows[_find_first_occurrences(rows[:, :3])].astype(np.int16)


def _gather_actors(scans: list[Scan], owner_from_lidar: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return (n, 3) actor returns, each in its owner's frame, with their (n,) owners and labels."""
    clouds = []
    for scan, poses in zip(scans, owner_from_lidar, strict=True):
        hit = scan.owners > 0
        owners = scan.owners[hit]
        clouds.append((_move(poses, owners, scan.points[hit, :3]), owners, scan.labels[hit]))
    points, owners, labels = (np.concatenate(arrays) for arrays in zip(*clouds, strict=True))
    kept = _find_first_occurrences(
        np.column_stack([owners, np.floor(points / _DEDUPLICATION_CELL).astype(int)])
    )
    return points[kept], owners[kept], labels[kept]


def _move(poses: np.ndarray, owners: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply to each of (n, 3) points its owner's (4, 4) pose."""
    return np.einsum("nij,nj->ni", poses[owners, :3, :3], points) + poses[owners, :3, 3]


def _find_first_occurrences(cells: np.ndarray) -> np.ndarray:
    """Return the first index of each distinct row of (n, ≤ 4) integers within ±2¹⁴."""
    keys = cells @ (1 << 15 * np.arange(cells.shape[1]))[::-1]
    return np.unique(keys, return_index=True)[1]
