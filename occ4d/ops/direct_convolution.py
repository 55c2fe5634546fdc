"""Convolutions and matrix products in fp32 on the CPU, by `occ4d.ops.matrix_product`.

Each thread gathers the patches of a block of output cells, multiplies them and writes the result
with its bias, skip and ReLU. It is for strided and 1 x 1 convolutions and for linear layers.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.ops import cpu, epilogue, matrix_product, simd
from occ4d.ops.matrix_product import BLOCK_DEPTH, BLOCK_ROWS, PANEL, allocate_rows, pack_panels
from occ4d.ops.memo import memoise

BLOCK_CELLS = 8 * BLOCK_ROWS  # output cells per block; each block reads the kernel again
MIN_CELLS, MIN_MACS = 512, 2**24  # below them, packing the kernel and the call cost too much
# With AVX2, PyTorch's libraries reach 50 to 80 % of the peak rate. Other CPUs keep them.
IS_FASTER = torch.backends.cpu.get_cpu_capability() == "AVX2"


def supports(inputs: Tensor, weight: Tensor) -> bool:
    """Return whether to use this module for a layer with an (outputs, inputs, ...) weight."""
    return (
        IS_FASTER
        and cpu.supports_float32(inputs)
        and len(weight) >= 2 * PANEL
        and inputs.numel() >= MIN_CELLS * weight.shape[1]
        and inputs.numel() * len(weight) >= MIN_MACS
    )


def convolve(
    maps: Tensor,
    conv: Any,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Compute conv(maps) + residual, with an optional ReLU, on (N, C, rows, columns) maps.

    Args:
        conv: supplies the stride and the padding, which are equal along both axes, and stores the
            packed `weight`.
        residual: of the output's size, or half of it, in which case it is upsampled.
    """
    cells, skip = (m if m is None else m.movedim(1, -1).contiguous() for m in (maps, residual))
    panels, stride, padding = _get_panels(conv, weight), conv.stride[0], conv.padding[0]
    return _Convolve.apply(cells, weight, bias, skip, panels, stride, padding, relu).movedim(-1, 1)


def apply_linear(inputs: Tensor, linear: nn.Linear) -> Tensor:
    """Compute linear(inputs) as a 1 x 1 convolution."""
    cells = inputs.contiguous().view(1, 1, -1, inputs.shape[-1])
    weight = linear.weight[:, :, None, None]
    out = _Convolve.apply(
        cells, weight, linear.bias, None, _get_panels(linear, weight), 1, 0, False
    )
    return out.view(*inputs.shape[:-1], -1)


def _get_panels(layer: nn.Module, weight: Tensor) -> Tensor:
    """Return the (panels, k · k · inputs, PANEL) form of an (outputs, inputs, k, k) weight."""
    taps = weight.detach().permute(2, 3, 1, 0)
    # The memo keeps `taps`, so that a later temporary `weight` cannot have the same address.
    return memoise(layer, "panels", lambda: (pack_panels(taps.flatten(0, 2)), taps), [weight])[0]


def multiply(left: Tensor, panels: Tensor, columns: int) -> Tensor:
    """Return left · right, where `panels` is `pack_panels(right)` and `right` has `columns`."""
    return _convolve(left.contiguous()[None, None], panels, columns)[0, 0]


class ProductSum:
    """A running sum of matrix products leftᵀ · right, such as a weight's gradient."""

    def __init__(self, rows: int, columns: int) -> None:
        self._jobs = matrix_product.split_rows(rows, cpu.get_job_count())
        self._buffers = allocate_rows(len(self._jobs), BLOCK_DEPTH, BLOCK_CELLS)
        self._padded = torch.from_numpy(allocate_rows(rows + BLOCK_ROWS, columns)).zero_()
        self.total = self._padded[:rows, :columns]

    def add(self, left: Tensor, right: Tensor) -> None:
        """Add the product of (depth, rows) `left` and (depth, columns) `right`."""
        _add_product(left.contiguous(), pack_panels(right), self._jobs, self._buffers, self._padded)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cells: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        skip, panels, stride, padding, relu = rest
        out = _convolve(
            cells, panels, len(weight), weight.shape[2], stride, padding, bias, skip, relu
        )
        ctx.save_for_backward(cells, weight, out if relu else None)
        ctx.stride, ctx.padding = stride, padding
        ctx.skip_shape = None if skip is None else skip.shape
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        cells, weight, out = ctx.saved_tensors
        upstream, d_bias, d_skip = epilogue.differentiate(
            upstream, out, ctx.skip_shape, *ctx.needs_input_grad[2:4]
        )
        arguments = cells, weight, upstream, ctx.stride, ctx.padding
        d_cells = _compute_input_gradient(*arguments) if ctx.needs_input_grad[0] else None
        d_weight = _compute_weight_gradient(*arguments) if ctx.needs_input_grad[1] else None
        return d_cells, d_weight, d_bias, d_skip, None, None, None, None


def _view_patches(padded: Tensor, size: int, stride: int) -> Tensor:
    """View a (rows, columns, C) map as (output rows, output columns, size, size, C) patches."""
    return padded.unfold(0, size, stride).unfold(1, size, stride).movedim(2, -1)


