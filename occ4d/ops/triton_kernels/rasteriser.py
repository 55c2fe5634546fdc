"""Triton kernels for `occ4d.ops.rasteriser`, which contains their reference implementations.

`terms` is (M, 10, G), and `windows` (M, 6) has each mixture's first cell and its size. Axis 0 of a
launch is the mixture, and axis 1 takes every so many rows of its window, so no list of columns is
built, and the host need not know its length.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

from occ4d.ops.triton_kernels.common import jit_for_any_size

COLUMNS = tl.constexpr(16)  # that a program evaluates at a time
MAX_PROGRAMS = 32  # for each mixture


class OccupancySums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: Tensor, windows: Tensor, rows: int, floor: float) -> Tensor:
        sums = terms.new_zeros(len(terms), min(rows, MAX_PROGRAMS), 2)
        _launch(_sum_occupancy, terms, windows, rows, floor, sums)
        ctx.save_for_backward(terms, windows)
        ctx.settings = rows, floor
        return sums.sum(1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (terms, windows), (rows, floor) = ctx.saved_tensors, ctx.settings
        d_terms = terms.new_zeros(len(terms), min(rows, MAX_PROGRAMS), *terms.shape[1:])
        _launch(_differentiate, terms, windows, rows, floor, upstream.contiguous(), d_terms)
        return d_terms.sum(1), None, None, None


def list_voxels(
    terms: Tensor, windows: Tensor, shape: tuple[int, ...], threshold: float
) -> tuple[Tensor, Tensor]:
    """Return the voxels above `threshold`, and on the host each mixture's count of them."""
    # Both passes run one binary, so they round alike and find the same voxels.
    launch = partial(_launch, _list_voxels, terms, windows, shape[0], threshold)
    counts = windows.new_zeros(len(terms), shape[0])
    launch(counts, counts, counts, 0, *shape)
    ends, totals = counts.view(-1).cumsum(0, dtype=counts.dtype), counts.sum(1).cpu()
    voxels = counts.new_empty(max(1, total := int(totals.sum())))
    launch(counts, ends, voxels, 1, *shape)
    return voxels[:total], totals


def _launch(kernel: Any, terms: Tensor, windows: Tensor, rows: int, *arguments: Any) -> None:
    if len(terms):
        count = terms.shape[2]
        lanes = max(64, triton.next_power_of_2(count))
        kernel[len(terms), min(rows, MAX_PROGRAMS)](terms, windows, *arguments, count, lanes)


@triton.jit
def _load_mixture(terms: Value, windows: Value, count: Value, lanes: Value) -> Value:
    """Return this program's ten (1, lanes) terms, and the first and last cells of its window."""
    mask = tl.arange(0, lanes)[None, :] < count
    terms += tl.program_id(0) * 10 * count + tl.arange(0, lanes)[None, :]
    mixture = ()  # type: tuple
    for index in tl.static_range(10):
        mixture += (tl.load(terms + index * count, mask, 0.0),)
    windows += tl.program_id(0) * 6
    x, y, z = tl.load(windows), tl.load(windows + 1), tl.load(windows + 2)
    ends = (x + tl.load(windows + 3), y + tl.load(windows + 4), z + tl.load(windows + 5))
    return mixture, (x + tl.program_id(1), y, z), ends


@triton.jit
def _compute_peaks(mixture: Value, x: Value, first_y: Value, end_y: Value) -> Value:
    """Return each Gaussian's (COLUMNS, lanes) peak density and its z, and dx and dy."""
    y = first_y + tl.arange(0, COLUMNS)[:, None]
    dx = x - mixture[0]
    dy = y - mixture[1] - mixture[3] * dx
    peaks = mixture[9] * tl.exp(mixture[6] * dx * dx + mixture[7] * dy * dy)
    return tl.where(y < end_y, peaks, 0.0), mixture[2] + mixture[4] * dx + mixture[5] * dy, dx, dy


@triton.jit
def _evaluate(mixture: Value, peaks: Value, dz: Value) -> Value:
    """Return the (COLUMNS,) occupancy at one height, and each Gaussian's density there."""
    densities = peaks * tl.exp(mixture[8] * dz * dz)
    return 1 - tl.exp(tl.sum(tl.log(tl.maximum(1 - densities, 1e-7)), 1)), densities


@jit_for_any_size
def _sum_occupancy(
    terms: Value, windows: Value, floor: Value, sums: Value, count: Value, lanes: tl.constexpr
) -> None:
    mixture, first, end = _load_mixture(terms, windows, count, lanes)
    total, focal = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    for x in range(first[0], end[0], tl.num_programs(1)):
        for y in range(first[1], end[1], COLUMNS):
            peaks, heights, _, _ = _compute_peaks(mixture, x, y, end[1])
            if tl.max(tl.sum(peaks, 1)) >= floor:  # P is at most the sum of the densities
                for z in range(first[2], end[2]):
                    p = _evaluate(mixture, peaks, z - heights)[0]
                    p = tl.where(p >= floor, p, 0.0)
                    total, focal = total + p, focal - p * p * tl.log(tl.maximum(1 - p, floor))
    sums += 2 * (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1))
    tl.store(sums, tl.sum(total))
    tl.store(sums + 1, tl.sum(focal))


