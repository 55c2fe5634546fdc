"""Small constant tensors, which cost no kernel and no wait after their first use."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, cast

import torch
from torch import Tensor


def cache_constant[Function: Callable[..., Tensor]](function: Function) -> Function:
    """Cache a tensor by the hashable arguments that determine it. Callers must not write to it.

    Nothing is evicted, since a CUDA graph may read it.
    """
    cached = cache(torch.inference_mode(False)(function))

    @wraps(function)
    def get_constant(*arguments: Any) -> Tensor:
        return (function if torch.compiler.is_compiling() else cached)(*arguments)

    return cast(Function, get_constant)


def get_constant(values: Sequence, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return `like.new_tensor(values, dtype=dtype)`, for flat values or nested tuples."""
    return _create_constant(tuple(values), dtype or like.dtype, like.device)


@cache_constant
def _create_constant(values: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)
