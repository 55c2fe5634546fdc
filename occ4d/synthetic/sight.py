"""Visibility from the ego: for each frame, a map of the lowest visible height."""

from dataclasses import dataclass

import numpy as np
from numba import njit

from occ4d.datasets.readers.occ3d_classes import CLASSES
from occ4d.synthetic.surfaces import Patches

CELL = 0.5  # metres
RADIUS = 116  # cells, which reaches the corners of the label grid
_SENSOR = (0.99, 0.0, 1.84, 1.0)  # nuScenes' LiDAR, in the ego frame
_RANGE = 56.0  # metres
_ELEVATION = 0.19  # slope of the highest beam
_PROBE = 0.7  # visibility is tested this many metres in front of a surface, outside its cells
_VEGETATION = CLASSES.index("vegetation")


@dataclass(frozen=True)
class VisibilityMaps:
    """Square maps of `2 * RADIUS + 1` cells, aligned with the town frame and centred on the sensor.

    Attributes:
        sensor_positions: (frames, 3) in the town frame.
        corners: (frames, 2) town cell at each map's index (0, 0); cell i starts at `i * CELL`.
        floors: (frames, x, y) lowest town height in line of sight.
    """

    sensor_positions: np.ndarray
    corners: np.ndarray
    floors: np.ndarray


def compute_visibility(
    town_from_ego: np.ndarray, solids: np.ndarray, town_from_owner: np.ndarray
) -> VisibilityMaps:
    """Compute each frame's visibility map. Only long boxes occlude, from the ground up."""
    sensor_positions = np.ascontiguousarray((town_from_ego @ _SENSOR)[:, :3])
    corners = np.floor(sensor_positions[:, :2] / CELL).astype(int) - RADIUS
    walls = solids[~solids["ellipsoid"] & (solids["size"][:, :2].max(axis=1) > 2)]
    floors = np.full(
        (len(sensor_positions), 2 * RADIUS + 1, 2 * RADIUS + 1), np.inf, dtype=np.float32
    )
    for frame, sensor_position in enumerate(sensor_positions):
        poses = town_from_owner[frame, walls["owner"]]
        centres = np.einsum("nij,nj->ni", poses[:, :3, :3], walls["centre"]) + poses[:, :3, 3]
        yaws = walls["yaw"] + np.arctan2(poses[:, 1, 0], poses[:, 0, 0])
        tops = np.full(floors.shape[1:], -1e3, dtype=np.float32)
        _rasterise_box_heights(
            centres[:, :2] / CELL - corners[frame] - 0.5,
            # A thin wall must cover at least one cell.
            np.maximum(walls["size"][:, :2] / 2 / CELL, 0.6),
            yaws,
            centres[:, 2] + walls["size"][:, 2] / 2,
            tops,
        )
        _cast_shadows(tops, sensor_position[2], floors[frame])
    return VisibilityMaps(sensor_positions, corners, floors)


def compute_exposure(
    patches: Patches, town_from_owner: np.ndarray, views: VisibilityMaps
) -> np.ndarray:
    """Return the (n,) density at which the drive samples each patch; 0 if it is never visible.

    Each view adds the cosine of incidence over the squared range, times the metres driven.
    """
    driven = np.linalg.norm(
        np.diff(views.sensor_positions, axis=0, prepend=views.sensor_positions[:1]), axis=1
    )
    weights = driven + 0.5  # standing still adds little, since the beams hit the same spots
    weights[0] += 8  # so that a very short drive also has labels
    total = np.zeros(len(patches.owners))
    for frame in range(0, len(weights), 2):
        _accumulate_exposure(
            patches.owners,
            patches.labels,
            patches.centres,
            patches.normals,
            town_from_owner[frame],
            views.sensor_positions[frame],
            views.corners[frame],
            views.floors[frame],
            weights[frame : frame + 2].sum(),
            total,
        )
    return total


