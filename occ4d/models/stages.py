"""Building a model's parts from its config."""

from typing import Any

from occ4d.errors import Occ4dError
from occ4d.registry import MODELS
from occ4d.structures import Layout


def build_stage(config: dict | None, **defaults: Any) -> Any:
    """Build a registered module with `defaults` for the arguments that `config` omits."""
    return None if config is None else MODELS.build(config, default_args=defaults)


def check_stride(stride: int, layout: Layout) -> None:
    """Raise unless an encoder's `stride` divides the grid."""
    rows, columns, _ = layout.grid.shape
    if rows % stride or columns % stride:
        raise Occ4dError(f"The encoder's stride, {stride}, must divide {rows} and {columns}.")