@jit_for_any_size
def _differentiate(
    terms: Value,
    windows: Value,
    floor: Value,
    upstream: Value,
    d_terms: Value,
    count: Value,
    lanes: tl.constexpr,
) -> None:
    mixture, first, end = _load_mixture(terms, windows, count, lanes)
    d_total = tl.load(upstream + 2 * tl.program_id(0))
    d_focal = tl.load(upstream + 2 * tl.program_id(0) + 1)
    term, lane = tl.arange(0, 16)[:, None], tl.arange(0, lanes)[None, :]
    gradients = tl.zeros([16, lanes], tl.float32)
    for x in range(first[0], end[0], tl.num_programs(1)):
        for y in range(first[1], end[1], COLUMNS):
            peaks, heights, dx, dy = _compute_peaks(mixture, x, y, end[1])
            if tl.max(tl.sum(peaks, 1)) >= floor:
                # sum_n is a column's sum of the derivative by each log density, times dzⁿ.
                sum_0, sum_1, sum_2 = 0 * peaks, 0 * peaks, 0 * peaks
                for z in range(first[2], end[2]):
                    dz = z - heights
                    p, densities = _evaluate(mixture, peaks, dz)
                    slope = tl.where(1 - p >= floor, p * p / tl.maximum(1 - p, floor), 0.0)
                    slope -= 2 * p * tl.log(tl.maximum(1 - p, floor))
                    d_p = tl.where(p >= floor, d_total + d_focal * slope, 0.0)
                    d_log = (d_p * (1 - p))[:, None] * densities / tl.maximum(1 - densities, 1e-7)
                    sum_0, sum_1, sum_2 = sum_0 + d_log, sum_1 + d_log * dz, sum_2 + d_log * dz * dz
                by_z = 2 * mixture[8] * sum_1
                by_y = 2 * mixture[7] * dy * sum_0 - mixture[5] * by_z
                by_x = 2 * mixture[6] * dx * sum_0 - mixture[4] * by_z - mixture[3] * by_y
                by_opacity = sum_0 / tl.maximum(mixture[9], 1e-30)
                by_shifts = (-by_x, -by_y, -by_z, -by_y * dx, -by_z * dx, -by_z * dy)
                parts = by_shifts + (sum_0 * dx * dx, sum_0 * dy * dy, sum_2, by_opacity)  # noqa: RUF005
                for index in tl.static_range(10):
                    gradients += tl.where(term == index, tl.sum(parts[index], 0)[None, :], 0.0)
    d_terms += (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * 10 * count
    tl.store(d_terms + term * count + lane, gradients, (term < 10) & (lane < count))


@jit_for_any_size
def _list_voxels(
    terms: Value,
    windows: Value,
    threshold: Value,
    counts: Value,
    ends: Value,
    voxels: Value,
    is_writing: Value,
    rows: Value,
    columns: Value,
    heights: Value,
    count: Value,
    lanes: tl.constexpr,
) -> None:
    """Fill the (M, rows) `counts`, or with their cumulative `ends` write the `voxels` in order."""
    mixture, first, end = _load_mixture(terms, windows, count, lanes)
    for x in range(first[0], end[0], tl.num_programs(1)):
        row, position, end_y = tl.program_id(0) * rows + x, 0, end[1]
        if is_writing:
            position = tl.load(ends + row) - tl.load(counts + row)
            end_y = tl.where(tl.load(counts + row) > 0, end_y, 0)
        for y in range(first[1], end_y, COLUMNS):
            peaks, peak_heights, _, _ = _compute_peaks(mixture, x, y, end_y)
            if tl.max(tl.sum(peaks, 1)) > threshold:
                bits, sizes = tl.zeros([COLUMNS], tl.int64), tl.zeros([COLUMNS], tl.int32)
                for z in range(first[2], end[2]):
                    is_occupied = _evaluate(mixture, peaks, z - peak_heights)[0] > threshold
                    bits |= is_occupied.to(tl.int64) << z
                    sizes += is_occupied.to(tl.int32)
                if is_writing:
                    level = tl.arange(0, 64)[None, :]
                    flags = ((bits[:, None] >> level) & 1).to(tl.int32)
                    target = (
                        (position + tl.cumsum(sizes, 0) - sizes)[:, None] + tl.cumsum(flags, 1) - 1
                    )
                    column = x * columns + y + tl.arange(0, COLUMNS)[:, None]
                    tl.store(voxels + target, column * heights + level, flags > 0)
                position += tl.sum(sizes)
        if is_writing == 0:
            tl.store(counts + row, position)
