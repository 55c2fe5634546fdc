"""Execution options: precision, compilation and activation checkpointing."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Tunable(nn.Module):
    """A module that may use the kernels in `occ4d.ops`. Its forecaster sets both flags."""

    tuned = False
    with_cp = False

    def run_checkpointed(self, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """Call `function(*inputs)`, with activation checkpointing if `with_cp` is set."""
        if self.with_cp and torch.is_grad_enabled():
            return checkpoint(function, *inputs, use_reentrant=False)
        return function(*inputs)


def replayable[Method: Callable](method: Method) -> Method:
    """Mark a forecaster's method as a stage with fixed shapes, which a GPU replays as a graph."""

    @wraps(method)
    def run_stage(model: Any, *arguments: Any) -> Any:
        return model.replay(method, *arguments)

    return cast(Method, run_stage)


def compilable[Method: Callable](method: Method) -> Method:
    """Mark a forecaster's method as `replayable`, and as one that `model.compiled` compiles."""

    @wraps(method)
    def run_stage(model: Any, *arguments: Any) -> Any:
        return model.run(method.__get__(model), *arguments)

    return cast(Method, run_stage)


def in_full_precision[Method: Callable](method: Method) -> Method:
    """Run a forecaster's method in fp32, also under autocast. Geometry and losses need it."""

    @wraps(method)
    def run_stage(model: Any, *arguments: Any) -> Any:
        with model.disable_autocast():
            return method(model, *arguments)

    return cast(Method, run_stage)


def choose_precision(requested: str, device: torch.device) -> str:
    """Resolve `auto` to the narrowest format that the device computes natively."""
    if requested in PRECISIONS:
        return requested
    if device.type == "cuda":
        generation, _ = torch.cuda.get_device_capability(device)
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
    # oneDNN also accepts bf16 on plain AVX-512, where it is emulated and slower than fp32.
    has_native_bf16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return "bf16" if device.type == "cpu" and has_native_bf16 else "fp32"


@cache
def compile_stage(function: Callable) -> Callable:
    return torch.compile(function, dynamic=False)
