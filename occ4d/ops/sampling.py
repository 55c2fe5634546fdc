"""Weighted bilinear sampling: the core of deformable attention, and of every feature warp."""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional as F

from occ4d.ops import cpu, gpu, mmcv_op


def sample(values: Tensor, positions: Tensor, weights: Tensor, tuned: bool) -> Tensor:
    """Sum weighted samples of a map, per head; the map is zero outside.

    Args:
        values: (B, rows, columns, heads, D).
        positions: (B, Q, heads, points, 2), row then column, 0 to 1 from edge to edge.
        weights: (B, Q, heads, points).
        tuned: whether to use the Numba kernel on a CPU, and the Triton kernel in a GPU's forecast.

    Returns:
        (B, Q, heads, D), in the values' dtype.
    """
    if tuned and not torch.is_grad_enabled() and SAMPLING.supports(values):
        from occ4d.ops.triton_kernels import sampling

        return sampling.sample(*(t.contiguous() for t in (values, positions.float(), weights)))
    run = _KERNELS[get_kernel_name(values.device, tuned)]
    # All in fp32: mmcv's op has no bf16, and rounds positions to the values' dtype.
    return run(*(t.float().contiguous() for t in (values, positions, weights))).to(values.dtype)


def sample_map(maps: Tensor, positions: Tensor, tuned: bool) -> Tensor:
    """Read (B, C, rows, columns) maps at (B, T, h, w, 2) positions, giving (B, T, C, h, w)."""
    points = positions.reshape(len(maps), -1, 1, 1, 2)
    values = maps.permute(0, 2, 3, 1).unsqueeze(3)
    samples = sample(values, points, points.new_ones(points.shape[:-1]), tuned)
    return samples.reshape(*positions.shape[:-1], -1).movedim(-1, 2)


def get_kernel_name(device: torch.device, tuned: bool) -> str:
    if device.type == "cuda" and mmcv_op.EXTENSION is not None:
        return "mmcv"
    on_cpu = device.type == "cpu" and not torch.compiler.is_compiling()
    return "numba" if on_cpu and tuned else "grid_sample"


def _sample_plain(values: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    batch, _, _, heads, _ = values.shape
    maps = values.permute(0, 3, 4, 1, 2).flatten(0, 1)
    grid = positions.transpose(1, 2).flatten(0, 1).flip(-1) * 2 - 1
    samples = F.grid_sample(maps, grid, align_corners=False)
    summed = (samples * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
    return summed.unflatten(0, (batch, heads)).permute(0, 3, 1, 2)


@torch.no_grad()
def _run_example(device: torch.device, tuned: bool) -> list[Tensor]:
    positions, weights = 1.4 * torch.rand(2, 30, 4, 3, 2) - 0.2, torch.rand(2, 30, 4, 3)
    values = torch.randn(2, 7, 5, 4, 12)
    return [sample(values.to(device), positions.to(device), weights.to(device), tuned)]


SAMPLING = gpu.Kernel("bilinear sampling", _run_example)


class _SampleOnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(values, positions, weights)
        summed = values.new_zeros(*weights.shape[:3], values.shape[-1])
        _forward(values, positions, weights, summed)
        return summed

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        values, positions, weights = ctx.saved_tensors
        # Queries overlap on the map, so each partition of them accumulates into a separate copy.
        partition_count = min(4, math.ceil(torch.get_num_threads() / len(values)))
        d_values = values.new_zeros(partition_count, *values.shape)
        d_positions, d_weights = torch.zeros_like(positions), torch.zeros_like(weights)
        _backward(
            values, positions, weights, upstream.contiguous(), d_values, d_positions, d_weights
        )
        return d_values.sum(0) if partition_count > 1 else d_values[0], d_positions, d_weights


@cpu.helper
def _find_lower_neighbour(position: float, count: int) -> tuple[int, float]:
    """Return the last cell centre at or before a map position, and the offset from it in cells."""
    cells = position * np.float32(count) - np.float32(0.5)
    lower = np.floor(cells)
    return int(lower) if -2 < lower < count else -2, cells - lower


@cpu.kernel
def _forward(values: Any, positions: Any, weights: Any, summed: Any) -> None:
    batch, rows, columns, heads, depth = values.shape
    queries, one = weights.shape[1], np.float32(1)
    for job in prange(batch * queries):
        b, q = np.int64(job) // queries, np.int64(job) % queries
        for h in range(heads):
            for p in range(weights.shape[3]):
                top, down = _find_lower_neighbour(positions[b, q, h, p, 0], rows)
                left, right = _find_lower_neighbour(positions[b, q, h, p, 1], columns)
                for r in range(max(top, 0), min(top + 2, rows)):
                    for c in range(max(left, 0), min(left + 2, columns)):
                        corner_weight = weights[b, q, h, p] * (down if r > top else one - down)
                        corner_weight *= right if c > left else one - right
                        for d in range(depth):
                            summed[b, q, h, d] += corner_weight * values[b, r, c, h, d]


@cpu.kernel
def _backward(
    values: Any,
    positions: Any,
    weights: Any,
    upstream: Any,
    d_values: Any,
    d_positions: Any,
    d_weights: Any,
) -> None:
    partition_count, batch, rows, columns, heads, depth = d_values.shape
    queries, one = weights.shape[1], np.float32(1)
    for job in prange(partition_count * batch):
        s, b = np.int64(job) // batch, np.int64(job) % batch
        for q in range(s * queries // partition_count, (s + 1) * queries // partition_count):
            for h in range(heads):
                for p in range(weights.shape[3]):
                    top, down = _find_lower_neighbour(positions[b, q, h, p, 0], rows)
                    left, right = _find_lower_neighbour(positions[b, q, h, p, 1], columns)
                    weight = weights[b, q, h, p]
                    for r in range(max(top, 0), min(top + 2, rows)):
                        for c in range(max(left, 0), min(left + 2, columns)):
                            by_row = down if r > top else one - down
                            by_column = right if c > left else one - right
                            corner_weight, dot = weight * by_row * by_column, np.float32(0)
                            for d in range(depth):
                                dot += upstream[b, q, h, d] * values[b, r, c, h, d]
                                d_values[s, b, r, c, h, d] += corner_weight * upstream[b, q, h, d]
                            d_weights[b, q, h, p] += dot * by_row * by_column
                            dot *= weight
                            d_positions[b, q, h, p, 0] += (
                                dot * by_column * (rows if r > top else -rows)
                            )
                            d_positions[b, q, h, p, 1] += (
                                dot * by_row * (columns if c > left else -columns)
                            )


_KERNELS: dict[str, Any] = {
    "grid_sample": _sample_plain,
    "mmcv": mmcv_op.sample,
    "numba": _SampleOnCpu.apply,
}
