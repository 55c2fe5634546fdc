"""Reduce confusion counts to IoU, without PyTorch or Numba.

Counts are (..., 3, C) arrays with the true positives, labels and predictions of each class. The
last column, which would belong to free space, counts all occupied classes as one.
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[Any]
Fractions = NDArray[np.float64]  # from 0 to 1, and NaN where undefined
AbsentRule = Literal["skipped", "zero", "one", "skipped-with-misses", "skipped-unless-predicted"]


def compute_class_iou(counts: Counts, absent: AbsentRule = "skipped") -> Fractions:
    """Return (..., C) IoU.

    `absent` specifies the IoU of classes without labels, and does not apply to the last column.
    """
    hits, labels, predictions = np.moveaxis(counts, -2, 0)
    with np.errstate(invalid="ignore"):
        iou = hits / (labels + predictions - hits)
    if absent != "skipped-unless-predicted":
        affected = (hits if absent == "skipped-with-misses" else labels)[..., :-1] == 0
        iou[..., :-1][affected] = dict(zero=0.0, one=1.0).get(absent, np.nan)
    return iou


def average_defined(fractions: Fractions, axis: int = -1) -> Fractions:
    with np.errstate(invalid="ignore"):
        return np.nansum(fractions, axis=axis) / np.isfinite(fractions).sum(axis=axis)


def divide_counts(numerator: NDArray, denominator: NDArray) -> Fractions:
    """Divide elementwise, with NaN for 0 / 0."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return numerator / denominator
