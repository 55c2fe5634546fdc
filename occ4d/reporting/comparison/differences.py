"""Paired differences of scores, with intervals over scenes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from occ4d.evaluation.bootstrap import compute_difference_interval, sample_scene_counts
from occ4d.evaluation.scene_counts import SceneCounts
from occ4d.reporting.schema import Scores

GROUPS = ("overall", "horizon", "class", "range")
_SUMMARY_SPANS = ("avg", "fut", "weighted", "cur", "fut_pooled")
_SUBSET_METRICS = ("mIoU_movable", "mIoU_static")


class Key(NamedTuple):
    """A score. `name` is a span, a horizon, a class or a range, depending on `group`."""

    group: str
    metric: str
    name: str


# In percent: the score of the scored scenes, followed by that of each resample, if there are any.
Samples = dict[Key, NDArray[np.float64]]


@dataclass(frozen=True)
class Difference:
    """Two scores in percent, NaN where undefined, and the 95 % interval of their difference."""

    key: Key
    reference_score: float
    score: float
    interval: tuple[float, float] | None = None

    @property
    def value(self) -> float:
        return self.score - self.reference_score


def collect_stored_scores(scores: Scores) -> Samples:
    return {key: np.array([value], float) for key, value in iter_scores(scores.dump_scores())}


def resample_scores(counts: SceneCounts, span: str) -> Samples:
    """Score the resamples, which are the same for all results. Ranges are scored at `span`."""
    scene_count = len(counts.scenes)
    draws = np.vstack([np.ones(scene_count), sample_scene_counts(scene_count)])
    fractions = dict(iter_scores(counts.compute_scores(draws)))
    if len(counts.ranges) > 1:
        range_scores = [counts.compute_scores(draws, index) for index in range(len(counts.ranges))]
        for metric in "mIoU", "IoU":
            for name, scores in zip(counts.ranges, range_scores, strict=True):
                if metric in scores:
                    fractions[Key("range", metric, name)] = scores[metric][span]
    return {key: 100 * values for key, values in fractions.items()}


def compute_differences(
    reference_samples: Samples, samples: Samples, reference_counts: SceneCounts | None
) -> list[Difference]:
    """Subtract the reference's scores from those of the same key, and from the same resample."""
    differences = []
    for key, expected in reference_samples.items():
        actual = samples.get(key)
        if actual is None or (math.isnan(expected[0]) and math.isnan(actual[0])):
            continue
        interval = None
        if reference_counts and len(expected) == len(actual) > 1:
            weights = reference_counts.compute_scene_weights(
                key.metric,
                key.name if key.group == "class" else None,
                reference_counts.ranges.index(key.name) if key.group == "range" else None,
            )
            paired = actual - expected
            interval = compute_difference_interval(float(paired[0]), paired[1:], weights)
        differences.append(Difference(key, float(expected[0]), float(actual[0]), interval))
    return differences


def iter_scores(scores: Mapping[str, Any]) -> Iterator[tuple[Key, Any]]:
    """Yield the leaves to compare of `scores`, which is nested like a protocol's in a result."""
    for metric, spans in scores.items():
        if metric == "per_class":
            for class_name, class_spans in spans.items():
                yield Key("class", "IoU", class_name), class_spans.get("avg")
        elif not isinstance(spans, Mapping):
            yield Key("overall", metric, ""), spans
        else:
            for span, value in spans.items():
                if span in _SUMMARY_SPANS:
                    yield Key("overall", metric, span), value
                elif metric not in _SUBSET_METRICS:
                    yield Key("horizon", metric, span), value
