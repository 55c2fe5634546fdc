"""The grid, classes and frames of a task."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from occ4d.geometry.grid import Grid

UNKNOWN_LABEL = 255  # of a voxel that is known to be neither occupied nor free


@dataclass(frozen=True)
class Layout:
    """The shape of a task, on which a data set and a model must agree."""

    grid: Grid
    num_classes: int
    history: int
    future: int
    cameras: tuple[str, ...] = ()

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Layout":
        parsed = dict(grid=Grid(**config["grid"]), cameras=tuple(config.get("cameras", ())))
        return cls(**{**config, **parsed})

    @property
    def free(self) -> int:
        """The label of empty space: the last class."""
        return self.num_classes - 1


def describe_invalid_labels(labels: NDArray, free: int) -> str | None:
    """Return what is wrong with a grid's labels, if anything, to follow "has" in a message."""
    low, high = labels.min(), labels.max()
    if high == UNKNOWN_LABEL > low:
        high = labels.max(where=labels != UNKNOWN_LABEL, initial=low)
        is_valid = high <= free  # a grid may mark all of its empty space as unknown
    else:
        # No scene is full, so a grid without free space has another numbering.
        is_valid = high == free or low == high == UNKNOWN_LABEL
    if low >= 0 and is_valid:
        return None
    return (
        f"labels from {low} to {high}, but they must run from 0 to {free}, which is free space, "
        f"with {UNKNOWN_LABEL} for unknown"
    )
