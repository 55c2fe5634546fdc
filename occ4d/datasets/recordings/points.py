"""Labelled point clouds to semantic grids."""

import numpy as np
from numpy.typing import NDArray

from occ4d.geometry.grid import Grid
from occ4d.ops.masks import voxelise
from occ4d.ops.voting import find_majority_points
from occ4d.structures import UNKNOWN_LABEL


def voxelise_by_majority(
    grid: Grid, points: NDArray, labels: NDArray, free: int
) -> NDArray[np.uint8]:
    """Return the (X, Y, Z) most frequent of the (P,) `labels` in each voxel, the lowest in a tie.

    Args:
        points: (P, 3) in the grid's frame, in metres. Those outside it or not finite are dropped.
        free: the label of a voxel without points. Points that have it are dropped too. A voxel
            whose points all have `UNKNOWN_LABEL` is unknown.
    """
    finite = np.isfinite(points).all(-1)
    voxels, labels = voxelise(grid, points[finite], np.eye(4)).astype(np.int64), labels[finite]
    semantics = np.full(grid.shape, free, np.uint8)
    semantics.flat[voxels[(voxels >= 0) & (labels == UNKNOWN_LABEL)]] = UNKNOWN_LABEL
    winners = find_majority_points(np.where(labels < free, voxels, -1), labels, semantics.size)
    semantics.flat[voxels[winners]] = labels[winners]
    return semantics
