"""A register-blocked float32 matrix product, for Numba kernels to call on cached blocks."""

import math
from collections import Counter
from itertools import pairwise
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from torch import Tensor
from torch.nn import functional as F

from occ4d.ops import buffer_pool, cpu, simd
from occ4d.ops.simd import INDEX, Array, Vector

# A block's accumulators take 12 vector registers on x86, and 24 of NEON's 32.
BLOCK_ROWS, PANEL = 6, 2 * simd.LANES
BLOCK_DEPTH = 4096 // PANEL  # terms per pass, so that a panel's part takes half the L1 cache

executed = Counter[str]()  # "macs" of forward passes, which PyTorch's counter does not observe


def pack_panels(matrices: Tensor) -> Tensor:
    """Rearrange (..., depth, columns) into (..., panels, depth, PANEL), padded with zeros."""
    (*batch, depth, columns), full_count = matrices.shape, matrices.shape[-1] // PANEL
    panels = cpu.allocate(*batch, -(-columns // PANEL), depth, PANEL)
    full_part, remainder = matrices.split([full_count * PANEL, columns % PANEL], -1)
    full_panels = full_part.unflatten(-1, (full_count, PANEL)).transpose(-2, -3)
    panels[..., :full_count, :, :] = full_panels
    if columns % PANEL:
        panels[..., -1, :, :] = F.pad(remainder, (0, -columns % PANEL))
    return panels


def check_depth(panels: Tensor, depth: int) -> None:
    """Reject a layer's input of the wrong width, since the kernels do not check their indices."""
    if panels.shape[-2] != depth:
        raise ValueError(f"The layer multiplies {panels.shape[-2]} inputs, but received {depth}.")


def allocate_rows(*shape: int) -> np.ndarray:
    """Allocate an uninitialised buffer, with rows padded to full panels.

    A row has an odd number of cache lines, so that consecutive rows use different cache sets.
    """
    stride = -(-shape[-1] // PANEL) * PANEL | simd.CACHE_LINE // 4
    buffer = buffer_pool.acquire(4 * math.prod(shape[:-1]) * stride)
    return buffer.view(np.float32).reshape(*shape[:-1], stride)


def split_rows(row_count: int, job_count: int) -> np.ndarray:
    """Return at most `job_count` (start, end) ranges, of nearly equal numbers of full blocks."""
    blocks = -(-row_count // BLOCK_ROWS)
    job_count = min(job_count, blocks)
    starts = [blocks * job // job_count * BLOCK_ROWS for job in range(job_count)]
    return np.array(list(pairwise([*starts, row_count])))


@cpu.nonallocating
def multiply(left: Any, right: Any, out: Any, row_count: int, accumulate: bool) -> None:
    """Store or add the product of `left` and `right` in the first `row_count` rows of `out`.

    `left` and `out` must have full blocks of rows, and the extra rows of both are overwritten.
    An element does not depend on how the rows are split.

    Args:
        left: (rows, at least depth), contiguous or transposed.
        right: (panels, depth, PANEL).
        out: (rows, at least panels · PANEL).
    """
    blocks, depth = (row_count + BLOCK_ROWS - 1) // BLOCK_ROWS, right.shape[1]
    for row in range(row_count, blocks * BLOCK_ROWS):  # subnormal leftovers would be slow
        for term in range(depth):
            left[row, term] = 0
    prefetch_step = (PANEL + blocks - 1) // blocks
    for start in range(0, depth, BLOCK_DEPTH):
        count, add = min(BLOCK_DEPTH, depth - start), accumulate or start > 0
        for panel in range(len(right)):
            for block in range(blocks):
                _multiply_block(left, right, out, block, panel, start, count, prefetch_step, add)


@numba.extending.intrinsic
def _multiply_block(_context: Any, *argument_types: Any) -> Any:
    """Compute `count` terms from `start` of one BLOCK_ROWS x PANEL block of the product.

    For each term, it prefetches `prefetch_step` elements of the next panel.
    """

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        *arrays, block, panel, start, count, prefetch_step, add = cgutils.unpack_tuple(
            builder, arguments[0]
        )
        columns = INDEX(0), INDEX(0), builder.mul(panel, INDEX(PANEL))
        left, right, out = (
            Array(context, builder, *array, PANEL)
            for array in zip(argument_types, arrays, columns, strict=False)
        )
        first_row = builder.mul(block, INDEX(BLOCK_ROWS))
        rows = [builder.add(first_row, INDEX(row)) for row in range(BLOCK_ROWS)]
        next_panel = right.locate(builder.add(panel, INDEX(1)), start)
        for row in rows:
            simd.emit_prefetch(builder, out.locate(row, out.column))

        def add_term(index: Any, *totals: Vector) -> list[Vector]:
            offset = builder.mul(builder.add(builder.mul(block, count), index), prefetch_step)
            simd.emit_prefetch(builder, builder.gep(next_panel, [offset]))
            term = builder.add(start, index)
            vector = right[panel, term]
            return [
                left.broadcast(row, term) * vector + total
                for row, total in zip(rows, totals, strict=True)
            ]

        # Unrolling this loop makes LLVM spill registers.
        totals = simd.accumulate(
            count, [Vector.broadcast(builder, 0, PANEL)] * BLOCK_ROWS, add_term
        )
        with builder.if_else(add) as (if_adding, if_storing):
            with if_adding:
                for row, total in zip(rows, totals, strict=True):
                    out[row] += total
            with if_storing:
                for row, total in zip(rows, totals, strict=True):
                    out[row] = total

    return numba.void(numba.types.StarArgTuple.from_types(argument_types)), generate
