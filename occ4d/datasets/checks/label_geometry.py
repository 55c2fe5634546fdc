"""Geometry for the label checks: distances to a shape's surface, and a sweep's free space."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from occ4d.geometry.grid import Grid
from occ4d.ops.cpu import helper
from occ4d.ops.masks import voxelise


def compute_surface_distances(points: NDArray, volume: NDArray[np.bool_], size: NDArray) -> NDArray:
    """Return (P,) distances in metres from (P, 3) points in a box's frame to its shape's surface.

    Args:
        volume: (a, b, c) solid cells over the box, whose `size` is in metres.
    """
    # The surface is the faces between solid and empty cells: rectangles, each flat along one axis.
    faces = [np.argwhere(np.diff(volume, 1, axis, False, False)) for axis in range(3)]
    cell = size / volume.shape
    halves = np.repeat((1 - np.eye(3)) / 2, list(map(len, faces)), axis=0) * cell
    centres = np.concatenate(faces) * cell + halves - size / 2
    tree = KDTree(centres, balanced_tree=False, compact_nodes=False)
    # The nearest face may not have the nearest centre, so query several.
    _, nearest = tree.query(points, min(8, len(centres)))
    offsets = (abs(points[:, None] - centres[nearest]) - halves[nearest]).clip(min=0)
    return np.linalg.norm(offsets, axis=-1).min(1)


def compute_free_space(grid: Grid, points: NDArray) -> NDArray[np.bool_]:
    """Return a flat mask of the voxels that a ray crosses and that no ray ends in.

    The rays run from (0, 0, 0) to the (P, 3) `points`.
    """
    points = points[np.isfinite(points).all(1)]
    free = np.zeros(math.prod(grid.shape), np.bool_)
    start = -np.divide(grid.origin, grid.voxel_size)
    _trace_rays(free.reshape(grid.shape), start, points.astype(np.float64) / grid.voxel_size)
    returns = voxelise(grid, points, np.eye(4))
    free[returns[returns >= 0]] = False
    return free


@helper
def _trace_rays(crossed: NDArray, start: NDArray, rays: NDArray) -> None:
    """Mark each cell that a ray crosses, stepping from boundary to boundary. Units are cells."""
    cell, next_boundary = (
        np.empty(3, np.int64),
        np.empty(3),
    )  # `next_boundary` is the fraction of the ray at the next cell boundary on each axis.
    for ray in rays:
        for i in range(3):
            cell[i] = np.floor(start[i])
            next_boundary[i] = (cell[i] + (ray[i] > 0) - start[i]) / ray[i] if ray[i] else np.inf
        travelled = 0.0
        while travelled < 1:
            i = (
                0
                if next_boundary[0] <= min(next_boundary[1], next_boundary[2])
                else 1
                if next_boundary[1] <= next_boundary[2]
                else 2
            )
            x, y, z = cell[0], cell[1], cell[2]
            rows, columns, layers = crossed.shape
            if (
                next_boundary[i] > travelled
                and 0 <= x < rows
                and 0 <= y < columns
                and 0 <= z < layers
            ):
                crossed[x, y, z] = True
            if cell[i] >= crossed.shape[i] if ray[i] > 0 else cell[i] < 0:
                break  # the ray cannot re-enter the grid
            travelled = next_boundary[i]
            cell[i] += 1 if ray[i] > 0 else -1
            next_boundary[i] += 1 / abs(ray[i])
