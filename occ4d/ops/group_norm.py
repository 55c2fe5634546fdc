"""GroupNorm followed by SiLU, on the CPU's (N, rows, columns, C) float32 cells."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from occ4d.ops import cpu, simd
from occ4d.ops.simd import INDEX, Array

_AHEAD = INDEX(512)  # elements to prefetch ahead in a stream


def compute_affine(cells: Tensor, norm: nn.GroupNorm) -> tuple[Tensor, Tensor]:
    """Return the (N, 2, C) scale and shift that are equivalent to `norm` on `cells`.

    Also return the (N, 2, groups, 1) float64 means and reciprocal standard deviations.
    """
    batch, rows, _, channels = cells.shape
    sums, affine = np.zeros((batch, rows, 2, channels), np.float32), torch.empty(batch, 2, channels)
    moments = torch.empty(batch, 2, norm.num_groups, 1, dtype=torch.float64)
    _compute_affine(cells, norm.weight, norm.bias, norm.eps, sums, affine, moments)
    return affine, moments


def differentiate(
    cells: Tensor, gradient: Tensor, affine: Tensor, moments: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Overwrite the `gradient` of SiLU's output with that of `cells`.

    Returns:
        The gradients of the norm's weight and bias.
    """
    (batch, rows, columns, channels), (mean, reciprocal) = cells.shape, moments.unbind(1)
    sums, grouped = cells.new_zeros(batch, rows, 2, channels), (moments.shape[2], -1)
    _differentiate_silu(cells, affine, gradient, sums)
    d_bias, by_cells = sums.sum(1, dtype=torch.float64).unflatten(2, grouped).unbind(1)
    d_weight = (by_cells - mean * d_bias) * reciprocal
    # The gradient through the moments is affine in the cells.
    by_mean, by_variance = (
        (term * weight.view(grouped)).mean(2, keepdim=True) * reciprocal / (rows * columns)
        for term in (d_bias, d_weight)
    )
    slope = -by_variance * reciprocal
    terms = torch.stack([slope, -by_mean - slope * mean], 1).expand(-1, -1, *d_bias.shape[1:])
    _differentiate_norm(cells, affine, terms.flatten(2).float().contiguous(), gradient)
    return d_weight.sum(0).flatten().float(), d_bias.sum(0).flatten().float()


@simd.vectorise
def activate(cell: Array, affine: Array, out: Array, prefetch_distance: Any) -> None:
    """Store SiLU(cell · affine[0] + affine[1])."""
    cell.prefetch(prefetch_distance)
    normed = cell[...] * affine[0] + affine[1]
    out[...] = normed / (1 + (0 - normed).exp())


@simd.vectorise
def _add_moments(cell: Array, sums: Array) -> None:
    cell.prefetch(_AHEAD)
    value = cell[...]
    sums[0] += value
    sums[1] += value * value


@simd.vectorise
def _apply_silu_gradient(cell: Array, affine: Array, gradient: Array, sums: Array) -> None:
    cell.prefetch(_AHEAD)
    gradient.prefetch(_AHEAD)
    value = cell[...]
    normed = value * affine[0] + affine[1]
    sigmoid = 1 / (1 + (0 - normed).exp())
    gradient[...] = d_normed = gradient[...] * sigmoid * (1 + normed * (1 - sigmoid))
    sums[0] += d_normed
    sums[1] += d_normed * value


@simd.vectorise
def _apply_norm_gradient(cell: Array, affine: Array, terms: Array, gradient: Array) -> None:
    gradient[...] = gradient[...] * affine[0] + (cell[...] * terms[0] + terms[1])


@cpu.kernel
def _compute_affine(
    cells: Any, weight: Any, bias: Any, eps: float, sums: Any, affine: Any, moments: Any
) -> None:
    batch, rows, columns, channels = cells.shape
    for line in prange(batch * rows):
        n, row = divmod(np.int64(line), rows)
        for column in range(columns):
            _add_moments(channels, cells[n, row, column], sums[n, row])
    width = channels // moments.shape[2]
    for n in range(batch):
        for group in range(moments.shape[2]):
            mean, square, count = 0.0, 0.0, rows * columns * width
            for row in range(rows):
                for c in range(group * width, (group + 1) * width):
                    mean, square = mean + sums[n, row, 0, c], square + sums[n, row, 1, c]
            mean /= count
            reciprocal = 1 / np.sqrt(np.maximum(square / count - mean**2, 0.0) + eps)
            moments[n, 0, group, 0], moments[n, 1, group, 0] = mean, reciprocal
            for c in range(group * width, (group + 1) * width):
                affine[n, 0, c] = weight[c] * reciprocal
                affine[n, 1, c] = bias[c] - mean * weight[c] * reciprocal


@cpu.kernel
def _differentiate_silu(cells: Any, affine: Any, gradient: Any, sums: Any) -> None:
    batch, rows, columns, channels = cells.shape
    for line in prange(batch * rows):
        n, row = divmod(np.int64(line), rows)
        for k in range(columns):
            _apply_silu_gradient(
                channels, cells[n, row, k], affine[n], gradient[n, row, k], sums[n, row]
            )


@cpu.kernel
def _differentiate_norm(cells: Any, affine: Any, terms: Any, gradient: Any) -> None:
    batch, rows, columns, channels = cells.shape
    for line in prange(batch * rows):
        n, row = divmod(np.int64(line), rows)
        for k in range(columns):
            _apply_norm_gradient(
                channels, cells[n, row, k], affine[n], terms[n], gradient[n, row, k]
            )
