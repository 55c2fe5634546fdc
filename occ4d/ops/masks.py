"""Construction of sparse masks, at a cost proportional to the objects' volume, not the grid's."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from occ4d.geometry.grid import Grid
from occ4d.instances import Masks
from occ4d.ops.cpu import helper

SOLID = np.ones((1, 1, 1, 1), np.bool_)  # the default shape, which fills its box


def fill_boxes(
    grid: Grid,
    grid_from_box: NDArray,
    sizes: NDArray,
    exists: NDArray[np.bool_],
    volumes: NDArray[np.bool_] = SOLID,
    choices: NDArray | None = None,
) -> Masks:
    """Return the voxels whose centres lie in posed boxes, or in a shape scaled to each box.

    Args:
        grid_from_box: (N, T, 4, 4) poses of the boxes' centres.
        sizes: (N, 3) or (N, T, 3) length, width and height, in metres.
        exists: (N, T).
        volumes: (S, a, b, c) shapes over a box's unit cube, indexed by the (N,) `choices`.
    """
    sizes = np.broadcast_to(sizes[:, None] if sizes.ndim == 2 else sizes, (*exists.shape, 3))
    axes = grid_from_box[..., :3, :3] * sizes[..., None, :] / grid.voxel_size
    centres = (grid_from_box[..., :3, 3] - grid.origin) / grid.voxel_size - 0.5
    half_extents = np.abs(axes).sum(-1) / 2
    low = np.ceil(centres - half_extents).clip(0, grid.shape).astype(np.int64)[exists]
    high = np.floor(centres + half_extents + 1).clip(0, grid.shape).astype(np.int64)[exists]
    choices = np.zeros(len(exists), np.int64) if choices is None else np.asarray(choices, np.int64)
    unit_from_cell, counts = np.linalg.inv(axes[exists]), np.zeros(exists.shape, np.int64)
    shapes = choices[exists.nonzero()[0]]
    # Use one memory order, since Numba recompiles the kernel for each combination of orders.
    boxes = map(np.ascontiguousarray, (low, high, centres[exists], unit_from_cell))
    voxels, counts[exists] = _fill(*boxes, volumes, shapes, grid.shape)
    return Masks(voxels, counts)


@helper
def _fill(
    low: NDArray,
    high: NDArray,
    centres: NDArray,
    unit_from_cell: NDArray,
    volumes: NDArray,
    shapes: NDArray,
    grid_shape: tuple[int, int, int],
) -> tuple[NDArray, NDArray]:
    spans = high - low
    voxels = np.empty((spans[:, 0] * spans[:, 1] * spans[:, 2]).sum(), np.int32)
    counts, end = np.zeros(len(low), np.int64), 0
    _, length, width, height = volumes.shape
    for box in range(len(low)):
        volume, m, start = volumes[shapes[box]], unit_from_cell[box], end
        for x in range(low[box, 0], high[box, 0]):
            for y in range(low[box, 1], high[box, 1]):
                dx, dy = x - centres[box, 0], y - centres[box, 1]
                for z in range(low[box, 2], high[box, 2]):
                    dz = z - centres[box, 2]
                    a = m[0, 0] * dx + m[0, 1] * dy + m[0, 2] * dz + 0.5
                    b = m[1, 0] * dx + m[1, 1] * dy + m[1, 2] * dz + 0.5
                    c = m[2, 0] * dx + m[2, 1] * dy + m[2, 2] * dz + 0.5
                    is_inside = 0 <= a < 1 and 0 <= b < 1 and 0 <= c < 1
                    if is_inside and volume[int(a * length), int(b * width), int(c * height)]:
                        voxels[end] = (x * grid_shape[1] + y) * grid_shape[2] + z
                        end += 1
        counts[box] = end - start
    return voxels[:end], counts


def voxelise(grid: Grid, points: NDArray, grid_from_points: NDArray) -> NDArray[np.int32]:
    """Return the flat voxel index of each of (P, 3) points in metres, or -1 outside the grid."""
    cell_from_points = grid_from_points[:3] / grid.voxel_size
    cell_from_points[:, 3] -= np.divide(grid.origin, grid.voxel_size)
    return _voxelise(np.ascontiguousarray(points, np.float32), cell_from_points, grid.shape)


@helper
def _voxelise(points: NDArray, m: NDArray, shape: tuple[int, ...]) -> NDArray:
    voxels = np.zeros(len(points), np.int32)
    for point in range(len(points)):
        x, y, z = points[point, 0], points[point, 1], points[point, 2]
        for i in range(3):
            cell = m[i, 0] * x + m[i, 1] * y + m[i, 2] * z + m[i, 3]
            if not 0 <= cell < shape[i]:
                voxels[point] = -1
                break
            voxels[point] = voxels[point] * shape[i] + int(cell)
    return voxels


def sort_and_deduplicate(masks: Masks) -> Masks:
    """Sort each mask's voxel indices, and remove duplicates and -1."""
    voxels, counts = _sort_and_deduplicate(masks.voxels, masks.counts.ravel())
    return Masks(voxels, counts.reshape(masks.counts.shape))


