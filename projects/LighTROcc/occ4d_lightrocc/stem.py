"""A ResNet's 7 x 7 convolution of stride 2 as a 3 x 3 one, so that Winograd's method applies.

Each 4 x 4 block of pixels becomes a cell of 48 channels. A cell yields 2 x 2 outputs, its *phases*,
which depend only on its 3 x 3 neighbours. That takes 0.6 of the direct multiplications.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.ops import cpu, winograd
from occ4d.ops.convolution import fold_norm
from occ4d.ops.memo import memoise


def supports(images: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> bool:
    """Return whether `convolve_phases` applies. The kernel that pools phases has no gradient."""
    return (
        cpu.supports_float32(images)
        and (conv.kernel_size, conv.stride, conv.padding) == ((7, 7), (2, 2), (3, 3))
        and images.shape[2] % 4 == images.shape[3] % 4 == 0
        and not any(t.requires_grad for t in (images, conv.weight, *norm.parameters()))
    )


@torch.no_grad()
def convolve_phases(images: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
    """Return norm(conv(images)) as (N, 2 · 2 · C, rows / 4, columns / 4) phases."""
    pixels = images.movedim(1, -1).unflatten(2, (-1, 4)).flatten(3).unflatten(1, (-1, 4))
    blocks = pixels.transpose(2, 3)
    maps = cpu.allocate(*blocks.shape).copy_(blocks).flatten(3).movedim(-1, 1)
    tiling, sources = (
        winograd.select_tiling(maps),
        [conv.weight, *norm.parameters(), *norm.buffers()],
    )
    compute = partial(_build_kernels, conv.weight, norm, tiling)
    return winograd.convolve(maps, *memoise(conv, ("phases", tiling), compute, sources))


def _build_kernels(
    weight: Tensor, norm: nn.BatchNorm2d, tiling: winograd.Tiling
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weight, the bias and the transformed kernels of the 3 x 3 convolution."""
    weight, bias = fold_norm(weight, norm)
    # Each phase's taps, placed in the 12 x 12 pixels of a cell and its neighbours.
    taps = torch.cat([F.pad(weight, (1 + j, 4 - j, 1 + i, 4 - i)) for i in (0, 2) for j in (0, 2)])
    weight = taps.reshape(len(taps), -1, 3, 4, 3, 4).permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
    return weight, bias.repeat(4), winograd.transform(weight, tiling)
