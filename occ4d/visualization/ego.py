"""The ego vehicle's display model: a car at the ego frame's origin, in metres."""

import numpy as np
from numpy.typing import NDArray

from occ4d.geometry.grid import Grid

OUTLINE = ((-1.0, 0.9, 0), (2.2, 0.9, 0), (3.2, 0, 0), (2.2, -0.9, 0), (-1.0, -0.9, 0))
GRID = Grid(shape=(84, 38, 30), voxel_size=0.05, origin=(-1.0, -0.95, 0.0))
PAINT, GLASS, TYRE, LAMP, AIR = range(5)
PALETTE = np.array([(228, 231, 238), (45, 60, 80), (30, 30, 30), (230, 30, 30), (0, 0, 0)], float)
HIGHEST_ROAD = 0.5  # higher voxels under the car are obstacles


def _build_car() -> NDArray[np.uint8]:
    x, y, z = GRID.compute_voxel_centres(np.arange(np.prod(GRID.shape))).T
    y, rise = abs(y), z - 0.9
    body = (z > 0.25) & (z < 0.9) & (((x - 1.1) / 2.1) ** 10 + (y / 0.9) ** 6 < 1)
    cabin = (rise > 0) & (x > rise - 0.6) & (x < 2.2 - 1.3 * rise) & (y < 0.82 - 0.25 * rise)
    wheels = (np.hypot(abs(x - 1.2) - 1.3, z - 0.35) < 0.35) & (y > 0.7)
    lamps = body & (x < -0.8) & (y > 0.4) & (z > 0.65)
    parts = [wheels, lamps, body | cabin & (z > 1.4), cabin], [TYRE, LAMP, PAINT, GLASS]
    return np.select(*parts, AIR).astype(np.uint8).reshape(GRID.shape)


CAR = _build_car()


def get_footprint(grid: Grid) -> tuple[slice, slice]:
    """Return the slices of the grid columns under the car."""
    corners = np.add(GRID.origin, [(0, 0, 0), GRID.extent])
    low, high = ((corners - grid.origin) / grid.voxel_size).round().clip(0).astype(int)
    return slice(low[0], high[0]), slice(low[1], high[1])


def estimate_road_height(occupied: NDArray[np.bool_], grid: Grid) -> float:
    """Return the surface height under the car, or 0 if empty. The origin may be above the road."""
    tops = grid.origin[2] + grid.voxel_size * np.arange(1, grid.shape[2] + 1)
    heights = np.where(occupied[get_footprint(grid)] & (tops < HIGHEST_ROAD), tops, -np.inf).max(-1)
    return float(np.median(heights[np.isfinite(heights)])) if np.isfinite(heights).any() else 0.0
