"""Divide a grid into ranges of horizontal distance from the ego."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ4d.errors import Occ4dError
from occ4d.geometry.grid import Grid

RANGE_COUNT = 4


@dataclass(frozen=True, eq=False)
class Ranges:
    """`indices` is each voxel's index in `names`, by flat voxel index, or None for one range."""

    names: list[str]
    indices: NDArray[np.uint8] | None = None

    def get_voxel_indices(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """Return the range index of each voxel of a grid of `shape`."""
        if self.indices is None:
            return np.zeros(math.prod(shape), np.uint8)
        if math.prod(shape) != len(self.indices):  # kernels do not check bounds
            raise Occ4dError(f"A window has shape {shape}, unlike the data set's `grid`.")
        return self.indices


SINGLE_RANGE = Ranges(["all"])


def build_ranges(meta: Mapping[str, Any]) -> Ranges:
    """Return equally wide ranges up to the edge of `meta`'s grid. The last includes its corners.

    A data set that does not locate its grid has one range.
    """
    if "origin" not in meta.get("grid", ()):
        return SINGLE_RANGE
    grid = Grid(**meta["grid"])
    starts = np.arange(RANGE_COUNT) * grid.max_distance / RANGE_COUNT
    x, y = (
        grid.origin[axis] + (np.arange(grid.shape[axis]) + 0.5) * grid.voxel_size for axis in (0, 1)
    )
    columns = np.digitize(np.hypot(x[:, None], y), starts[1:]).astype(np.uint8)
    names = [f"{low:.4g}-{high:.4g} m" for low, high in pairwise(starts)]
    return Ranges([*names, f"{starts[-1]:.4g}+ m"], columns.repeat(grid.shape[2]))