def _compute_input_gradient(
    cells: Tensor, weight: Tensor, upstream: Tensor, stride: int, padding: int
) -> Tensor:
    (batch, rows, columns, inputs), size = cells.shape, weight.shape[2]
    panels = pack_panels(weight.movedim(1, -1).flatten(1))
    if (size, stride, padding) == (1, 1, 0):
        return _convolve(upstream, panels, inputs)
    total = cpu.allocate(batch, rows + 2 * padding, columns + 2 * padding, inputs)
    for d_padded, d_out in zip(total, upstream, strict=True):  # one sample stays in the cache
        patches = _view_patches(d_padded.zero_(), size, stride)
        d_patches = _convolve(d_out[None], panels, size * size * inputs).view(patches.shape)
        for i, j in np.ndindex(size, size):  # patches overlap, but one tap's cells are distinct
            patches[:, :, i, j].add_(d_patches[:, :, i, j])
    return total[:, padding : padding + rows, padding : padding + columns]


def _compute_weight_gradient(
    cells: Tensor, weight: Tensor, upstream: Tensor, stride: int, padding: int
) -> Tensor:
    size, products = weight.shape[2], ProductSum(len(weight), weight[0].numel())
    for sample, d_out in zip(cells, upstream, strict=True):
        padded = F.pad(sample, (0, 0, *[padding] * 4)) if padding else sample
        products.add(
            d_out.flatten(0, 1), _view_patches(padded, size, stride).flatten(2).flatten(0, 1)
        )
    return products.total.unflatten(1, (size, size, -1)).movedim(-1, 1)


def _convolve(
    cells: Tensor,
    panels: Tensor,
    outputs: int,
    size: int = 1,
    stride: int = 1,
    padding: int = 0,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    matrix_product.check_depth(panels, size * size * cells.shape[3])
    rows, columns = ((count + 2 * padding - size) // stride + 1 for count in cells.shape[1:3])
    out, cell_count = cpu.allocate(len(cells), rows, columns, outputs), len(cells) * rows * columns
    jobs = matrix_product.split_rows(cell_count, cpu.get_job_count())
    patches, totals = (allocate_rows(len(jobs), BLOCK_CELLS, n) for n in (panels.shape[1], outputs))
    _convolve_blocks(
        cells,
        panels,
        size,
        stride,
        padding,
        *epilogue.get_arguments(out, bias, skip, relu),
        jobs,
        patches,
        totals,
        out,
    )
    matrix_product.executed["macs"] += out.numel() * panels.shape[1]
    return out


@cpu.kernel
def _convolve_blocks(
    cells: Any,
    panels: Any,
    size: int,
    stride: int,
    padding: int,
    bias: Any,
    skip: Any,
    floor: float,
    jobs: Any,
    patches: Any,
    totals: Any,
    out: Any,
) -> None:
    for job in prange(len(jobs)):
        for first in range(jobs[job, 0], jobs[job, 1], BLOCK_CELLS):
            count = min(BLOCK_CELLS, jobs[job, 1] - first)
            _convolve_block(
                cells,
                panels,
                size,
                stride,
                padding,
                bias,
                skip,
                floor,
                first,
                count,
                patches[job],
                totals[job],
                out,
            )


@cpu.nonallocating
def _convolve_block(
    cells: Any,
    panels: Any,
    size: int,
    stride: int,
    padding: int,
    bias: Any,
    skip: Any,
    floor: float,
    first: int,
    count: int,
    patches: Any,
    totals: Any,
    out: Any,
) -> None:
    _, rows, columns, outputs = out.shape
    inputs, span, ahead = cells.shape[3], size * cells.shape[3], 2 * stride * cells.shape[3]
    first_cell = first // (rows * columns), first // columns % rows, first % columns
    n, row, column = first_cell
    for index in range(count):
        top, left = row * stride - padding, column * stride - padding
        low, high = max(0, -left), min(size, cells.shape[2] - left)
        for i in range(size):
            is_inside = 0 <= top + i < cells.shape[1]
            if not is_inside or high - low < size:
                simd.fill_zeros(span, patches[index, i * span :])
            if is_inside and low < high:  # a patch's row is contiguous in `cells`
                target = patches[index, i * span + low * inputs :]
                simd.copy((high - low) * inputs, cells[n, top + i, left + low], target, ahead)
        n, row, column = _advance(n, row, column, rows, columns)
    matrix_product.multiply(patches, panels, totals, count, False)
    n, row, column = first_cell
    for index in range(count):
        epilogue.write(totals[index], bias, skip, floor, out, n, row, column, 0, outputs)
        n, row, column = _advance(n, row, column, rows, columns)


@cpu.nonallocating
def _advance(n: int, row: int, column: int, rows: int, columns: int) -> tuple[int, int, int]:
    """Return the next cell's indices, without a division."""
    if column + 1 < columns:
        return n, row, column + 1
    return (n, row + 1, 0) if row + 1 < rows else (n + 1, 0, 0)


@cpu.kernel
def _add_product(transposed: Any, panels: Any, jobs: Any, buffers: Any, out: Any) -> None:
    for job in prange(len(jobs)):
        for start in range(0, len(transposed), BLOCK_DEPTH):
            part, buffer = panels[:, start : start + BLOCK_DEPTH], buffers[job]
            for first in range(jobs[job, 0], jobs[job, 1], BLOCK_CELLS):
                count = min(BLOCK_CELLS, jobs[job, 1] - first)
                for k in range(part.shape[1]):
                    simd.copy(count, transposed[start + k, first:], buffer[k], BLOCK_CELLS)
                matrix_product.multiply(buffer.T, part, out[first:], count, True)
