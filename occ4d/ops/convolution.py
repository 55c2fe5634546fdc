"""A convolution together with the normalisation, upsampling and skip around it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.ops import direct_convolution, gpu, winograd
from occ4d.ops.memo import memoise


def convolve(
    maps: Tensor,
    conv: nn.Conv2d,
    tuned: bool,
    norm: nn.GroupNorm | None = None,
    dropout: float = 0.0,
    upsample: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """Compute conv(upsample(dropout(SiLU(norm(maps))))) + residual on (N, C, rows, columns) maps.

    `upsample` repeats each cell twice along both axes. This preserves the group statistics, so
    normalising before upsampling is equivalent and processes a quarter of the cells. A residual of
    half the output size is upsampled in the same way.
    """
    weight, use_winograd = conv.weight, tuned and winograd.supports(maps, conv)
    maps = maps.contiguous(memory_format=torch.channels_last if tuned else torch.contiguous_format)
    if norm is not None and (dropout or not use_winograd):
        maps, norm = F.dropout(_activate(maps, norm, tuned), dropout), None
    if use_winograd:
        tiling = winograd.select_tiling(maps, upsample)
        kernels = memoise(conv, tiling, partial(winograd.transform, weight, tiling), [weight])
        return winograd.convolve(maps, weight, conv.bias, kernels, norm, upsample, residual)
    if tuned and not upsample and direct_convolution.supports(maps, weight):
        return direct_convolution.convolve(maps, conv, weight, conv.bias, residual)
    if upsample and tuned and (conv.kernel_size, conv.stride) == ((3, 3), (1, 1)):
        weight = memoise(conv, "upsampling", partial(_build_upsampling_kernel, weight), [weight])
        run = partial(F.conv_transpose2d, stride=2, padding=1)
    else:
        maps = repeat_cells(maps, scale_factor=2) if upsample else maps
        run = partial(F.conv2d, stride=conv.stride, padding=conv.padding)
    if _uses_epilogue(maps, conv.bias, tuned):
        return _finish(run(maps, _cast(conv, weight)), conv.bias, residual, relu=False)
    return _add_residual(run(maps, weight, conv.bias), residual)


def repeat_cells(maps: Tensor, **size: Any) -> Tensor:
    """Upsample to the nearest cell, in the format of `maps`. CUDA's autocast would use fp32."""
    with torch.autocast("cuda", enabled=False):
        return F.interpolate(maps, **size)


def _add_residual(out: Tensor, residual: Tensor | None) -> Tensor:
    if residual is None:
        return out
    is_smaller = residual.shape[2] < out.shape[2]
    return out.add_(repeat_cells(residual, scale_factor=2) if is_smaller else residual)


def _activate(maps: Tensor, norm: nn.GroupNorm, tuned: bool) -> Tensor:
    """Return SiLU(norm(maps))."""
    if not (tuned and maps.numel() and GROUP_NORM.supports(maps)):
        return F.silu(norm(maps), inplace=not torch.is_grad_enabled())
    from occ4d.ops.triton_kernels.group_norm import NormalisedSiLU

    cells = maps.movedim(1, -1).contiguous()
    out = NormalisedSiLU.apply(
        cells.flatten(1, 2), norm.weight, norm.bias, norm.num_groups, norm.eps
    )
    return out.view(cells.shape).movedim(-1, 1)


def _uses_epilogue(maps: Tensor, bias: Tensor | None, tuned: bool) -> bool:
    return tuned and bias is not None and not torch.is_grad_enabled() and EPILOGUE.supports(maps)


def _finish(out: Tensor, bias: Any, residual: Tensor | None, relu: bool) -> Tensor:
    from occ4d.ops.triton_kernels.epilogue import apply_epilogue

    cells = out.movedim(1, -1).contiguous()
    apply_epilogue(
        cells, bias, None if residual is None else residual.movedim(1, -1).contiguous(), relu
    )
    return cells.movedim(-1, 1)


def _cast(conv: nn.Conv2d, weight: Tensor) -> Tensor:
    """Return `weight` in autocast's format. Autocast would convert it again in each forecast."""
    if not torch.is_autocast_enabled("cuda"):
        return weight
    dtype = torch.get_autocast_dtype("cuda")
    return memoise(conv, (dtype, weight.shape), partial(weight.to, dtype), [weight, conv.weight])


def _build_upsampling_kernel(weight: Tensor) -> Tensor:
    """Fuse 2x upsampling and a 3 x 3 kernel into a 4 x 4 transposed kernel, at 4/9 of the cost."""
    padded = F.pad(weight.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
    rows = padded[:, :, 1:] + padded[:, :, :-1]
    return (rows[..., 1:] + rows[..., :-1]).contiguous(memory_format=torch.channels_last)


def convolve_folded(
    maps: Tensor,
    conv: nn.Conv2d,
    norm: nn.BatchNorm2d,
    tuned: bool,
    residual: Tensor | None = None,
    relu: bool = True,
) -> Tensor:
    """Compute ReLU(norm(conv(maps)) + residual), for a norm with frozen statistics.

    If `tuned`, the norm is folded into the kernel, which halves the activations saved in training.
    """
    if tuned:
        sources = [conv.weight, *norm.parameters(), *norm.buffers()]
        weight, bias = memoise(conv, "folded", partial(fold_norm, conv.weight, norm), sources)
        if winograd.supports(maps, conv):
            tiling = winograd.select_tiling(maps)
            kernels = memoise(conv, tiling, partial(winograd.transform, weight, tiling), sources)
            return winograd.convolve(maps, weight, bias, kernels, residual=residual, relu=relu)
        if _uses_epilogue(maps, bias, tuned):
            out = F.conv2d(maps, _cast(conv, weight), None, conv.stride, conv.padding)
            return _finish(out, bias, residual, relu)
        if direct_convolution.supports(maps, weight):
            return direct_convolution.convolve(maps, conv, weight, bias, residual, relu)
        out = F.conv2d(maps, weight, bias, conv.stride, conv.padding)
    else:
        out = norm(F.conv2d(maps, conv.weight, None, conv.stride, conv.padding))
    out = _add_residual(out, residual)
    return out.relu_() if relu else out


def fold_norm(weight: Tensor, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    assert norm.running_var is not None and norm.running_mean is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale


def _run_norm_example(device: torch.device, tuned: bool) -> list[Tensor]:
    norm, maps = nn.GroupNorm(4, 12), (2 * torch.randn(2, 12, 27, 20) + 1).to(device)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    out = _activate(maps.requires_grad_(), norm.to(device), tuned)
    return gpu.append_gradients(out, [maps, *norm.parameters()])


def _run_epilogue_example(device: torch.device, tuned: bool) -> list[Tensor]:
    out, bias, small = (torch.randn(s).to(device) for s in ((2, 12, 6, 4), (12,), (2, 12, 3, 2)))
    if tuned:
        return [_finish(out, bias, small, relu=True)]
    return [_add_residual(out + bias[:, None, None], small).relu()]


GROUP_NORM = gpu.Kernel("GroupNorm and SiLU", _run_norm_example)
EPILOGUE = gpu.Kernel("bias, skip and ReLU", _run_epilogue_example)
