"""The per-scene counts of the instance protocols, and the scores that follow from them.

T is the number of present and future frames. A last axis of 2 has a numerator and a denominator.
"""

from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from occ4d.evaluation.instance.average_precision import Ranking, compute_weighted_average_precisions
from occ4d.evaluation.iou import Fractions, average_defined, divide_counts
from occ4d.evaluation.packed_arrays import Array
from occ4d.evaluation.scene_counts import Draws, ResampledScores, SceneCounts, resample_counts


def compute_ratio(pairs: NDArray) -> Fractions:
    """Divide (..., 2) numerators and denominators, such as intersections and unions."""
    return divide_counts(pairs[..., 0], pairs[..., 1])


class LighTROccCounts(SceneCounts):
    """The counts of `lightrocc`, which averages IoU over windows.

    Attributes:
        iou: the sum of the windows' IoU and their count, for each frame and then the pooled future
            (U = T + 1), and for each range and then the entire grid (A = B + 1).
        confidences, hits: the concatenated `Ranking` of masks of each scene and frame.
        query_confidences, query_hits: the concatenated `Ranking` of queries of each scene.
        recall: the labels whose centre is found, and all labels.
        tsc: the sum of the instances' shape consistency, and their count.
    """

    SHAPES: ClassVar[dict[str, str]] = dict(
        iou="SUA2",
        confidences="P",
        hits="P3",
        prediction_counts="ST",
        label_counts="ST",
        query_confidences="Q",
        query_hits="Q1",
        query_counts="S",
        recall="S2",
        tsc="S2",
    )

    iou: Array
    confidences: Array
    hits: Array
    prediction_counts: Array
    label_counts: Array
    query_confidences: Array
    query_hits: Array
    query_counts: Array
    recall: Array
    tsc: Array

    def get_axis_sizes(self) -> dict[str, int]:
        sizes = super().get_axis_sizes()
        sizes |= dict(P=self.prediction_counts.sum(), Q=self.query_counts.sum())
        return sizes | dict(T=sizes["H"] + 1, U=sizes["H"] + 2, A=sizes["B"] + 1)

    @model_validator(mode="after")
    def _check_index_types(self) -> Self:
        arrays = self.hits, self.query_hits, self.prediction_counts, self.query_counts
        if [array.dtype.kind for array in arrays] != ["b", "b", "i", "i"]:
            raise ValueError("hits should be booleans, and their counts integers")
        return self

    def compute_scores(self, draws: Draws, range_index: int | None = None) -> ResampledScores:
        iou = compute_ratio(resample_counts(draws, self._select_range(range_index))).T
        scores = dict(IoU=self._name_spans(iou[:-1]) | dict(fut_pooled=iou[-1]))
        if range_index is not None:  # an instance may lie in several ranges
            return scores
        step_count = 1 + len(self.horizons)
        masks = _split_rankings(
            self.confidences, self.hits, self.prediction_counts, self.label_counts
        )
        queries = _split_rankings(
            self.query_confidences, self.query_hits, self.query_counts, self.recall[:, 1]
        )
        precisions = [
            compute_weighted_average_precisions(masks[step::step_count], draws)
            for step in range(step_count)
        ]
        return scores | dict(
            AP=self._name_spans(np.stack(precisions)),
            AP_ctr=compute_weighted_average_precisions(queries, draws),
            Recall_loc=compute_ratio(draws @ self.recall),
            TSC=compute_ratio(draws @ self.tsc),
        )

    def compute_scene_scores(self) -> Fractions:
        return average_defined(compute_ratio(self._select_range(None)[:, :-1]))

    def compute_scene_weights(
        self, metric: str, class_name: str | None = None, range_index: int | None = None
    ) -> NDArray:
        if metric == "IoU":
            return self._select_range(range_index)[..., 1].sum(1)
        return self.tsc[:, 1] if metric == "TSC" else self.label_counts.sum(1)

    def _select_range(self, range_index: int | None) -> NDArray:
        return self.iou[:, :, -1 if range_index is None else range_index]

    def _name_spans(self, steps: Fractions) -> dict[str, Fractions]:
        """Summarise (T, R) scores."""
        summaries = dict(
            cur=steps[0], fut=average_defined(steps[1:], 0), avg=average_defined(steps, 0)
        )
        return summaries | dict(zip(self.horizons, steps[1:], strict=True))


class Cam4DOccCounts(SceneCounts):
    """The counts of `cam4docc`, which pools IoU over windows and the frames up to each horizon.

    Attributes:
        voxels: the intersection and union of the merged foregrounds.
        vpq: the sum of the windows' VPQ, and their count.
    """

    SHAPES: ClassVar[dict[str, str]] = dict(voxels="STB2", vpq="S2")

    voxels: Array
    vpq: Array

    def get_axis_sizes(self) -> dict[str, int]:
        return super().get_axis_sizes() | dict(T=len(self.horizons) + 1)

    def compute_scores(self, draws: Draws, range_index: int | None = None) -> ResampledScores:
        voxels = resample_counts(draws, self._select_range(range_index)).swapaxes(0, 1)
        future = compute_ratio(voxels[1:].cumsum(0))
        iou = [compute_ratio(voxels[0]), *future, future[-1], average_defined(future, 0)]
        scores = dict(IoU=dict(zip(["cur", *self.horizons, "fut", "weighted"], iou, strict=True)))
        if range_index is not None:
            return scores
        return scores | dict(VPQ=compute_ratio(draws @ self.vpq))

    def compute_scene_scores(self) -> Fractions:
        return compute_ratio(self._select_range(None)[:, 1:].sum(1))

    def compute_scene_weights(
        self, metric: str, class_name: str | None = None, range_index: int | None = None
    ) -> NDArray:
        return self.vpq[:, 1] if metric == "VPQ" else self._select_range(range_index)[..., 1].sum(1)

    def _select_range(self, range_index: int | None) -> NDArray:
        return self.voxels.sum(2) if range_index is None else self.voxels[:, :, range_index]


def _split_rankings(
    confidences: NDArray, hits: NDArray, prediction_counts: NDArray, label_counts: NDArray
) -> list[Ranking]:
    stops = prediction_counts.cumsum()
    return [
        Ranking(confidences[stop - size : stop], hits[stop - size : stop], label_count)
        for stop, size, label_count in zip(
            stops, prediction_counts.ravel(), label_counts.ravel(), strict=True
        )
    ]
