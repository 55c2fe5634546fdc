"""3 x 3 convolutions in fp32 on the CPU, by Winograd's F(m x m, 3 x 3), with their gradients.

An input tile is transformed, multiplied by the transformed kernel at each of its (m + 2)² points
and transformed back into m x m outputs: a quarter to a fifth of the direct multiplications (Lavin
and Gray, 2016). GroupNorm, SiLU and upsampling happen as a tile is read, and skip and ReLU as it is
written. Each thread takes a block of tiles through all three steps, so that the block stays in its
cache. Inside, maps are (N, rows, columns, C) cells.
"""

from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from occ4d.ops import cpu, epilogue, group_norm, matrix_product, winograd_tiles
from occ4d.ops.matrix_product import BLOCK_ROWS, PANEL, allocate_rows
from occ4d.ops.winograd_matrices import MATRICES, MINUS_ONE

BLOCK_TILES = 6 * BLOCK_ROWS  # per thread; each block reads all the kernels again
GRADIENT_TILES = 96  # summed into the kernels' gradient at a time
MIN_JOB_TILES = 4 * BLOCK_ROWS  # with fewer per thread, threads split the output channels too
KERNEL_COST = 15  # reading a point's kernel from memory takes as long as multiplying as many tiles
MIN_CHANNELS = 32  # below it the transforms cost more than they save


