"""The forward pass of `occ4d.ops.sampling.sample`, for values in any number format."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

TILE = 2048  # output elements


def sample(values: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    (batch, rows, columns, heads, depth), (_, queries, _, points) = values.shape, weights.shape
    out, lanes = values.new_empty(batch, queries, heads, depth), triton.next_power_of_2(depth)
    block = max(1, TILE // lanes)
    sizes = queries * heads, rows, columns, points, heads, depth, block, lanes
    _sample[triton.cdiv(queries * heads, block), batch](values, positions, weights, out, *sizes)
    return out


@triton.jit(do_not_specialize=["count", "rows", "columns", "points"])
def _sample(
    values: Value,
    positions: Value,
    weights: Value,
    out: Value,
    count: Value,
    rows: Value,
    columns: Value,
    points: Value,
    heads: tl.constexpr,
    depth: tl.constexpr,
    block: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    """`count` is the number of (query, head) pairs in a sample."""
    batch, lane = tl.program_id(1).to(tl.int64), tl.arange(0, lanes)[None, :]
    pair = tl.program_id(0) * block + tl.arange(0, block)[:, None]
    values += (batch * rows * columns * heads + pair % heads) * depth + lane
    total = tl.zeros([block, lanes], tl.float32)
    for point in range(points):
        index = (batch * count + pair) * points + point
        weight = tl.load(weights + index, pair < count, 0.0).to(tl.float32)
        row = tl.load(positions + 2 * index, pair < count, 0.0) * rows - 0.5
        column = tl.load(positions + 2 * index + 1, pair < count, 0.0) * columns - 0.5
        for corner in tl.static_range(4):
            r, c = tl.floor(row) + corner // 2, tl.floor(column) + corner % 2
            is_inside = (r >= 0) & (r < rows) & (c >= 0) & (c < columns)
            cell = tl.where(is_inside, r, 0.0).to(tl.int32) * columns
            cell += tl.where(is_inside, c, 0.0).to(tl.int32)
            value = tl.load(values + cell * (heads * depth), is_inside & (lane < depth), 0.0)
            total += weight * (1 - tl.abs(row - r)) * (1 - tl.abs(column - c)) * value
    tl.store(out + (batch * count + pair) * depth + lane, total, (pair < count) & (lane < depth))
