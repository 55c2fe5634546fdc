"""Voxel traversal of rays, for metrics, LiDAR scans and rendering. Kernels count in voxels."""

import numba
import numpy as np
from numpy.typing import NDArray

from occ4d.geometry.grid import Grid
from occ4d.ops.cpu import inlined, kernel

Vector = tuple[float, float, float]

_END_TOLERANCE = 1e-9  # of a ray's length, so that rounding never steps outside the grid
_LANES, _BLOCK = 64, 256


@inlined
def enter_axis(
    start: float, direction: float, entry: float, size: int
) -> tuple[int, int, float, float]:
    """Initialise the traversal of one axis.

    Return the first voxel, the step, the ray length at the next voxel face, and the ray length
    between faces.
    """
    voxel = min(max(int(np.floor(start + entry * direction)), 0), size - 1)
    if direction == 0:
        return voxel, 0, np.inf, np.inf
    step = 1 if direction > 0 else -1
    return voxel, step, (voxel + (step > 0) - start) / direction, step / direction


@inlined
def _clip_axis(start: float, direction: float, size: int) -> tuple[float, float]:
    """Return the ray lengths between which one coordinate is within [0, `size`]."""
    if direction == 0:
        return (-np.inf, np.inf) if 0 <= start <= size else (np.inf, -np.inf)
    low, high = -start / direction, (size - start) / direction
    return min(low, high), max(low, high)


@inlined
def _traverse(
    labels: NDArray, start: NDArray, ray: Vector, limit: float, free: int, clears: bool
) -> tuple[int, float]:
    """Run Amanatides and Woo's traversal from `start`, up to `limit` times the vector `ray`.

    With `clears`, every voxel that the ray crosses becomes `free`. Otherwise return the first
    other label and where the ray leaves its voxel, or `free` and where the ray leaves the grid.
    """
    size_x, size_y, size_z = labels.shape
    low_x, high_x = _clip_axis(start[0], ray[0], size_x)
    low_y, high_y = _clip_axis(start[1], ray[1], size_y)
    low_z, high_z = _clip_axis(start[2], ray[2], size_z)
    length, end = max(0.0, low_x, low_y, low_z), min(limit, high_x, high_y, high_z)
    if not length < end:
        return free, 0.0
    x, step_x, next_x, gap_x = enter_axis(start[0], ray[0], length, size_x)
    y, step_y, next_y, gap_y = enter_axis(start[1], ray[1], length, size_y)
    z, step_z, next_z, gap_z = enter_axis(start[2], ray[2], length, size_z)
    index = (x * size_y + y) * size_z + z
    stride_x, stride_y = step_x * size_y * size_z, step_y * size_z
    last = end * (1 - _END_TOLERANCE)
    while length < last:
        if labels.flat[np.uint64(index)] != free:  # unsigned indices skip the wraparound check
            leaving = min(next_x, next_y, next_z)
            if not clears:
                return labels.flat[index], leaving
            if leaving > length:  # a ray that only touches an edge says nothing about the voxel
                labels.flat[index] = free
        if next_x <= next_y and next_x <= next_z:
            index, length, next_x = index + stride_x, next_x, next_x + gap_x
        elif next_y <= next_z:
            index, length, next_y = index + stride_y, next_y, next_y + gap_y
        else:
            index, length, next_z = index + step_z, next_z, next_z + gap_z
    return free, end


@kernel
def _find_first_hits(
    labels: NDArray, starts: NDArray, rays: NDArray, free: int, classes: NDArray, lengths: NDArray
) -> None:
    for n in numba.prange(len(rays)):
        ray = rays[n, 0], rays[n, 1], rays[n, 2]
        for origin in range(len(starts)):
            classes[origin, n], lengths[origin, n] = _traverse(
                labels, starts[origin], ray, np.inf, free, False
            )


@kernel
def _clear_rays(
    labels: NDArray, start: NDArray, points: NDArray, origin: NDArray, scale: float, free: int
) -> None:
    # Scans are ordered by beam or by azimuth, so threads take interleaved blocks to share the
    # long rays. Threads may write one voxel at once, but all write the same value.
    for lane in numba.prange(_LANES):
        for first in range(lane * _BLOCK, len(points), _LANES * _BLOCK):
            for n in range(first, min(first + _BLOCK, len(points))):
                x, y, z = (
                    points[n, 0] - origin[0],
                    points[n, 1] - origin[1],
                    points[n, 2] - origin[2],
                )
                _traverse(labels, start, (x * scale, y * scale, z * scale), 1.0, free, True)


def find_first_hits(
    labels: NDArray[np.uint8], origins: NDArray, directions: NDArray, grid: Grid, free: int
) -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
    """Cast (R, 3) unit `directions` from each of (N, 3) `origins` through (X, Y, Z) `labels`.

    Returns:
        (N, R) labels of the first voxel that is not `free`, and (N, R) metres at which each ray
        leaves that voxel. A ray without one has `free`, and ends where it leaves the grid.
    """
    classes = np.empty((len(origins), len(directions)), np.uint8)
    lengths = np.empty(classes.shape)
    starts = (np.asarray(origins, float) - grid.origin) / grid.voxel_size
    rays = np.ascontiguousarray(directions, float)
    _find_first_hits(np.ascontiguousarray(labels), starts, rays, free, classes, lengths)
    return classes, lengths * grid.voxel_size


def clear_rays(
    labels: NDArray[np.uint8], origin: NDArray, points: NDArray, grid: Grid, free: int
) -> None:
    """Set contiguous (X, Y, Z) `labels` to `free` from the (3,) `origin` to (P, 3) `points`.

    Positions are finite metres in the grid's frame, and may lie outside the grid.
    """
    origin = np.array(origin, float)
    start = (origin - grid.origin) / grid.voxel_size
    _clear_rays(labels, start, points, origin, 1 / grid.voxel_size, free)
