"""The per-scene counts of a semantic protocol, and the scores that follow from them."""

from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from occ4d.evaluation.iou import AbsentRule, Counts, Fractions, average_defined, compute_class_iou
from occ4d.evaluation.packed_arrays import Array
from occ4d.evaluation.protocols import score_pools
from occ4d.evaluation.scene_counts import Draws, ResampledScores, SceneCounts, resample_counts


class SemanticCounts(SceneCounts):
    """`counts` has the confusion counts of C classes. `classes` names all but free space."""

    SHAPES: ClassVar[dict[str, str]] = dict(counts="SHB3C")

    classes: list[str]
    labelled: list[str]
    movable: list[str]
    average: Literal["mean", "pooled"]
    absent_classes: AbsentRule
    counts: Array

    def get_axis_sizes(self) -> dict[str, int]:
        return super().get_axis_sizes() | dict(C=len(self.classes) + 1)

    def get_columns(self, metric: str = "mIoU") -> list[int]:
        """Return the columns of the counts whose IoU `metric` averages."""
        if metric == "IoU":
            return [len(self.classes)]
        movable = np.isin(self.classes, self.movable)
        group = dict(mIoU=np.ones_like(movable), mIoU_movable=movable, mIoU_static=~movable)[metric]
        return np.flatnonzero(np.isin(self.classes, self.labelled) & group).tolist()

    def compute_metric(self, counts: Counts, metric: str) -> Fractions:
        """Reduce (..., 3, C) counts to (...) values of `metric`."""
        iou = compute_class_iou(counts, self.absent_classes)
        return average_defined(iou[..., self.get_columns(metric)])

    def compute_scores(self, draws: Draws, range_index: int | None = None) -> ResampledScores:
        pools = resample_counts(draws, self._select_range(range_index)).swapaxes(0, 1)

        def name_spans(scores: Fractions) -> dict[str, Fractions]:
            return dict(zip([*self.horizons, "avg"], scores, strict=True))

        scores: dict[str, Any] = {
            metric: name_spans(self._score_pools(pools, metric))
            for metric in ("mIoU", "IoU", "mIoU_movable", "mIoU_static")
        }
        compute_iou = partial(compute_class_iou, absent=self.absent_classes)
        class_iou = score_pools(pools, compute_iou, self.average)
        per_class = {self.classes[c]: name_spans(class_iou[..., c]) for c in self.get_columns()}
        return scores | dict(per_class=per_class)

    def compute_scene_scores(self) -> Fractions:
        return self._score_pools(self._select_range(None).swapaxes(0, 1), "mIoU")[-1]

    def compute_scene_weights(
        self, metric: str, class_name: str | None = None, range_index: int | None = None
    ) -> NDArray:
        columns = (
            self.get_columns(metric) if class_name is None else [self.classes.index(class_name)]
        )
        labels = self._select_range(range_index)[:, :, 1].sum(1)[:, columns]
        return (labels / np.maximum(labels.sum(0), 1)).sum(1)

    def _select_range(self, range_index: int | None) -> Counts:
        return self.counts.sum(2) if range_index is None else self.counts[:, :, range_index]

    def _score_pools(self, pools: Counts, metric: str) -> Fractions:
        return score_pools(pools, partial(self.compute_metric, metric=metric), self.average)
