"""mmcv's CUDA deformable attention, as a custom operator that causes no graph break."""

import math
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from occ4d.errors import Occ4dError
from occ4d.geometry.constants import get_constant

BUILD_COMMAND = "`make ops` (outside a checkout, `python -m occ4d.build_ops`)"


def import_compiled_ops() -> ModuleType:
    """Import mmcv's compiled ops. This fails with mmcv-lite, or ops built for another torch."""
    return import_module("mmcv._ext")


def _load_cuda_extension() -> ModuleType | None:
    """Return mmcv's compiled ops if they were built for CUDA, else None."""
    try:
        ops = import_compiled_ops()
    except ImportError:
        return None
    return ops if ops.get_compiling_cuda_version() != "not available" else None


EXTENSION = _load_cuda_extension()


@torch.library.custom_op("occ4d::mmcv_sample", mutates_args=())
def sample(values: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    """Compute `occ4d.ops.sampling.sample` in fp32."""
    _check_launch(values.device)
    summed = _call("forward", _convert_arguments(values, positions, weights))
    return summed.unflatten(-1, values.shape[-2:])


@torch.library.custom_op("occ4d::mmcv_sample_backward", mutates_args=())
def _compute_gradients(
    values: Tensor, positions: Tensor, weights: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    arguments = _convert_arguments(values, positions, weights)
    d_values, d_positions, d_weights = (torch.zeros_like(arguments[i]) for i in (0, 3, 4))
    gradients = [upstream.flatten(2).contiguous(), d_values, d_positions, d_weights]
    _call("backward", arguments + gradients)
    return d_values.view_as(values), d_positions.squeeze(3).flip(-1), d_weights.squeeze(3)


sample.register_fake(lambda v, _, w: v.new_empty(*w.shape[:3], v.shape[4]))
_compute_gradients.register_fake(lambda *inputs: tuple(x.new_empty(x.shape) for x in inputs[:3]))
sample.register_autograd(
    lambda ctx, upstream: _compute_gradients(*ctx.saved_tensors, upstream),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@cache
def _check_launch(device: torch.device) -> None:
    """Raise if the kernel cannot launch. mmcv only prints a message and returns zeros."""
    one = torch.ones(1, 1, 1, 1, 1, device=device)
    if not _call("forward", _convert_arguments(one, one.repeat(1, 1, 1, 1, 2) / 2, one[0])).item():
        raise Occ4dError(
            f"mmcv's CUDA ops were not built for this GPU. Rebuild them with {BUILD_COMMAND}."
        )


def _convert_arguments(values: Tensor, positions: Tensor, weights: Tensor) -> list[Tensor]:
    """Convert to mmcv's format: a single level, and positions as (column, row)."""
    start = values.new_zeros(1, dtype=torch.int64)
    shapes = get_constant(values.shape[1:3], start)[None]
    tensors = (
        values.flatten(1, 2),
        shapes,
        start,
        positions.flip(-1).unsqueeze(3),
        weights.unsqueeze(3),
    )
    return [tensor.contiguous() for tensor in tensors]


def _call(direction: str, tensors: list[Tensor]) -> Any:
    step = math.gcd(len(tensors[0]), 64)  # mmcv requires it to divide the batch size
    return getattr(EXTENSION, f"ms_deform_attn_{direction}")(*tensors, im2col_step=step)
