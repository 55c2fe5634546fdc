"""Trilinear splatting of labelled points, into only those (voxel, class) pairs that they touch."""

import math
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from occ4d.geometry.constants import get_constant
from occ4d.ops import cpu

MIN_CORNER_WEIGHT = 0.02  # smaller trilinear weights are dropped
SLABS = 4  # filled in parallel; fixed, so that the order is independent of the thread count
_CLASS, _NEXT = 3, 4  # columns of the kernel's `pairs` array, after the voxel's x, y and z


class Points(NamedTuple):
    """N weighted points.

    Attributes:
        positions: (N, 3) in voxels; a voxel's centre is at its index.
        classes, channels: (N,) int64.
        weights: (N,).
    """

    positions: Tensor
    classes: Tensor
    channels: Tensor
    weights: Tensor

    @classmethod
    def join(cls, parts: list["Points"]) -> "Points":
        return cls(*(torch.cat(field) for field in zip(*parts, strict=True)))


class Splat(NamedTuple):
    """M pairs of a voxel and a class, in unspecified order.

    Attributes:
        voxels: (M, 3) int64 indices.
        classes: (M,) int64.
        sums: (M, channels) sums of the weights that the pair received.
        other_sums: (M, channels) sums of the weights of other classes in the same voxel.
        neighbour_sums: (M, 6) sums of the first `pooled` channels for the same class in the voxels
            at -x, +x, -y, +y, -z and +z.
    """

    voxels: Tensor
    classes: Tensor
    sums: Tensor
    other_sums: Tensor
    neighbour_sums: Tensor


def splat(
    points: Points, shape: tuple[int, ...], classes: int, channels: int, pooled: int, tuned: bool
) -> Splat:
    """Distribute each point trilinearly over the eight voxels around it. Not differentiable."""
    points = Points(*(field.detach().contiguous() for field in points))
    if tuned and cpu.supports(points.positions):
        return _splat_on_cpu(points, tuple(shape), channels, pooled)

    size, lower = get_constant(shape, points.classes), points.positions.floor()
    corners = get_constant(list(product((0, 1), repeat=3)), size)
    axis_weights = 1 - (points.positions[:, None] - lower[:, None] - corners).abs()
    corner_weights, cells = (
        axis_weights[..., 0] * axis_weights[..., 1] * axis_weights[..., 2],
        lower.long()[:, None] + corners,
    )
    kept = (corner_weights >= MIN_CORNER_WEIGHT) & ((cells >= 0) & (cells < size)).all(-1)
    point, corner = kept.nonzero().unbind(1)
    # Keys index the pairs of a grid that is padded with one empty voxel on each side.
    sides = [count + 2 for count in shape]
    strides = get_constant([sides[1] * sides[2], sides[2], 1], size) * classes
    touched = ((cells[point, corner] + 1) * strides).sum(-1) + points.classes[point]
    rows = torch.zeros(math.prod(sides) * classes, dtype=torch.int32, device=size.device)
    keys = rows.scatter(0, touched, torch.ones_like(touched).int()).nonzero()[:, 0]
    rows = rows.scatter(0, keys, torch.ones_like(keys).cumsum(0).int())  # 0 stands for none

    weights = corner_weights[point, corner] * points.weights[point]
    slots = (rows[touched] - 1).long() * channels + points.channels[point]
    sums = weights.new_zeros(keys.shape[0] * channels).scatter_add(0, slots, weights)
    sums, voxel = sums.view(-1, channels), keys // classes
    totals = sums.new_zeros(math.prod(sides), channels)
    totals = totals.scatter_add(0, voxel[:, None].expand(-1, channels), sums)
    neighbour_rows = rows[keys[:, None] + torch.stack([-strides, strides], dim=1).flatten()]
    neighbour_sums = torch.cat([sums.new_zeros(1), sums[:, :pooled].sum(1)])[neighbour_rows.long()]
    voxels = keys[:, None] // strides % (size + 2) - 1
    return Splat(voxels, keys % classes, sums, totals[voxel] - sums, neighbour_sums)


def _splat_on_cpu(points: Points, shape: tuple[int, ...], width: int, pooled: int) -> Splat:
    """Splat with a linked list of pairs per voxel of a padded grid, and one buffer per slab."""
    edges = np.arange(SLABS + 1) * shape[0] // SLABS
    point_offsets, ends = (
        _count_points_per_slab(points.positions.numpy(), edges),
        np.zeros(SLABS, np.int64),
    )
    # Dense scenes need about one pair per point, and allocating pages is slow.
    for pairs_per_point in (
        2,
        8,
    ):
        starts = pairs_per_point * point_offsets + 8 * np.arange(SLABS + 1)
        first = np.full(math.prod(n + 2 for n in shape), -1, np.int32)
        pairs = torch.empty(starts[-1], 5, dtype=torch.int32)
        totals = torch.empty(starts[-1], width)
        _collect_pairs(*points, shape, edges, starts, ends, first, pairs, totals)
        if (ends + 8 <= starts[1:]).all():
            break

    used = np.concatenate(list(map(np.arange, starts, ends)))
    voxels, classes = (
        torch.empty(len(used), *row_shape, dtype=torch.int64) for row_shape in ([3], [])
    )
    result = Splat(voxels, classes, *(torch.empty(len(used), n) for n in (width, width, 6)))
    _gather_neighbours(used, shape, first, pairs, totals, pooled, *result)
    return result