class Tiling(NamedTuple):
    """The edge of an output tile in cells, and whether the input is upsampled."""

    size: int
    upsample: bool

    @property
    def side(self) -> int:
        return self.size + 2

    def count_tiles(self, rows: int, columns: int) -> int:
        """Count the tiles of one output map."""
        return -(-rows // self.size) * -(-columns // self.size)


def supports(maps: Tensor, conv: nn.Conv2d) -> bool:
    return (
        (conv.kernel_size, conv.stride) == ((3, 3), (1, 1))
        and cpu.supports_float32(maps)
        and min(conv.in_channels, conv.out_channels) >= MIN_CHANNELS
    )


def select_tiling(maps: Tensor, upsample: bool = False) -> Tiling:
    """Select the cheapest tiling for one map, so that results do not depend on the batch size."""
    return _select_tiling(maps.shape[2] << upsample, maps.shape[3] << upsample, upsample)


@lru_cache
def _select_tiling(rows: int, columns: int, upsample: bool) -> Tiling:
    return min(
        (Tiling(size, upsample) for size in MATRICES if not (upsample and size % 2)),
        key=lambda t: len(_get_points(t)) * (t.count_tiles(rows, columns) + KERNEL_COST),
    )


@torch.no_grad()
def transform(weight: Tensor, tiling: Tiling) -> Tensor:
    """Return the (points, panels, inputs, PANEL) kernels of an (outputs, inputs, 3, 3) weight."""
    taps = matrix_product.pack_panels(weight.permute(2, 3, 1, 0))
    matrix = _get_kernel_transform(tiling)
    kernels = cpu.allocate(len(matrix), *taps.shape[2:])
    winograd_tiles.combine_rows(matrix, taps.view(9, -1), kernels.flatten(1))
    return kernels


def convolve(
    maps: Tensor,
    weight: Tensor,
    bias: Any,
    kernels: Tensor,
    norm: nn.GroupNorm | None = None,
    upsample: bool = False,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Compute `occ4d.ops.convolution.convolve`, with an optional ReLU at the end.

    Training keeps only the input, and normalises it again in the backward pass.

    Args:
        kernels: `transform(weight, select_tiling(maps, upsample))`.
    """
    cells, skip = (m if m is None else m.movedim(1, -1).contiguous() for m in (maps, residual))
    norm_parameters = (None, None) if norm is None else (norm.weight, norm.bias)
    tiling = select_tiling(maps, upsample)
    out = _Convolve.apply(cells, weight, bias, skip, *norm_parameters, kernels, norm, tiling, relu)
    return out.movedim(-1, 1)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cells: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        skip, norm_weight, _, kernels, norm, tiling, relu = rest
        affine = moments = None
        if norm is not None:
            affine, moments = group_norm.compute_affine(cells, norm)
        shift = int(tiling.upsample)
        out = _multiply(cells, kernels, tiling, len(weight), shift, affine, bias, skip, relu)
        ctx.save_for_backward(cells, weight, out if relu else None, affine, moments, norm_weight)
        ctx.tiling, ctx.skip_shape = tiling, None if skip is None else skip.shape
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        cells, weight, out, affine, moments, norm_weight = ctx.saved_tensors
        tiling, needs_gradient = ctx.tiling, ctx.needs_input_grad
        upstream, d_bias, d_skip = epilogue.differentiate(
            upstream, out, ctx.skip_shape, *needs_gradient[2:4]
        )
        d_cells = d_weight = d_scale = d_shift = None
        if needs_gradient[0] or affine is not None:
            # With upsampling, the omitted points cancel in the sums of 2 x 2 blocks.
            reverse = transform(weight.flip(2, 3).transpose(0, 1), tiling)
            d_cells = _multiply(upstream, reverse, tiling, cells.shape[3])
            d_cells = epilogue.sum_blocks(d_cells) if tiling.upsample else d_cells
            if affine is not None:
                d_scale, d_shift = group_norm.differentiate(
                    cells, d_cells, affine, moments, norm_weight
                )
        if needs_gradient[1]:
            d_weight = _compute_weight_gradient(cells, affine, upstream, tiling)
        return d_cells, d_weight, d_bias, d_skip, d_scale, d_shift, None, None, None, None


@cache
def _get_points(tiling: Tiling) -> np.ndarray:
    """Return the points to multiply. A line of repeated cells, abbccd, transforms to 0 at -1."""
    omitted = MINUS_ONE if tiling.upsample else None
    return np.array([p for p in range(tiling.side**2) if omitted not in divmod(p, tiling.side)])


@cache
def _get_kernel_transform(tiling: Tiling) -> np.ndarray:
    """Return the (points, 9) matrix that transforms a kernel along both axes."""
    matrix = MATRICES[tiling.size].kernel
    return np.kron(matrix, matrix)[_get_points(tiling)].astype(np.float32)


def _multiply(
    cells: Tensor,
    kernels: Tensor,
    tiling: Tiling,
    outputs: int,
    shift: int = 0,
    affine: Tensor | None = None,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    (batch, rows, columns, inputs), side = cells.shape, tiling.side
    matrix_product.check_depth(kernels, inputs)
    out = cpu.allocate(batch, rows << shift, columns << shift, outputs)
    tile_count = batch * tiling.count_tiles(*out.shape[1:3])
    jobs, capacity = _plan_jobs(tile_count, outputs, cpu.get_job_count())
    winograd_tiles.convolve(
        cells,
        cells.new_empty(0, 2, inputs) if affine is None else affine,
        shift,
        kernels,
        _get_points(tiling),
        *epilogue.get_arguments(out, bias, skip, relu),
        jobs,
        # The extra tile keeps consecutive points in different cache sets.
        allocate_rows(len(jobs), side**2 + 1, capacity + 1, max(inputs, outputs)),
        allocate_rows(len(jobs), side + 1, side, max(inputs, outputs)),
        out,
    )
    matrix_product.executed["macs"] += tile_count * len(kernels) * inputs * outputs
    return out


@lru_cache
def _plan_jobs(tile_count: int, outputs: int, threads: int) -> tuple[np.ndarray, int]:
    """Return the `jobs` of `winograd_tiles.convolve`, and the number of tiles in a block."""
    panels = -(-outputs // PANEL)
    splits = max(1, min(panels, threads, threads * MIN_JOB_TILES // tile_count))
    channels = [min(outputs, panels * split // splits * PANEL) for split in range(splits + 1)]
    tile_ranges = matrix_product.split_rows(tile_count, threads // splits)
    jobs = [
        (*tiles, *channel_range) for tiles in tile_ranges for channel_range in pairwise(channels)
    ]
    # Blocks have equal sizes, since a short last block would read all the kernels for few tiles.
    longest = int(np.diff(tile_ranges).max())
    block_count = -(-longest // BLOCK_TILES)
    return np.array(jobs), -(-longest // (block_count * BLOCK_ROWS)) * BLOCK_ROWS


def _compute_weight_gradient(
    cells: Tensor, affine: Tensor | None, upstream: Tensor, tiling: Tiling
) -> Tensor:
    (batch, rows, columns, outputs), inputs = upstream.shape, cells.shape[3]
    tile_count, side = batch * tiling.count_tiles(rows, columns), tiling.side
    points, shift = _get_points(tiling), int(tiling.upsample)
    affine = cells.new_empty(0, 2, inputs) if affine is None else affine
    capacity = -(-tile_count // -(-tile_count // GRADIENT_TILES))
    padded_inputs, panels = -(-inputs // BLOCK_ROWS) * BLOCK_ROWS, -(-outputs // PANEL)
    input_tiles, d_tiles = (  # an odd tile count keeps consecutive points in different cache sets
        allocate_rows(side**2, capacity | 1, n) for n in (padded_inputs, outputs)
    )
    workspace = allocate_rows(cpu.get_job_count(), side + 1, side, max(inputs, outputs))
    d_panels = d_tiles[..., : panels * PANEL].reshape(side**2, -1, panels, PANEL).swapaxes(1, 2)
    total = cpu.allocate(len(points), padded_inputs, panels * PANEL).zero_()
    for first in range(0, tile_count, capacity):
        count = min(capacity, tile_count - first)
        winograd_tiles.read_tile_pairs(
            cells, affine, shift, upstream, first, count, workspace, input_tiles, d_tiles
        )
        winograd_tiles.add_kernel_gradient(
            input_tiles, d_panels[:, :, :count], points, inputs, total
        )
    taps = cpu.allocate(3, 3, *total.shape[1:])
    winograd_tiles.combine_rows(
        _get_kernel_transform(tiling).T.copy(), total.flatten(1), taps.view(9, -1)
    )
    return taps[:, :, :inputs, :outputs].permute(3, 2, 0, 1)
