"""The Triton kernel of `relu_max_pool`."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

from occ4d.ops.triton_kernels.common import is_inside

BLOCK = tl.constexpr(1024)  # output elements


def pool_cells(cells: Tensor, out: Tensor) -> None:
    """Pool (N, rows, columns, C) `cells` into `out`."""
    launch = len(out) * out.shape[1], triton.cdiv(out.shape[2] * out.shape[3], BLOCK.value)
    _pool[launch](cells, out, *cells.shape[1:])


@triton.jit(do_not_specialize=["rows", "columns"])
def _pool(cells: Value, out: Value, rows: Value, columns: Value, channels: tl.constexpr) -> None:
    line, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    height, width = (rows + 1) // 2, (columns + 1) // 2
    best = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(9):
        row, column = 2 * (line % height) + (tap // 3 - 1), 2 * (index // channels) + (tap % 3 - 1)
        mask = is_inside(row + 0 * column, column, rows, columns)
        start = cells + (line // height * rows + row) * columns * channels
        x = tl.load(start + column * channels + index % channels, mask, 0.0).to(tl.float32)
        best = tl.maximum(best, x, propagate_nan=tl.PropagateNan.ALL)
    tl.store(out + line * width * channels + index, best, index < width * channels)
