"""Memoisation of values derived from weights, invalidated when the weights change."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

_steps = Counter[str]()  # a fused optimiser does not increment the weights' versions
register_optimizer_step_post_hook(lambda *_: _steps.update(["taken"]))


def memoise[Derived](
    owner: nn.Module, name: Hashable, compute: Callable[[], Derived], sources: Iterable[Tensor]
) -> Derived:
    """Return `compute()`, cached until one of `sources` changes or `clear_memos` is called."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return compute()
    signature = (
        _steps["taken"],
        [(source.data_ptr(), source.is_inference() or source._version) for source in sources],
    )
    memos = vars(owner).setdefault("_memos", {})
    if name not in memos or memos[name][0] != signature:
        memos[name] = signature, compute()
    return memos[name][1]


def clear_memos(model: nn.Module) -> None:
    """Clear all cached values. A write through `.data`, as by an EMA hook, is not detectable."""
    for module in model.modules():
        vars(module).pop("_memos", None)


def list_modules(model: nn.Module) -> list[nn.Module]:
    """Return `model.modules()` without building their names, since each forecast needs them."""
    modules = [model]
    for module in modules:
        modules += (child for child in module._modules.values() if child is not None)
    return modules


def list_weights(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Return the parameters and buffers that belong directly to `modules`."""
    stores = (store for module in modules for store in (module._parameters, module._buffers))
    return [tensor for store in stores for tensor in store.values() if tensor is not None]
