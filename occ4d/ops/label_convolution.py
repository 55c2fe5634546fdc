"""A 3 x 3 convolution of embedded labels, whose cost depends only on the occupied voxels."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from occ4d.ops import cpu
from occ4d.ops.memo import memoise


def convolve_labels(labels: Tensor, embedding: Tensor, conv: nn.Conv2d) -> Tensor:
    """Convolve (N, X, Y, Z) labels under a (classes, E) embedding into (N, C, X, Y) maps.

    For inference on the CPU. The last class is free space.
    """
    compute = partial(_build_tables, conv.weight, embedding)
    class_table, free_table = memoise(conv, "labels", compute, [conv.weight, embedding])
    out = cpu.allocate(*labels.shape[:3], conv.out_channels)
    _convolve(labels.contiguous(), class_table, free_table, conv.bias, out)
    return out.movedim(-1, 1)


def _build_tables(weight: Tensor, embedding: Tensor) -> tuple[Tensor, Tensor]:
    """Return the contributions of voxels to the output.

    These are (3, 3, Z, classes, C) for a voxel relative to a free one, and (3, 3, C) for a free
    column.
    """
    with torch.autocast("cpu", enabled=False):
        by_height = weight.unflatten(1, (-1, embedding.shape[1]))
        table = torch.einsum("ozeij,ke->ijzko", by_height, embedding)
    return (table - table[:, :, :, -1:]).contiguous(), table[:, :, :, -1].sum(2).contiguous()


@cpu.kernel
def _convolve(labels: Any, class_table: Any, free_table: Any, bias: Any, out: Any) -> None:
    (batch, rows, columns, heights), free = labels.shape, class_table.shape[3] - 1
    for line in prange(batch * rows):
        n, row = np.int64(line) // rows, np.int64(line) % rows
        cells = out[n, row]
        for column in range(columns):
            cells[column] = bias
        for r in range(max(0, row - 1), min(rows, row + 2)):
            i = r - row + 1
            for k in range(columns):
                first, end = max(0, k - 1), min(columns, k + 2)
                for column in range(first, end):
                    cpu.add(cells[column], free_table[i, k - column + 1])
                for z in range(heights):
                    label = labels[n, r, k, z]
                    for column in range(first, end if label < free else first):
                        cpu.add(cells[column], class_table[i, k - column + 1, z, label])
