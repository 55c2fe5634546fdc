"""A convolution's bias, skip connection and ReLU, in one pass over its output."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

BLOCK = 4096  # elements


def apply_epilogue(cells: Tensor, bias: Tensor, skip: Tensor | None, relu: bool) -> None:
    """Update (N, rows, columns, C) `cells` in place. A `skip` of half their size is upsampled."""
    _, rows, columns, channels = cells.shape
    shift = int(skip is not None and skip.shape[1] < rows)
    grid = len(cells) * rows, triton.cdiv(columns * channels, BLOCK)
    _finish[grid](cells, bias, skip, columns, channels, shift, relu, BLOCK)


@triton.jit(do_not_specialize=["columns"])
def _finish(
    cells: Value,
    bias: Value,
    skip: Value,
    columns: Value,
    channels: tl.constexpr,
    shift: tl.constexpr,
    relu: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    target, mask = cells + row * columns * channels + index, index < columns * channels
    x = tl.load(target, mask).to(tl.float32) + tl.load(bias + index % channels)
    if skip is not None:
        pixel = (row >> shift) * (columns >> shift) + (index // channels >> shift)
        x += tl.load(skip + pixel * channels + index % channels, mask).to(tl.float32)
    if relu:
        x = tl.where(x < 0, 0.0, x)  # keeps NaN
    tl.store(target, x, mask)
