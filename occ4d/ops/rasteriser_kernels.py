"""Numba kernels for `occ4d.ops.rasteriser`, which contains their reference implementations.

`terms` is (M, 10, G), and a column is a row of the (K,) `mixture`, `x` and `y`.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from occ4d.ops import cpu, simd
from occ4d.ops.simd import Array, Vector

BLOCK = 64  # columns that share temporary arrays
TOLERANCE = 1e-3  # relative, for rounding in the bounds on P


@cpu.inlined
def _compute_peaks(mixture_terms: Any, x: Any, y: Any, peaks: Any, heights: Any) -> Any:
    """Fill `peaks` and `heights` with each Gaussian's peak density and z. Return a bound on P."""
    transmittance = np.float32(1)
    for g in range(len(peaks)):
        dx = x - mixture_terms[0, g]
        dy = y - mixture_terms[1, g] - mixture_terms[3, g] * dx
        peaks[g] = mixture_terms[9, g] * cpu.exp(
            mixture_terms[6, g] * dx * dx + mixture_terms[7, g] * dy * dy
        )
        heights[g] = mixture_terms[2, g] + mixture_terms[4, g] * dx + mixture_terms[5, g] * dy
        transmittance *= np.float32(1) - peaks[g]
    return np.float32(1) - transmittance


@cpu.inlined
def _compute_voxel(mixture_terms: Any, peaks: Any, heights: Any, z: Any) -> Any:
    """Return P at height `z` of the column that `_compute_peaks` has prepared."""
    transmittance = np.float32(1)
    for g in range(len(peaks)):
        dz = z - heights[g]
        transmittance *= np.float32(1) - peaks[g] * cpu.exp(mixture_terms[8, g] * dz * dz)
    return np.float32(1) - transmittance


