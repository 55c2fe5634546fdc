"""Count the voxels of a forecast. `occ4d.evaluation.iou` defines the layout of the counts."""

import numpy as np
from numpy.typing import NDArray

from occ4d.errors import Occ4dError
from occ4d.evaluation.iou import Counts
from occ4d.evaluation.ranges import SINGLE_RANGE, Ranges
from occ4d.ops.cpu import helper
from occ4d.structures import UNKNOWN_LABEL

# The number of voxels that one vector instruction checks for free space.
_BLOCK_SIZE = 32


def count_voxels(
    truth: NDArray, prediction: NDArray, classes: int, observed: NDArray | None = None
) -> Counts:
    """Return (T, 3, classes) counts of (T, X, Y, Z) labels, within the mask `observed` if any.

    Unknown voxels of `truth` are ignored, and those of `prediction` count as free.
    """
    return count_voxels_by_range(truth, prediction, classes, SINGLE_RANGE, observed)[:, 0]


def count_voxels_by_range(
    truth: NDArray,
    prediction: NDArray,
    classes: int,
    ranges: Ranges,
    observed: NDArray | None = None,
) -> Counts:
    """Return the counts of `count_voxels` as (T, ranges, 3, classes)."""
    if truth.shape != prediction.shape:
        raise Occ4dError(f"A forecast has shape {prediction.shape}, not {truth.shape}.")
    free, max_label = np.uint8(classes - 1), max(truth.max(), prediction.max())
    if max_label == UNKNOWN_LABEL:
        is_known = truth != UNKNOWN_LABEL
        truth = np.where(is_known, truth, free)
        prediction = np.where(is_known & (prediction != UNKNOWN_LABEL), prediction, free)
        max_label = max(truth.max(), prediction.max())
    if min(truth.min(), prediction.min()) < 0 or max_label > free:
        raise Occ4dError(f"A window has labels outside 0 to {classes - 1}. Check the classes.")
    if observed is not None:
        truth, prediction = np.where(observed, truth, free), np.where(observed, prediction, free)
    pairs = np.zeros((len(truth), len(ranges.names), classes, classes), np.int64)
    range_indices = ranges.get_voxel_indices(truth.shape[1:])
    for frame, grids in enumerate(zip(truth, prediction, strict=True)):
        labels = (np.ascontiguousarray(grid, np.uint8).ravel() for grid in grids)
        _count_pairs(*labels, range_indices, pairs[frame])
    return convert_confusion_matrix(
        pairs, pairs.diagonal(axis1=-2, axis2=-1), pairs[..., :-1, :-1].sum((-2, -1))
    )


def convert_confusion_matrix(pairs: NDArray, class_hits: NDArray, occupied_hits: NDArray) -> Counts:
    """Return the counts of (..., C, C) confusion matrices, indexed [label, prediction].

    `class_hits` (..., C) and `occupied_hits` (...) are their true positives.
    """
    counts = np.stack(np.broadcast_arrays(class_hits, pairs.sum(-1), pairs.sum(-2)), axis=-2)
    counts[..., -1] = counts[..., :-1].sum(-1)
    counts[..., 0, -1] = occupied_hits
    return counts


@helper
def _count_pairs(
    truth: NDArray, prediction: NDArray, range_indices: NDArray, pairs: NDArray
) -> None:
    """Accumulate each range's confusion matrix, skipping voxels that are free in both inputs."""
    free = np.uint8(pairs.shape[1] - 1)
    # Unsigned indices need no wraparound check, and slices would cost more than the counting.
    for start in range(0, len(truth), _BLOCK_SIZE):
        first, stop = np.uint64(start), np.uint64(min(start + _BLOCK_SIZE, len(truth)))
        differs = np.uint8(0)
        for voxel in range(first, stop):
            differs |= (truth[voxel] ^ free) | (prediction[voxel] ^ free)
        if differs:
            for voxel in range(first, stop):
                if truth[voxel] != free or prediction[voxel] != free:
                    pairs[range_indices[voxel], truth[voxel], prediction[voxel]] += 1
