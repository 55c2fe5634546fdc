"""Numba kernels that convolve (N, rows, columns, C) cells in Winograd tiles.

An output tile of size x size cells transforms to side x side points, where side = size + 2. A block
of transformed tiles is (side², tiles, C), and `points` lists the points that are multiplied. A
job's `workspace` is (side + 1, side, C): a tile transformed along one axis, and one column of
cells. The input is `cells`, or SiLU(cells · affine[:, 0] + affine[:, 1]) if `affine` is not empty,
upsampled by 2 ** `shift`.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numba import prange

from occ4d.ops import cpu, epilogue, simd
from occ4d.ops.group_norm import activate
from occ4d.ops.matrix_product import PANEL, multiply
from occ4d.ops.simd import LANES, Array, Vector
from occ4d.ops.winograd_matrices import MATRICES

_CHUNK = 512  # columns of `combine_rows` that stay in the cache


def _build_transform(name: str) -> Callable[..., None]:
    """Build a loop that multiplies the first rows of `source` by a matrix, skipping its zeros."""

    def transform(size: Any, source: Array, target: Array) -> None:
        for candidate in simd.iter_cases(source.builder, size, MATRICES):
            factors = getattr(MATRICES[candidate], name)
            vectors = [source[row] for row in range(factors[0].shape[1])]
            for matrix in factors:
                vectors = [
                    reduce(operator.add, (vectors[i] * row[i] for i in np.flatnonzero(row)))
                    for row in matrix
                ]
            for row, vector in enumerate(vectors):
                target[row] = vector

    return simd.vectorise(transform, widths=(LANES,))  # callers round the count up to LANES


_transform_input, _transform_output, _transform_gradient = map(
    _build_transform, ("input", "output", "gradient")
)


@simd.vectorise
def _add_multiple(source: Array, factor: Vector, total: Array) -> None:
    total[...] += source[...] * factor


@cpu.kernel
def combine_rows(matrix: Any, rows: Any, out: Any) -> None:
    """Compute out = matrix · rows. `torch.mm` is several times slower for so small a matrix."""
    for chunk in prange((out.shape[1] + _CHUNK - 1) // _CHUNK):
        start = np.int64(chunk) * _CHUNK
        count = min(_CHUNK, out.shape[1] - start)
        for i in range(len(out)):
            simd.fill_zeros(count, out[i, start:])
            for k in range(len(rows)):
                if matrix[i, k] != 0:
                    _add_multiple(count, rows[k, start:], matrix[i, k], out[i, start:])


@cpu.kernel
def convolve(
    cells: Any,
    affine: Any,
    shift: int,
    kernels: Any,
    points: Any,
    bias: Any,
    skip: Any,
    floor: float,
    jobs: Any,
    blocks: Any,
    workspace: Any,
    out: Any,
) -> None:
    """Store max(convolution + bias + skip, floor). An empty `skip` is omitted.

    Args:
        jobs: rows of (first tile, end tile, first output channel, end output channel).
        blocks: (jobs, side² + 1, tiles + 1, C) buffers.
    """
    for job in prange(len(jobs)):
        _run_job(
            cells,
            affine,
            shift,
            kernels,
            points,
            bias,
            skip,
            floor,
            jobs[job],
            blocks[job],
            workspace[job],
            out,
        )


@cpu.nonallocating
def _run_job(
    cells: Any,
    affine: Any,
    shift: int,
    kernels: Any,
    points: Any,
    bias: Any,
    skip: Any,
    floor: float,
    job: Any,
    block: Any,
    workspace: Any,
    out: Any,
) -> None:
    first_tile, end_tile, start, end = job[0], job[1], job[2], job[3]
    # Each point's product overwrites the previous point's input, which is still in the cache.
    inputs, outputs, capacity = block[1:], block[:-1], block.shape[1] - 1
    for first in range(first_tile, end_tile, capacity):
        count, index = min(capacity, end_tile - first), 0
        _read_tiles(cells, affine, shift, first, count, workspace, inputs, np.int64(0))
        for point in range(len(inputs)):
            if index < len(points) and points[index] == point:
                panels = kernels[index, start // PANEL : (end + PANEL - 1) // PANEL]
                multiply(inputs[point], panels, outputs[point], count, False)
                index += 1
            else:
                simd.fill_zeros(count * block.shape[2], outputs[point, 0])
        _write_tiles(outputs, bias, skip, floor, first, count, start, end, workspace, out)


@cpu.kernel
def read_tile_pairs(
    cells: Any,
    affine: Any,
    shift: int,
    upstream: Any,
    first: int,
    count: int,
    workspace: Any,
    inputs: Any,
    d_outputs: Any,
) -> None:
    """Transform `count` tiles of the input and of the output gradient into two blocks."""
    for job in prange(len(workspace)):
        start = count * np.int64(job) // len(workspace)
        job_count = count * (np.int64(job) + 1) // len(workspace) - start
        _read_tiles(cells, affine, shift, first + start, job_count, workspace[job], inputs, start)
        _read_gradient_tiles(upstream, first + start, job_count, workspace[job], d_outputs, start)


@cpu.kernel
def add_kernel_gradient(inputs: Any, d_panels: Any, points: Any, channels: int, total: Any) -> None:
    """Add each point's inputsᵀ · d_outputs. `d_panels` is (side², panels, tiles, PANEL)."""
    for index in prange(len(points)):
        multiply(inputs[points[index]].T, d_panels[points[index]], total[index], channels, True)


