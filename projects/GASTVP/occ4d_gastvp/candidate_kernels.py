"""Numba kernels for forecasts on a CPU. `VoxelPrior` and `TrustHead` contain their references."""

from typing import Any

import numpy as np
from numba import prange

from occ4d.ops import cpu


@cpu.kernel
def pool_evidence(
    voxels: Any, classes: Any, sums: Any, side: int, totals: Any, nearby: Any
) -> None:
    """Fill (M, H) `nearby` with the `totals` (blocks of `side`, classes, H) around each pair."""
    for row in range(len(voxels)):
        x, y, z = _locate_block(voxels, row, side)
        for channel in range(nearby.shape[1]):
            totals[x, y, z, classes[row], channel] += sums[row, channel]
    for row in prange(len(voxels)):
        x, y, z = _locate_block(voxels, row, side)
        for channel in range(nearby.shape[1]):
            nearby[row, channel] = totals[x, y, z, classes[row], channel]


@cpu.inlined
def _locate_block(voxels: Any, row: int, side: int) -> Any:
    u = np.uint32  # whose division is several times as fast
    return u(voxels[row, 0]) // u(side), u(voxels[row, 1]) // u(side), u(voxels[row, 2]) // u(side)


@cpu.inlined
def _copy(source: Any, source_row: int, scale: float, target: Any, row: int, start: int) -> int:
    for index in range(source.shape[1]):
        target[row, np.uint64(start + index)] = np.float32(scale) * source[source_row, index]
    return start + source.shape[1]


@cpu.kernel
def gather_inputs(
    voxels: Any,
    classes: Any,
    sums: Any,
    other_sums: Any,
    neighbour_sums: Any,
    nearby: Any,
    view: Any,
    class_terms: Any,
    context_terms: Any,
    features: Any,
    terms: Any,
) -> None:
    """Fill each candidate's row of the first layer's input `features`, and of its other `terms`.

    Args:
        view: (X, Y, H + 1).
        class_terms: (classes, Z, hidden).
        context_terms: (h, w, hidden).
    """
    (rows, columns, _), (height, width, _) = view.shape, context_terms.shape
    strides = np.uint32(rows // height), np.uint32(columns // width)
    views = view.reshape(-1, view.shape[2])
    for row in prange(len(voxels)):
        x, y, z, label = voxels[row, 0], voxels[row, 1], voxels[row, 2], classes[row]
        start = _copy(sums, row, 1, features, row, 0)
        start = _copy(other_sums, row, 1, features, row, start)
        start = _copy(neighbour_sums, row, 1 / 3, features, row, start)
        start = _copy(nearby, row, 1, features, row, start)
        _copy(views, x * columns + y, 1, features, row, start)
        i, j = np.uint32(x) // strides[0], np.uint32(y) // strides[1]
        for index in range(terms.shape[1]):
            terms[row, index] = class_terms[label, z, index] + context_terms[i, j, index]