@cpu.kernel
def compute_bounds(terms: Any, mixture: Any, x: Any, y: Any, out: Any) -> None:
    for block in prange((len(out) + BLOCK - 1) // BLOCK):
        peaks, heights = np.empty(terms.shape[2], np.float32), np.empty(terms.shape[2], np.float32)
        for k in range(block * BLOCK, min(len(out), (block + 1) * BLOCK)):
            out[k] = _compute_peaks(
                terms[mixture[k]], np.float32(x[k]), np.float32(y[k]), peaks, heights
            )


@cpu.kernel
def compute_occupancy(terms: Any, mixture: Any, x: Any, y: Any, z: Any, out: Any) -> None:
    for block in prange((len(out) + BLOCK - 1) // BLOCK):
        peaks, heights = np.empty(terms.shape[2], np.float32), np.empty(terms.shape[2], np.float32)
        for k in range(block * BLOCK, min(len(out), (block + 1) * BLOCK)):
            mixture_terms = terms[mixture[k]]
            _compute_peaks(mixture_terms, np.float32(x[k]), np.float32(y[k]), peaks, heights)
            for level in range(z.shape[1]):
                out[k, level] = _compute_voxel(
                    mixture_terms, peaks, heights, np.float32(z[k, level])
                )


def list_voxels(
    terms: Tensor, windows: Tensor, shape: tuple[int, ...], threshold: float
) -> tuple[Tensor, Tensor]:
    """Return the int32 flat indices of the voxels with P > `threshold`, and each mixture's count.

    Args:
        windows: (M, 6) first cells and sizes of the boxes to search.
    """
    terms, windows = terms.contiguous(), windows.long()
    volumes = windows[:, 3:].prod(1)
    starts, counts = volumes.cumsum(0) - volumes, torch.zeros_like(volumes)
    voxels = torch.empty(int(volumes.sum()), dtype=torch.int32)  # most pages are never touched
    buffers = torch.zeros(len(terms), 5, max(terms.shape[2], shape[2] + simd.LANES))
    _list_voxels(terms, windows, *shape[1:], np.float32(threshold), starts, buffers, voxels, counts)
    parts = (voxels.narrow(0, *part) for part in zip(starts.tolist(), counts.tolist(), strict=True))
    return torch.cat([voxels[:0], *parts]), counts


@cpu.kernel
def _list_voxels(
    terms: Any,
    windows: Any,
    columns: int,
    levels: int,
    threshold: Any,
    starts: Any,
    buffers: Any,
    voxels: Any,
    counts: Any,
) -> None:
    for m in prange(len(terms)):
        counts[m] = _search_window(
            terms[m], windows[m], columns, levels, threshold, buffers[m], voxels[starts[m] :]
        )


@cpu.nonallocating
def _search_window(
    mixture_terms: Any,
    window: Any,
    columns: int,
    levels: int,
    threshold: Any,
    buffer: Any,
    voxels: Any,
) -> int:
    """Store one mixture's voxels, and return their count. Cheap bounds on P decide most voxels."""
    peaks, heights = buffer[0, : mixture_terms.shape[1]], buffer[1]
    z, lower, upper = buffer[2], buffer[3], buffer[4]
    bottom, depth, count = window[2], window[5], 0
    low, high = np.float32(threshold * (1 - TOLERANCE)), np.float32(threshold * (1 + TOLERANCE))
    for level in range(depth):
        z[level] = bottom + level
    for x in range(window[0], window[0] + window[3]):
        for y in range(window[1], window[1] + window[4]):
            if (
                not _compute_peaks(mixture_terms, np.float32(x), np.float32(y), peaks, heights)
                >= low
            ):
                continue
            padded = -(-depth // simd.LANES) * simd.LANES
            _bound_column(padded, mixture_terms, peaks, heights, z, lower, upper)
            for level in range(depth):
                if upper[level] >= low and (
                    lower[level] > high
                    or _compute_voxel(mixture_terms, peaks, heights, z[level]) > threshold
                ):
                    voxels[count] = (x * columns + y) * levels + bottom + level
                    count += 1
    return count


@simd.vectorise
def _bound_column(
    mixture_terms: Array, peaks: Array, heights: Array, z: Array, lower: Array, upper: Array
) -> None:
    def attenuate(g: Any, most: Vector, least: Vector) -> list[Vector]:
        dz = z[...] - heights.broadcast(g)
        density = peaks.broadcast(g) * (mixture_terms.broadcast(8, g) * dz * dz).bound_exp()
        return [most - most * (density * (1 / simd.EXP_BOUND_RATIO)), least - least * density]

    ones = Vector.broadcast(z.builder, 1, z.width)
    most, least = simd.accumulate(peaks.shape[0], [ones, ones], attenuate)
    lower[...], upper[...] = 1 - most, 1 - least


@cpu.kernel
def differentiate(
    terms: Any, starts: Any, x: Any, y: Any, z: Any, values: Any, upstream: Any, d_terms: Any
) -> None:
    """Add to `d_terms`. The columns of mixture m are those from `starts[m]` to `starts[m + 1]`."""
    f, count = np.float32, terms.shape[2]
    for m in prange(len(terms)):
        mixture_terms, d_mixture_terms, buffer = (
            terms[m],
            d_terms[m],
            np.empty((5, count), np.float32),
        )
        peaks, heights, sum_0, sum_1, sum_2 = (
            buffer[0],
            buffer[1],
            buffer[2],
            buffer[3],
            buffer[4],
        )
        for k in range(starts[m], starts[m + 1]):
            _compute_peaks(mixture_terms, f(x[k]), f(y[k]), peaks, heights)
            # sum_n is the column's sum of the derivative by each log density, times dzⁿ.
            for g in range(count):
                sum_0[g], sum_1[g], sum_2[g] = 0, 0, 0
            for level in range(z.shape[1]):
                d_transmittance = upstream[k, level] * (f(1) - values[k, level])
                for g in range(count):
                    dz = f(z[k, level]) - heights[g]
                    density = peaks[g] * cpu.exp(mixture_terms[8, g] * dz * dz)
                    d_log_density = d_transmittance * density / max(f(1) - density, f(1e-7))
                    sum_0[g] += d_log_density
                    sum_1[g] += d_log_density * dz
                    sum_2[g] += d_log_density * dz * dz
            for g in range(count):
                dx = f(x[k]) - mixture_terms[0, g]
                dy = f(y[k]) - mixture_terms[1, g] - mixture_terms[3, g] * dx
                by_z = f(2) * mixture_terms[8, g] * sum_1[g]
                by_y = f(2) * mixture_terms[7, g] * dy * sum_0[g] - mixture_terms[5, g] * by_z
                by_x = (
                    f(2) * mixture_terms[6, g] * dx * sum_0[g]
                    - mixture_terms[4, g] * by_z
                    - mixture_terms[3, g] * by_y
                )
                d_mixture_terms[0, g] -= by_x
                d_mixture_terms[1, g] -= by_y
                d_mixture_terms[2, g] -= by_z
                d_mixture_terms[3, g] -= by_y * dx
                d_mixture_terms[4, g] -= by_z * dx
                d_mixture_terms[5, g] -= by_z * dy
                d_mixture_terms[6, g] += sum_0[g] * dx * dx
                d_mixture_terms[7, g] += sum_0[g] * dy * dy
                d_mixture_terms[8, g] += sum_2[g]
                d_mixture_terms[9, g] += sum_0[g] / max(mixture_terms[9, g], f(1e-30))