@cpu.nonallocating
def _locate_tile(tile: int, size: int, rows: int, columns: int) -> tuple[int, int, int]:
    """Return the sample, first row and first column of an output tile."""
    across, down = (columns + size - 1) // size, (rows + size - 1) // size
    return tile // (across * down), tile // across % down * size, tile % across * size


@cpu.nonallocating
def _read_tiles(
    cells: Any,
    affine: Any,
    shift: int,
    first: int,
    count: int,
    workspace: Any,
    block: Any,
    offset: int,
) -> None:
    """Transform `count` tiles from `first` into the block's tiles from `offset`."""
    rows, columns, channels = cells.shape[1] << shift, cells.shape[2] << shift, cells.shape[3]
    side, padded, ahead = workspace.shape[1], -(-channels // LANES) * LANES, 2 * channels
    size, line = side - 2, workspace[side]
    for t in range(count):
        n, top, left = _locate_tile(first + t, size, rows, columns)
        shared = 2 if t > 0 and left > 0 else 0  # columns that the previous tile has transformed
        simd.copy(shared * side * workspace.shape[2], workspace[size, 0], workspace[0, 0], 0)
        for j in range(shared, side):
            column = left - 1 + j
            if j > 0 and column & shift:  # upsampling repeats the previous column
                simd.copy(side * workspace.shape[2], workspace[j - 1, 0], workspace[j, 0], 0)
                continue
            for i in range(side):
                row = top - 1 + i
                cell = cells[n, row >> shift, column >> shift]  # not read if it is outside the map
                if not (0 <= row < rows and 0 <= column < columns):
                    simd.fill_zeros(channels, line[i])
                elif i > 0 and row & shift:
                    simd.copy(channels, line[i - 1], line[i], 0)
                elif len(affine):
                    activate(channels, cell, affine[n], line[i], ahead)
                else:
                    simd.copy(channels, cell, line[i], ahead)
            _transform_input(padded, size, line, workspace[j])
        for i in range(side):
            _transform_input(padded, size, workspace[:, i], block[i * side :, offset + t])


@cpu.nonallocating
def _read_gradient_tiles(
    cells: Any, first: int, count: int, workspace: Any, block: Any, offset: int
) -> None:
    """Transform the output gradient into tiles; the transpose of `_write_tiles`."""
    _, rows, columns, channels = cells.shape
    side, padded = workspace.shape[1], -(-channels // LANES) * LANES
    size, line = side - 2, workspace[side]
    for t in range(count):
        n, top, left = _locate_tile(first + t, size, rows, columns)
        for j in range(size):
            for i in range(size):
                if top + i < rows and left + j < columns:
                    simd.copy(channels, cells[n, top + i, left + j], line[i], 2 * channels)
                else:
                    simd.fill_zeros(channels, line[i])
            _transform_gradient(padded, size, line, workspace[j])
        for i in range(side):
            _transform_gradient(padded, size, workspace[:, i], block[i * side :, offset + t])


@cpu.nonallocating
def _write_tiles(
    block: Any,
    bias: Any,
    skip: Any,
    floor: float,
    first: int,
    count: int,
    start: int,
    end: int,
    workspace: Any,
    out: Any,
) -> None:
    """Transform a block back into the channels of `out` from `start` to `end`."""
    rows, columns = out.shape[1], out.shape[2]
    side, padded = workspace.shape[1], -((start - end) // LANES) * LANES
    size, line = side - 2, workspace[side]
    for t in range(count):
        n, top, left = _locate_tile(first + t, size, rows, columns)
        for i in range(side):
            _transform_output(padded, size, block[i * side :, t], workspace[:, i])
        for j in range(min(size, columns - left)):
            _transform_output(padded, size, workspace[j], line)
            for i in range(min(size, rows - top)):
                epilogue.write(line[i], bias, skip, floor, out, n, top + i, left + j, start, end)
