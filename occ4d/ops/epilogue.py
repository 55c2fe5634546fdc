"""The bias, skip and ReLU that end a convolution of (N, rows, columns, C) cells on the CPU.

A skip of half the output's size is upsampled.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from occ4d.ops import cpu, simd
from occ4d.ops.simd import Array, Vector


def get_arguments(
    out: Tensor, bias: Tensor | None, skip: Tensor | None, relu: bool
) -> tuple[Tensor, Tensor, float]:
    """Return the `bias`, `skip` and `floor` of `write`, which have one type each."""
    if skip is not None:
        batch, rows, columns, channels = skip.shape
        if out.shape not in (skip.shape, (batch, 2 * rows, 2 * columns, channels)):
            raise ValueError(f"The skip's shape is {skip.shape}, but the output's is {out.shape}.")
    bias = out.new_zeros(out.shape[3]) if bias is None else bias.contiguous()
    return bias, out[:0] if skip is None else skip, 0.0 if relu else -math.inf


@cpu.inlined
def write(
    total: Any,
    bias: Any,
    skip: Any,
    floor: float,
    out: Any,
    n: int,
    row: int,
    column: int,
    start: int,
    end: int,
) -> None:
    """Store max(total + bias + skip, floor) in one cell's channels from `start` to `end`."""
    ahead, shift = 2 * out.shape[3], int(skip.shape[1] < out.shape[1])
    if len(skip):
        _add(end - start, skip[n, row >> shift, column >> shift, start:], total, ahead)
    _store(end - start, total, bias[start:], floor, out[n, row, column, start:], ahead)


def differentiate(
    upstream: Tensor,
    relu_output: Tensor | None,
    skip_shape: torch.Size | None,
    needs_bias: bool,
    needs_skip: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the gradients of the convolution's result, the bias and the skip."""
    upstream, d_skip = upstream.contiguous(), None
    if relu_output is not None:
        upstream = torch.ops.aten.threshold_backward.grad_input(
            upstream, relu_output, 0, grad_input=cpu.allocate(*upstream.shape)
        )
    if needs_skip:
        d_skip = upstream if skip_shape == upstream.shape else sum_blocks(upstream)
    return upstream, upstream.flatten(0, 2).sum(0) if needs_bias else None, d_skip


def sum_blocks(cells: Tensor) -> Tensor:
    """Sum 2 x 2 blocks, which is the gradient of 2x nearest upsampling."""
    return F.avg_pool2d(cells.movedim(-1, 1), 2, divisor_override=1).movedim(1, -1).contiguous()


@simd.vectorise
def _add(cell: Array, total: Array, prefetch_distance: Any) -> None:
    cell.prefetch(prefetch_distance)
    total[...] += cell[...]


@simd.vectorise
def _store(total: Array, bias: Array, floor: Vector, cell: Array, prefetch_distance: Any) -> None:
    cell.prefetch(prefetch_distance)
    cell[...] = (total[...] + bias[...]).maximum(floor)
