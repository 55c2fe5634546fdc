"""The setting `model.movable`: the labels of the objects that a model moves."""

from collections.abc import Mapping, Sequence
from typing import Any

from occ4d.errors import Occ4dError
from occ4d.structures import Layout


def adapt_movable_labels(config: Any, default: Mapping[str, Any], data: Mapping[str, Any]) -> None:
    """A `Forecaster.adapt_config` that replaces the default data set's labels by a recording's."""
    default_labels, labels = (
        tuple(map(metainfo["classes"].index, metainfo["movable"])) for metainfo in (default, data)
    )
    if tuple(config.get("movable", ())) == default_labels:
        config.movable = labels


def check_movable_labels(movable: Sequence[int], layout: Layout) -> None:
    if not set(movable) <= set(range(layout.free)):
        raise Occ4dError(f"model.movable is {movable}. List labels from 0 to {layout.free - 1}.")
