"""Strict copying of another code base's tensors into occ4d's modules."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from occ4d.errors import Occ4dError
from occ4d.models.layers import Conv, NormConv, ResBlock, SelfAttention


class PublishedWeights:
    """A file's tensors by key. A forecaster's `load_published` must read every one of them."""

    def __init__(self, tensors: Mapping[str, Any], source: str | Path) -> None:
        self.tensors, self.source = tensors, source
        self.unread_keys = dict.fromkeys(tensors)

    def read(self, key: str, shape: Sequence[int]) -> Tensor:
        """Return the tensor of `key`, which must have `shape` and finite values."""
        if key not in self.tensors:
            raise self._build_error(f"lacks the key {key}")
        tensor = self.tensors[key]
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
            raise self._build_error(f"has no floating-point tensor under the key {key}")
        if tensor.shape != tuple(shape):
            raise self._build_error(
                f"has the shape {tuple(tensor.shape)} under the key {key}, where the config "
                f"needs {tuple(shape)}"
            )
        if not tensor.isfinite().all():
            raise self._build_error(f"has NaN or infinite values under the key {key}")
        self.unread_keys.pop(key, None)
        return tensor

    def check_all_read(self) -> None:
        for key in self.unread_keys:
            raise self._build_error(f"has the unexpected key {key:.100}")

    def load(
        self, module: nn.Module, prefix: str, convert: Callable[[Tensor], Tensor] = torch.clone
    ) -> None:
        """Fill `module` from the keys under `prefix`.

        The papers' residual and attention blocks have the parameter names of latent diffusion's
        autoencoder. Any other module's names must equal ours.

        Args:
            convert: is applied to each tensor, and keeps its shape.
        """
        if isinstance(module, ResBlock):
            for index, half in enumerate((module.first, module.second), start=1):
                self.load(half.norm, f"{prefix}.norm{index}", convert)
                self.load(half.conv, f"{prefix}.conv{index}", convert)
            self.load(module.skip, f"{prefix}.nin_shortcut", convert)
        elif isinstance(module, NormConv):
            self.load(module.norm, f"{prefix}.norm_out", convert)
            self.load(module.conv, f"{prefix}.conv_out", convert)
        elif isinstance(module, SelfAttention):
            self.load(module.norm, f"{prefix}.norm", convert)
            self.load(module.to_output, f"{prefix}.proj_out", convert)
            self._load_stacked(module.to_qkv, [f"{prefix}.{name}" for name in "qkv"])
        else:
            for name, parameter in module.named_parameters():
                parameter.data.copy_(convert(self.read(f"{prefix}.{name}", parameter.shape)))

    def load_each(self, modules: Iterable[nn.Module], prefix: str, names: Iterable[str]) -> None:
        """Load the modules from `<prefix>.<name>`, where an empty name stands for `prefix`."""
        modules, names = list(modules), list(names)
        if len(modules) != len(names):
            raise self._build_error(
                f"has {len(names)} layers under {prefix}, where the config has {len(modules)}"
            )
        for module, name in zip(modules, names, strict=True):
            self.load(module, f"{prefix}.{name}".removesuffix("."))

    def _load_stacked(self, conv: Conv, prefixes: Sequence[str]) -> None:
        for name, parameter in conv.named_parameters():
            for prefix, part in zip(prefixes, parameter.data.chunk(len(prefixes)), strict=True):
                part.copy_(self.read(f"{prefix}.{name}", part.shape))

    def _build_error(self, problem: str) -> Occ4dError:
        return Occ4dError(
            f"{self.source} {problem}. Give the authors' file for this config, unchanged."
        )