@njit(cache=True, nogil=True, inline="always")
def transform(pose: np.ndarray, x: float, y: float, z: float, w: float) -> tuple:
    """Apply a (4, 4) pose to a point (w = 1) or a direction (w = 0)."""
    return (
        pose[0, 0] * x + pose[0, 1] * y + pose[0, 2] * z + pose[0, 3] * w,
        pose[1, 0] * x + pose[1, 1] * y + pose[1, 2] * z + pose[1, 3] * w,
        pose[2, 0] * x + pose[2, 1] * y + pose[2, 2] * z + pose[2, 3] * w,
    )


@njit(cache=True, nogil=True)
def _rasterise_box_heights(
    centres: np.ndarray, halves: np.ndarray, yaws: np.ndarray, heights: np.ndarray, tops: np.ndarray
) -> None:
    """Raise the map `tops` to the heights of boxes, whose centres and half sizes are in cells."""
    for box in range(len(centres)):
        x, y, length, width = centres[box, 0], centres[box, 1], halves[box, 0], halves[box, 1]
        cos, sin, radius = np.cos(yaws[box]), np.sin(yaws[box]), np.hypot(length, width) + 1
        for i in range(max(int(x - radius), 0), min(int(x + radius), len(tops))):
            for j in range(max(int(y - radius), 0), min(int(y + radius), len(tops))):
                along, across = (i - x) * cos + (j - y) * sin, (j - y) * cos - (i - x) * sin
                if abs(along) < length and abs(across) < width:
                    tops[i, j] = max(tops[i, j], heights[box])


@njit(cache=True, nogil=True, fastmath={"arcp", "contract"}, error_model="numpy")
def _cast_shadows(tops: np.ndarray, sensor_position: float, floors: np.ndarray) -> None:
    """Lower `floors` to the line of sight of a ray from the centre to each cell of the border."""
    floors[RADIUS, RADIUS] = -1e3
    for ray in range(8 * RADIUS):
        side, drift = ray // (2 * RADIUS), ray % (2 * RADIUS) / RADIUS - 1
        sign = 1.0 if side < 2 else -1.0
        dx, dy = (sign, sign * drift) if side % 2 else (-sign * drift, sign)
        horizon = -1e3
        for step in range(1, RADIUS + 1):
            i, j = int(RADIUS + 0.5 + dx * step), int(RADIUS + 0.5 + dy * step)
            floors[i, j] = min(floors[i, j], sensor_position + horizon * step)
            horizon = max(horizon, (tops[i, j] - sensor_position) / step)


@njit(cache=True, nogil=True, error_model="numpy")
def _accumulate_exposure(
    owners: np.ndarray,
    labels: np.ndarray,
    centres: np.ndarray,
    normals: np.ndarray,
    town_from_owner: np.ndarray,
    sensor_position: np.ndarray,
    corner: np.ndarray,
    floors: np.ndarray,
    weight: float,
    total: np.ndarray,
) -> None:
    for n in range(len(owners)):
        pose = town_from_owner[owners[n]]
        x, y, z = transform(pose, centres[n, 0], centres[n, 1], centres[n, 2], 1.0)
        dx, dy, dz = sensor_position[0] - x, sensor_position[1] - y, sensor_position[2] - z
        squared = dx * dx + dy * dy + dz * dz
        if squared > _RANGE**2 or (dz < 0 and dz * dz > _ELEVATION**2 * squared):
            continue
        nx, ny, nz = transform(pose, normals[n, 0], normals[n, 1], normals[n, 2], 0.0)
        facing = (nx * dx + ny * dy + nz * dz) / np.sqrt(squared)
        if labels[n] == _VEGETATION:  # beams pass between the leaves
            facing = max(facing, 0.12)
        i, j = int((x + _PROBE * nx) / CELL - corner[0]), int((y + _PROBE * ny) / CELL - corner[1])
        if facing > 0 and z >= floors[i, j]:
            total[n] += weight * facing / squared
