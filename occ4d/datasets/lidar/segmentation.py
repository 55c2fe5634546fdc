"""Classes for a scan without labels: ground, objects of a road user's size, and structures.

Positions are metres in the ego frame, whose origin is on the ground below the sensor.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from occ4d.ops.cpu import helper

SECTOR_COUNT, RING_WIDTH, RING_COUNT = 180, 0.5, 128  # of the polar cells that follow the ground
MAX_STEP = 0.15  # by which the ground may rise or fall at once, as at a kerb
# By which it may do so for each metre since it was last seen, up to `MAX_GAP`. A cell that also
# contains an obstacle may rise less, since its lowest point may be the obstacle's.
MAX_GRADE, MAX_GRADE_AT_OBSTACLE, MAX_GAP = 0.12, 0.02, 10.0
GROUND_THICKNESS = 0.2  # a point that is higher above the ground is an obstacle

CELL_SIZE = 0.4  # of the bird's-eye cells in which obstacles are connected
MAX_OBJECT_LENGTH = 7.0  # the diagonal of its bounding rectangle
MAX_OBJECT_BOTTOM, MIN_OBJECT_TOP, MAX_OBJECT_TOP = 1.2, 0.6, 2.4
OVERHANG = 3.2  # anything higher, such as a tree's crown, may be above an object


@helper
def compute_heights(points: NDArray) -> NDArray[np.float32]:
    """Return the (P,) heights of (P, 3) points above the ground.

    Each sector follows the ground outwards from the vehicle, through the lowest point of each
    cell that continues it. Elsewhere, such as under a car, the ground keeps its last elevation.
    """
    cells = np.empty(len(points), np.uint32)
    lowest = np.full(SECTOR_COUNT * RING_COUNT, np.inf, np.float32)
    highest = np.full(SECTOR_COUNT * RING_COUNT, -np.inf, np.float32)
    for n in range(len(points)):
        x, y = points[n, 0], points[n, 1]
        # From 0 to 4 around the vehicle, and several times faster than an arctangent.
        angle = 2 + np.copysign(1 - x / (abs(x) + abs(y) + 1e-9), y)
        sector = min(int(angle * SECTOR_COUNT / 4), SECTOR_COUNT - 1)
        ring = int(min(np.sqrt(x * x + y * y) / RING_WIDTH, RING_COUNT - 1))
        cells[n] = cell = sector * RING_COUNT + ring
        lowest[cell] = min(lowest[cell], points[n, 2])
        highest[cell] = max(highest[cell], points[n, 2])
    elevations, beyond = np.empty_like(lowest), np.empty_like(lowest)
    for sector in range(SECTOR_COUNT):
        first, end = sector * RING_COUNT, (sector + 1) * RING_COUNT
        following = second = -np.inf
        for cell in range(end - 1, first - 1, -1):
            beyond[cell] = max(following, second)
            if lowest[cell] <= highest[cell]:
                following, second = lowest[cell], following
        elevation, gap = 0.0, 0.0
        for cell in range(first, end):
            gap = min(gap + RING_WIDTH, MAX_GAP)
            is_flat = highest[cell] - lowest[cell] < GROUND_THICKNESS
            max_rise = MAX_STEP + gap * (MAX_GRADE if is_flat else MAX_GRADE_AT_OBSTACLE)
            # A reflection appears as a pit, so the next two cells must confirm any descent.
            candidate = max(lowest[cell], min(elevation, beyond[cell]))
            if -MAX_STEP - gap * MAX_GRADE <= candidate - elevation <= max_rise:
                elevation, gap = candidate, 0.0
            elevations[cell] = elevation
    return points[:, 2] - elevations[cells]


def find_objects(points: NDArray, heights: NDArray) -> NDArray[np.bool_]:
    """Return (P,) whether each obstacle point belongs to a cluster of a road user's size.

    Args:
        points, heights: (P, 3) within a grid, and (P,) above the ground.
    """
    is_object, is_low = np.zeros(len(points), bool), heights < OVERHANG
    if not is_low.any():
        return is_object
    x, y = (np.floor(points[is_low, axis] / CELL_SIZE).astype(int) for axis in (0, 1))
    x, y, heights = x - x.min(), y - y.min(), heights[is_low]
    occupied = np.zeros((x.max() + 2, y.max() + 2), bool)
    for dx, dy in (0, 0), (0, 1), (1, 0), (1, 1):  # bridges the gaps between a wall's returns
        occupied[x + dx, y + dy] = True
    clusters, count = ndimage.label(occupied)
    owners = clusters[x, y] - 1
    sides = np.array(
        [[s.stop - s.start - 1 for s in box] for box in ndimage.find_objects(clusters)]
    )
    bottoms, tops = np.full(count, np.inf, heights.dtype), np.zeros(count, heights.dtype)
    np.minimum.at(bottoms, owners, heights)
    np.maximum.at(tops, owners, heights)
    is_object[is_low] = (
        (np.hypot(*sides.T) * CELL_SIZE <= MAX_OBJECT_LENGTH)
        & (bottoms <= MAX_OBJECT_BOTTOM)
        & (tops >= MIN_OBJECT_TOP)
        & (tops <= MAX_OBJECT_TOP)
    )[owners]
    return is_object