@helper
def _sort_and_deduplicate(voxels: NDArray, counts: NDArray) -> tuple[NDArray, NDArray]:
    # A bitset sorts a compact object's voxels several times faster than a comparison sort.
    bits = np.zeros((voxels.max() >> 6) + 1 if len(voxels) else 0, np.int64)
    sorted_voxels, unique_counts = np.empty_like(voxels), np.zeros_like(counts)
    start = end = 0
    for mask in range(len(counts)):
        first, last = len(bits), -1
        for voxel in voxels[start : start + counts[mask]]:
            if voxel >= 0:
                bits[voxel >> 6] |= 1 << (voxel & 63)
                first, last = min(first, voxel >> 6), max(last, voxel >> 6)
        for word in range(first, last + 1):
            while bits[word]:
                sorted_voxels[end] = 64 * word + trailing_zeros(bits[word])
                bits[word] &= bits[word] - 1
                end += 1
                unique_counts[mask] += 1
        start += counts[mask]
    return sorted_voxels[:end], unique_counts


def resolve_overlaps(masks: Masks, order: NDArray | None = None) -> Masks:
    """Assign each voxel that several instances occupy in a frame to the first in `order`."""
    order = np.arange(len(masks.counts)) if order is None else np.ascontiguousarray(order)
    is_kept, counts = _resolve_overlaps(masks.voxels, masks.starts, masks.counts, order)
    return Masks(masks.voxels[is_kept], counts)


@helper
def _resolve_overlaps(
    voxels: NDArray, starts: NDArray, counts: NDArray, order: NDArray
) -> tuple[NDArray, NDArray]:
    occupied_bits = np.empty((voxels.max() >> 6) + 1 if len(voxels) else 0, np.int64)
    is_kept, kept_counts = np.zeros(len(voxels), np.bool_), np.zeros_like(counts)
    for frame in range(counts.shape[1]):
        occupied_bits[:] = 0
        for n in order:
            for index in range(starts[n, frame], starts[n, frame] + counts[n, frame]):
                word, bit = voxels[index] >> 6, 1 << (voxels[index] & 63)
                if not occupied_bits[word] & bit:
                    occupied_bits[word] |= bit
                    is_kept[index] = True
                    kept_counts[n, frame] += 1
    return is_kept, kept_counts


def add_shape_voxels(observed: Masks, shapes: Masks) -> Masks:
    """Add to each instance the voxels of its shape that no instance was observed in."""
    count, frames = observed.counts.shape
    combined = resolve_overlaps(
        Masks(
            np.concatenate([observed.voxels, shapes.voxels]),
            np.vstack([observed.counts, shapes.counts]),
        )
    )
    voxel_arrays = [
        [
            np.concatenate([combined.get_voxels(n, t), combined.get_voxels(count + n, t)])
            for t in range(frames)
        ]
        for n in range(count)
    ]
    return sort_and_deduplicate(Masks.from_voxel_lists(voxel_arrays, frames))


def downsample_masks(masks: Masks, grid: Grid, stride: tuple[int, ...]) -> Masks:
    """Downsample masks to the grid whose cells are blocks of `stride` voxels."""
    coarse = grid.get_coarse_shape(stride)
    return sort_and_deduplicate(
        Masks(_coarsen(masks.voxels, grid.shape, tuple(stride), coarse), masks.counts)
    )


@helper
def _coarsen(voxels: NDArray, fine: tuple, stride: tuple, coarse: tuple) -> NDArray:
    column, z = voxels // fine[2], voxels % fine[2]
    x, y = column // fine[1] // stride[0], column % fine[1] // stride[1]
    return ((x * coarse[1] + y) * coarse[2] + z // stride[2]).astype(np.int32)
