"""The ReLU and the pooling that end a ResNet's stem."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional as F

from occ4d.ops import cpu, gpu


def relu_max_pool(maps: Tensor, tuned: bool) -> Tensor:
    """Apply ReLU, then 3 x 3 max pooling with stride 2, to (N, C, rows, columns) maps."""
    if not tuned or maps.requires_grad or not (cpu.supports(maps) or POOLING.supports(maps)):
        return F.max_pool2d(maps, 3, stride=2, padding=1).relu_()  # the two commute
    batch, channels, rows, columns = maps.shape
    cells = maps.permute(0, 2, 3, 1).contiguous()
    shape = batch, (rows + 1) // 2, (columns + 1) // 2, channels
    if maps.is_cuda:
        from occ4d_lightrocc.pooling_kernel import pool_cells

        pool_cells(cells, out := cells.new_empty(shape))
        return out.permute(0, 3, 1, 2)
    out = cpu.allocate(*shape, dtype=maps.dtype)
    # Numba has no bf16. As integers, floats keep their sign, and their order above zero.
    bits = torch.int16 if maps.element_size() == 2 else maps.dtype
    _pool(cells.view(bits), 0, out.view(bits))  # PyTorch's pooling also writes 8-byte indices
    return out.permute(0, 3, 1, 2)


def _run_example(device: torch.device, tuned: bool) -> list[Tensor]:
    return [relu_max_pool(torch.randn(2, 64, 5, 6).to(device), tuned)]


POOLING = gpu.Kernel("ReLU and pooling", _run_example)


def relu_max_pool_phases(phases: Tensor) -> Tensor:
    """Compute `relu_max_pool` of the maps whose phases `stem.convolve_phases` returned."""
    batch, channels, rows, columns = phases.shape
    _pool(phases.movedim(1, -1), 1, out := cpu.allocate(batch, rows, columns, channels // 4))
    return out.movedim(-1, 1)


@cpu.kernel
def _pool(cells: Any, shift: int, out: Any) -> None:
    """`shift` is 1 if `cells` contains phases, else 0."""
    rows, columns, channels = cells.shape[1] << shift, cells.shape[2] << shift, out.shape[3]
    for line in prange(len(out) * out.shape[1]):
        n, row = divmod(np.int64(line), out.shape[1])
        for column in range(out.shape[2]):
            largest = out[n, row, column]
            for c in range(channels):
                largest[c] = 0
            for r in range(max(0, 2 * row - 1), min(rows, 2 * row + 2)):
                for k in range(max(0, 2 * column - 1), min(columns, 2 * column + 2)):
                    phase = 2 * (r & shift) + (k & shift)
                    cell = cells[n, r >> shift, k >> shift, phase * channels :]
                    for c in range(channels):
                        largest[c] = np.maximum(largest[c], cell[c])
