"""RayIoU, which scores the first surface that simulated LiDAR rays hit."""

import numpy as np
from numpy.typing import NDArray

from occ4d.evaluation.counts import convert_confusion_matrix
from occ4d.evaluation.iou import Counts
from occ4d.geometry.grid import Grid
from occ4d.ops.traversal import find_first_hits

TOLERANCES = (1.0, 2.0, 4.0)  # metres
MAX_ORIGINS = 8
MARGIN = 1.0  # metres between an origin and the grid's sides

# Each ray's class, and its length in metres.
Returns = tuple[NDArray[np.uint8], NDArray[np.float64]]


def _build_directions() -> NDArray[np.float64]:
    """Return (14040, 3) directions: 39 pitches at every degree of azimuth.

    The pitches are spaced for even rings on the ground.
    """
    down = -np.arctan(1 / np.arange(1, 11))
    pitch = np.concatenate([down, down[-1] + (down[-1] - down[-2]) * np.arange(1, 30)])
    azimuth, pitch = np.meshgrid(np.radians(np.arange(360)), pitch, indexing="ij")
    axes = np.cos(pitch) * np.cos(azimuth), np.cos(pitch) * np.sin(azimuth), np.sin(pitch)
    return np.stack(axes, axis=-1).reshape(-1, 3)


DIRECTIONS = _build_directions()


def choose_origins(positions: NDArray[np.float64], grid: Grid) -> NDArray[np.float64]:
    """Select up to eight of a drive's (N, 3) LiDAR positions, evenly among those on the grid."""
    middle = np.add(grid.origin, np.divide(grid.extent, 2))
    near = positions[(abs(positions - middle) < np.divide(grid.extent, 2) - MARGIN)[:, :2].all(1)]
    return near[np.linspace(0, len(near) - 1, min(len(near), MAX_ORIGINS)).round().astype(int)]


def cast_rays(
    labels: NDArray[np.uint8], origins: NDArray[np.float64], grid: Grid, free: int
) -> Returns:
    """Trace all rays from (N, 3) origins to where they leave their first occupied voxel."""
    classes, lengths = find_first_hits(labels, origins, DIRECTIONS, grid, free)
    return classes.ravel(), np.where(classes == free, 0, lengths).ravel()


def count_rays(truth: Returns, prediction: Returns, classes: int) -> Counts:
    """Return (tolerances, 3, classes) counts of the rays that hit a labelled voxel."""
    kept = truth[0] < classes - 1  # a ray that enters an unknown voxel is left out
    true_classes, predicted_classes = truth[0][kept].astype(int), prediction[0][kept]
    is_close = abs(truth[1] - prediction[1])[kept] < np.array(TOLERANCES)[:, None]
    pairs = np.bincount(true_classes * classes + predicted_classes, minlength=classes**2).reshape(
        classes, classes
    )
    hits = np.stack(
        [
            np.bincount(true_classes[row & (true_classes == predicted_classes)], minlength=classes)
            for row in is_close
        ]
    )
    return convert_confusion_matrix(
        pairs, hits, (is_close & (predicted_classes != classes - 1)).sum(1)
    )
