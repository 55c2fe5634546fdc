"""SiLU(GroupNorm(x)) on (N, pixels, C) cells, and its gradients.

Both directions sum each channel, reduce the sums to coefficients, and apply those to each cell.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

TILE = 8192  # elements that a program holds at a time
MAX_SPLITS = 128  # programs that sum one sample


class NormalisedSiLU(torch.autograd.Function):
    """Saves only its input; autograd would also save GroupNorm's output."""

    @staticmethod
    def forward(
        ctx: Any, cells: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float
    ) -> Tensor:
        affine = cells.new_empty(len(cells), 4, cells.shape[2], dtype=torch.float32)
        ctx.save_for_backward(cells, weight, bias, affine)
        ctx.groups = groups
        return _launch(cells, None, weight, bias, affine, affine, groups, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        cells, weight, bias, affine = ctx.saved_tensors
        terms = torch.empty_like(affine)
        d_cells = _launch(
            cells, upstream.contiguous(), weight, bias, affine, terms, ctx.groups, 0.0
        )
        return d_cells, *terms[:, 2:].sum(0), None, None


def _launch(
    cells: Tensor,
    upstream: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    affine: Tensor,
    terms: Tensor,
    groups: int,
    eps: float,
) -> Tensor:
    """Run the forward pass, or with `upstream` the backward pass.

    Args:
        affine: (N, 4, C) scale, shift, mean and inverse deviation, which the forward pass fills.
        terms: (N, 4, C), which the backward pass fills: the input's coefficient and the constant
            in the input's gradient, and the gradients of `weight` and `bias`.
    """
    batch, pixels, channels = cells.shape
    lanes, out = triton.next_power_of_2(channels), torch.empty_like(cells)
    rows = max(1, TILE // lanes)
    blocks = triton.cdiv(pixels, rows)
    splits = min(blocks, MAX_SPLITS)
    sums = affine.new_empty(batch, splits, 2, channels)
    _sum_channels[splits, batch](cells, upstream, affine, sums, pixels, channels, rows, lanes)
    width = channels // groups
    _reduce_groups[groups, batch](
        *(sums, weight, bias, affine, terms, splits, channels, width, float(width * pixels), eps),
        *(upstream is not None, MAX_SPLITS, triton.next_power_of_2(width)),
    )
    _apply[blocks, batch](cells, upstream, affine, terms, out, pixels, channels, rows, lanes)
    return out


@triton.jit
def _locate(block: Value, pixels: Value, channels: Value, rows: Value, lanes: Value) -> Value:
    pixel, channel = block * rows + tl.arange(0, rows)[:, None], tl.arange(0, lanes)[None, :]
    start = tl.program_id(1).to(tl.int64) * pixels * channels
    return start + pixel * channels + channel, (pixel < pixels) & (channel < channels)


@triton.jit
def _load_pair(table: Value, channels: Value, lanes: Value) -> Value:
    """Return the first two rows of this program's sample in an (N, 4, C) table."""
    channel = tl.arange(0, lanes)[None, :]
    first, mask = table + tl.program_id(1) * 4 * channels + channel, channel < channels
    return tl.load(first, mask, 0.0), tl.load(first + channels, mask, 0.0)


@triton.jit
def _differentiate_silu(x: Value, upstream: Value) -> Value:
    gate = tl.sigmoid(x)
    return upstream.to(tl.float32) * gate * (1 + x * (1 - gate))


@triton.jit(do_not_specialize=["pixels"])
def _sum_channels(
    cells: Value,
    upstream: Value,
    affine: Value,
    sums: Value,
    pixels: Value,
    channels: tl.constexpr,
    rows: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    """Sum t and t·x, where t is x itself, or in the backward pass GroupNorm's upstream gradient."""
    first, second = tl.zeros([rows, lanes], tl.float32), tl.zeros([rows, lanes], tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(pixels, rows), tl.num_programs(0)):
        index, mask = _locate(block, pixels, channels, rows, lanes)
        x = tl.load(cells + index, mask, 0.0).to(tl.float32)
        term = x
        if upstream is not None:
            scale, shift = _load_pair(affine, channels, lanes)
            term = _differentiate_silu(x * scale + shift, tl.load(upstream + index, mask, 0.0))
        first, second = first + term, second + term * x
    channel = tl.arange(0, lanes)
    out = sums + (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 2 * channels + channel
    tl.store(out, tl.sum(first, 0), channel < channels)
    tl.store(out + channels, tl.sum(second, 0), channel < channels)


@triton.jit(do_not_specialize=["splits", "channels", "width"])
def _reduce_groups(
    sums: Value,
    weight: Value,
    bias: Value,
    affine: Value,
    terms: Value,
    splits: Value,
    channels: Value,
    width: Value,
    count: Value,
    eps: Value,
    is_backward: tl.constexpr,
    max_splits: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    sample, split = tl.program_id(1), tl.arange(0, max_splits)[:, None]
    channel, mask = tl.program_id(0) * width + tl.arange(0, lanes), tl.arange(0, lanes) < width
    source = sums + (sample * splits + split) * 2 * channels + channel[None, :]
    is_summed = (split < splits) & mask[None, :]
    first = tl.sum(tl.load(source, is_summed, 0.0), 0)
    second = tl.sum(tl.load(source + channels, is_summed, 0.0), 0)
    gain, row = tl.load(weight + channel, mask, 0.0), sample * 4 * channels + channel
    if is_backward:
        mean = tl.load(affine + row + 2 * channels, mask, 0.0)
        inverse = tl.load(affine + row + 3 * channels, mask, 0.0)
        third, fourth = (second - mean * first) * inverse, first
        factor = -inverse * inverse * tl.sum(gain * third) / count
        constant = -inverse * tl.sum(gain * fourth) / count - mean * factor
    else:
        third = tl.sum(first) / count
        fourth = tl.rsqrt(tl.maximum(tl.sum(second) / count - third * third, 0.0) + eps)
        factor = gain * fourth
        constant = tl.load(bias + channel, mask, 0.0) - third * factor
    tl.store(terms + row, factor, mask)
    tl.store(terms + row + channels, constant, mask)
    tl.store(terms + row + 2 * channels, third, mask)
    tl.store(terms + row + 3 * channels, fourth, mask)


@triton.jit(do_not_specialize=["pixels"])
def _apply(
    cells: Value,
    upstream: Value,
    affine: Value,
    terms: Value,
    out: Value,
    pixels: Value,
    channels: tl.constexpr,
    rows: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    index, mask = _locate(tl.program_id(0), pixels, channels, rows, lanes)
    x = tl.load(cells + index, mask, 0.0).to(tl.float32)
    scale, shift = _load_pair(affine, channels, lanes)
    normed = x * scale + shift
    if upstream is None:
        result = normed * tl.sigmoid(normed)
    else:
        factor, constant = _load_pair(terms, channels, lanes)
        d_normed = _differentiate_silu(normed, tl.load(upstream + index, mask, 0.0))
        result = scale * d_normed + factor * x + constant
    tl.store(out + index, result, mask)
