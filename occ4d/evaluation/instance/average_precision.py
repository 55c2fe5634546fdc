"""Average precision of weighted rankings: P predictions in S rankings, and R sets of weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Ranking:
    """The inputs of a precision-recall curve.

    Attributes:
        scores: (P,) confidences.
        hits: (P, K) whether each prediction matches a label, under each of K criteria.
        labels: the number of labels.
    """

    scores: NDArray[np.float32]
    hits: NDArray[np.bool_]
    labels: int


def compute_weighted_average_precisions(rankings: Sequence[Ranking], draws: Floats) -> Floats:
    """Return the (R,) APs of S rankings, which are weighted by the (R, S) counts `draws`.

    AP is the area under the pooled precision envelope, averaged over the criteria. It is NaN if
    there are no labels.
    """
    if not rankings:
        return np.full(len(draws), np.nan)
    pooled, sizes = (
        pool_rankings(rankings),
        np.array([len(ranking.scores) for ranking in rankings]),
    )
    ranking_indices, weights = np.arange(len(rankings)).repeat(sizes), draws.T.copy()
    areas = []
    for hits in pooled.hits.T:
        # No threshold separates equal scores. With their true positives first, no precision within
        # such a group exceeds that of the entire group.
        order = np.lexsort([~hits, pooled.scores])
        hit_count = draws @ np.bincount(ranking_indices[hits], minlength=len(rankings))
        areas.append(
            _sum_precision_envelopes(
                hits[order], ranking_indices[order], weights, draws @ sizes, hit_count
            )
        )
    with np.errstate(invalid="ignore"):
        return np.mean(areas, axis=0) / (draws @ np.array([ranking.labels for ranking in rankings]))


def pool_rankings(rankings: Sequence[Ranking]) -> Ranking:
    return Ranking(
        np.concatenate([ranking.scores for ranking in rankings]),
        np.concatenate([ranking.hits for ranking in rankings]),
        sum(ranking.labels for ranking in rankings),
    )


# Not `ops.cpu.helper`, whose module imports PyTorch.
@numba.njit(error_model="numpy", cache=True, nogil=True)
def _sum_precision_envelopes(
    hits: Any, ranking_indices: Any, weights: Floats, prediction_count: Floats, hit_count: Floats
) -> Floats:
    """Return (R,) sums of the precision envelope over the true positives of (P,) predictions.

    The predictions are in ascending order of confidence, and each has the (S, R) `weights` of its
    ranking. `prediction_count` and `hit_count` are (R,) totals, and are overwritten.
    """
    envelope, areas = np.zeros_like(prediction_count), np.zeros_like(prediction_count)
    for p in range(len(hits)):
        weight = weights[ranking_indices[p]]
        if hits[p]:
            for r in range(len(prediction_count)):
                envelope[r] = max(envelope[r], hit_count[r] / max(prediction_count[r], 1.0))
                areas[r] += weight[r] * envelope[r]
                hit_count[r] -= weight[r]
        for r in range(len(prediction_count)):
            prediction_count[r] -= weight[r]
    return areas