@cpu.helper
def _count_points_per_slab(positions: Any, edges: Any) -> Any:
    """Return the (SLABS + 1,) cumulative counts of the points that contribute to each slab."""
    counts = np.zeros(SLABS + 1, np.int64)
    for slab in range(SLABS):
        count = counts[slab]
        for x in positions[:, 0]:
            count += (edges[slab] - 1 < x) & (x < edges[slab + 1])
        counts[slab + 1] = count
    return counts


@cpu.kernel
def _collect_pairs(
    positions: Any,
    classes: Any,
    channels: Any,
    weights: Any,
    shape: tuple,
    edges: Any,
    starts: Any,
    ends: Any,
    first: Any,
    pairs: Any,
    totals: Any,
) -> None:
    for slab in prange(SLABS):
        low, high, end, one = edges[slab], edges[slab + 1], starts[slab], np.float32(1)
        for point in range(len(positions)):
            x, y, z = positions[point, 0], positions[point, 1], positions[point, 2]
            if not (low - 1 < x < high and -1 < y < shape[1] and -1 < z < shape[2]):
                continue
            if end + 8 > starts[slab + 1]:
                break
            i0, j0, k0 = int(np.floor(x)), int(np.floor(y)), int(np.floor(z))
            for i in range(max(i0, low), min(i0 + 2, high)):
                for j in range(max(j0, 0), min(j0 + 2, shape[1])):
                    xy_weight = (one - abs(x - np.float32(i))) * (one - abs(y - np.float32(j)))
                    for k in range(max(k0, 0), min(k0 + 2, shape[2])):
                        corner_weight = xy_weight * (one - abs(z - np.float32(k)))
                        if corner_weight < np.float32(MIN_CORNER_WEIGHT):
                            continue
                        voxel = _get_padded_index(i, j, k, shape)
                        pair = _find_pair(first[voxel], pairs, classes[point])
                        if pair < 0:
                            pair, end = end, end + 1
                            pairs[pair, 0], pairs[pair, 1], pairs[pair, 2] = i, j, k
                            pairs[pair, _CLASS], pairs[pair, _NEXT] = classes[point], first[voxel]
                            first[voxel] = pair
                            for channel in range(totals.shape[1]):
                                totals[pair, channel] = 0
                        totals[pair, channels[point]] += corner_weight * weights[point]
        ends[slab] = end


@cpu.kernel
def _gather_neighbours(
    used: Any,
    shape: tuple,
    first: Any,
    pairs: Any,
    totals: Any,
    pooled: int,
    voxels: Any,
    classes: Any,
    sums: Any,
    other_sums: Any,
    neighbour_sums: Any,
) -> None:
    for row in prange(len(used)):
        pair, width = used[row], totals.shape[1]
        x, y, z, label = pairs[pair, 0], pairs[pair, 1], pairs[pair, 2], pairs[pair, _CLASS]
        voxels[row, 0], voxels[row, 1], voxels[row, 2], classes[row] = x, y, z, label
        for channel in range(width):
            sums[row, channel], other_sums[row, channel] = totals[pair, channel], 0
        other = first[_get_padded_index(x, y, z, shape)]
        while other >= 0:
            for channel in range(width if other != pair else 0):
                other_sums[row, channel] += totals[other, channel]
            other = pairs[other, _NEXT]
        for side in range(6):
            axis, step, total = side // 2, 2 * (side % 2) - 1, np.float32(0)
            i, j, k = x + step * (axis == 0), y + step * (axis == 1), z + step * (axis == 2)
            other = _find_pair(first[_get_padded_index(i, j, k, shape)], pairs, label)
            for channel in range(pooled if other >= 0 else 0):
                total += totals[other, channel]
            neighbour_sums[row, side] = total


@cpu.inlined
def _get_padded_index(x: int, y: int, z: int, shape: tuple) -> int:
    return ((x + 1) * (shape[1] + 2) + y + 1) * (shape[2] + 2) + z + 1


@cpu.inlined
def _find_pair(pair: int, pairs: Any, label: int) -> int:
    while pair >= 0 and pairs[pair, _CLASS] != label:
        pair = pairs[pair, _NEXT]
    return pair
