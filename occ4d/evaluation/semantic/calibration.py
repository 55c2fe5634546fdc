"""Calibration: whether a fraction p of the voxels with predicted probability p is occupied."""

import numpy as np
from numpy.typing import NDArray

LEVEL_COUNT = 1000  # probabilities are counted in thousandths, so that sums stay integers
BIN_COUNT = 20


def count_probabilities(probabilities: NDArray, occupied: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return (LEVEL_COUNT + 1, 2) counts of free and occupied voxels at each probability."""
    levels = (np.nan_to_num(probabilities).clip(0, 1) * LEVEL_COUNT + 0.5).astype(np.int32)
    return np.bincount((2 * levels + occupied).ravel(), minlength=2 * LEVEL_COUNT + 2).reshape(
        -1, 2
    )


def compute_calibration(counts: NDArray[np.int64]) -> dict[str, float | None]:
    """Return `ECE` and `Brier`, in percent.

    `ECE` excludes the lowest bin, whose free space would dominate any error. `Brier` is the squared
    error of all voxels, divided by the number of occupied ones.
    """
    probabilities, voxels = np.arange(LEVEL_COUNT + 1) / LEVEL_COUNT, counts.sum(1)
    bins = np.minimum(np.arange(LEVEL_COUNT + 1) * BIN_COUNT // LEVEL_COUNT, BIN_COUNT - 1)
    errors, sizes = (
        np.bincount(bins, weights)[1:]
        for weights in (probabilities * voxels - counts[:, 1], voxels)
    )
    squared_error = counts[:, 0] @ probabilities**2 + counts[:, 1] @ (1 - probabilities) ** 2
    ratios = dict(
        ECE=(np.abs(errors).sum(), sizes.sum()), Brier=(squared_error, counts[:, 1].sum())
    )
    return {
        key: float(100 * numerator / denominator) if denominator else None
        for key, (numerator, denominator) in ratios.items()
    }
