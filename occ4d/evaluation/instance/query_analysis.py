"""Classify a model's unfiltered queries as covering an object, duplicate or invalid."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ4d.errors import Occ4dError
from occ4d.evaluation.instance.scores import CENTRE_METRES
from occ4d.evaluation.protocols import as_percent
from occ4d.evaluation.window_metric import WindowMetric
from occ4d.registry import METRICS
from occ4d.structures import Forecast

COVERING, DUPLICATE, INVALID = CATEGORIES = range(3)
# The confidence thresholds of the curve.
THRESHOLDS = (0.0, 0.001, 0.01, *(step / 20 for step in range(1, 20)), 0.99, 0.999)
# Lower bin edges. Confidences cluster near 0 and 1, so most are evenly spaced in the logit.
BIN_EDGES = np.union1d(THRESHOLDS, 1 / (1 + np.exp(np.linspace(-16, 16, 1601)))).astype(np.float32)


@METRICS.register_module()
class QueryMetric(WindowMetric):
    """Coverage, invalid and duplicate rates, and the confidence's ROC, from three histograms.

    docs/reference/protocols.md defines them.

    Args:
        radius: in metres, within which a query's centre is valid for an object.
    """

    def __init__(self, radius: float = CENTRE_METRES) -> None:
        super().__init__()
        if not radius > 0:
            raise Occ4dError(f"QueryMetric's radius is {radius}. Give a distance above 0 m.")
        self.radius = radius

    def count_window(self, sample: Mapping[str, Any]) -> tuple[NDArray, NDArray, int]:
        """Return each query's category and confidence bin, and the number of labels."""
        if (queries := Forecast.from_sample(sample).queries) is None:
            raise Occ4dError(
                "The forecasts have no `pred_queries`. Take QueryMetric out of the evaluator, "
                "or test a model with queries."
            )
        truth = sample["gt_instances"]
        scores, present = (
            np.asarray(queries["scores"], np.float32),
            self.dataset_meta["history"] - 1,
        )
        if ((scores < 0) | (scores > 1)).any():
            raise Occ4dError("`pred_queries` has scores outside 0 to 1. Give confidences.")
        targets = truth.centres[truth.masks.counts[:, present] > 0, present]
        categories = classify_queries(scores, np.asarray(queries["centres"]), targets, self.radius)
        return categories, BIN_EDGES.searchsorted(scores, "right") - 1, len(targets)

    def compute_metrics(self, results: Iterable[tuple[NDArray, NDArray, int]]) -> dict[str, float]:
        counts, total_label_count, window_count = (
            np.zeros((len(CATEGORIES), len(BIN_EDGES)), np.int64),
            0,
            0,
        )
        for categories, bins, label_count in results:
            np.add.at(counts, (categories, bins), 1)
            total_label_count, window_count = total_label_count + label_count, window_count + 1
        curve = _compute_curve(counts, total_label_count)
        headline = {key: curve[key][0] for key in ("coverage", "invalid", "duplicate")}
        headline["AUC"] = _compute_area_under_roc(counts)
        self.report = dict(
            queries=dict(
                windows=window_count,
                labels=total_label_count,
                radius=self.radius,
                **headline,
                curve=curve,
            )
        )
        return {f"queries/{key}": np.nan if v is None else v for key, v in headline.items()}


def classify_queries(
    scores: NDArray[Any], centres: NDArray[Any], targets: NDArray[Any], radius: float
) -> NDArray[np.int64]:
    """Return the (Q,) category of queries with (Q,) scores and (Q, 3) centres.

    A query within `radius` of one of the (G, 3) `targets` is valid, and belongs to the nearest. The
    most confident query of a target covers it, and the others are duplicates.
    """
    categories = np.full(len(scores), INVALID)
    distance = np.linalg.norm(centres[:, None] - targets, axis=-1)
    order = np.argsort(-scores)
    valid = order[(distance[order] <= radius).any(1)]
    if len(valid):
        categories[valid] = DUPLICATE
        categories[valid[np.unique(distance[valid].argmin(1), return_index=True)[1]]] = COVERING
    return categories


def _compute_curve(counts: Any, total_label_count: int) -> dict[str, Any]:
    """Return, for each of `THRESHOLDS`, the metrics of queries with at least that confidence."""
    bins = BIN_EDGES.searchsorted(np.array(THRESHOLDS, np.float32))
    covering, duplicate, invalid = kept = counts[:, ::-1].cumsum(1)[:, ::-1][:, bins]
    valid = covering + duplicate
    with np.errstate(invalid="ignore"):
        fractions = dict(
            coverage=covering / total_label_count,
            invalid=invalid / kept.sum(0),
            duplicate=duplicate / kept.sum(0),
            TPR=valid / valid[0],
            FPR=invalid / invalid[0],
        )
    return dict(min_confidence=list(THRESHOLDS)) | {
        key: as_percent(s) for key, s in fractions.items()
    }


def _compute_area_under_roc(counts: Any) -> float | None:
    """Return the probability, in percent, that a valid query is more confident than an invalid one.

    Ties count half.
    """
    valid, invalid = counts[COVERING] + counts[DUPLICATE], counts[INVALID]
    pairs = int(valid.sum()) * int(invalid.sum())
    return float(100 * (valid @ (invalid.cumsum() - invalid / 2)) / pairs) if pairs else None
