"""The metric of instance forecasts."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from mmengine.evaluator import BaseMetric

from occ4d.errors import Occ4dError
from occ4d.evaluation.instance.scene_counts import compute_ratio
from occ4d.evaluation.instance.scores import (
    WindowStatistics,
    build_instance_counts,
    compute_window_statistics,
)
from occ4d.evaluation.ranges import build_ranges
from occ4d.evaluation.scene_counts import Window, build_window, dump_scene_counts
from occ4d.evaluation.window_metric import WindowMetric
from occ4d.registry import METRICS
from occ4d.structures import Forecast


@METRICS.register_module()
class InstanceMetric(WindowMetric):
    """Compute the `lightrocc` and `cam4docc` protocols in one pass, from per-window statistics.

    docs/reference/protocols.md describes the samples and the scores.
    """

    @BaseMetric.dataset_meta.setter
    def dataset_meta(self, meta: dict[str, Any]) -> None:
        self._dataset_meta = meta
        self.ranges = build_ranges(meta)

    def count_window(self, sample: Mapping[str, Any]) -> tuple[Window, WindowStatistics]:
        meta = self.dataset_meta
        window = meta["history"] + meta["future"]
        forecast, truth = Forecast.from_sample(sample), sample["gt_instances"]
        if (prediction := forecast.instances) is None:
            raise Occ4dError("The forecast has no instances. Set `pred_instances` on each sample.")
        box_masks = sample.get("gt_boxed")
        for key, masks, frames in (
            ("pred_instances", prediction.masks, 1 + meta["future"]),
            ("gt_instances", truth.masks, window),
            ("gt_boxed", box_masks, window),
        ):
            if masks is not None and masks.counts.shape[1] != frames:
                raise Occ4dError(
                    f"`{key}` has {masks.counts.shape[1]} frames, not {frames}. Give the model "
                    "and the data set the same `history` and `future`."
                )
        statistics = compute_window_statistics(
            prediction, truth, meta["grid"]["shape"], forecast.queries, box_masks, self.ranges
        )
        iou = compute_ratio(statistics.voxels.sum((0, 1)))
        return build_window(sample, float(iou)), statistics

    def compute_metrics(
        self, results: Iterable[tuple[Window, WindowStatistics]]
    ) -> dict[str, float]:
        results = list(results)
        bbox_aware_values = {statistics.bbox_aware for _, statistics in results}
        if len(bbox_aware_values) > 1:
            raise Occ4dError("Only some windows have `gt_boxed`. Set it on all or on none.")
        meta = self.dataset_meta
        horizons = [f"{step * meta['frame_period']:g}s" for step in range(1, meta["future"] + 1)]
        lightrocc_counts, cam4docc_counts = build_instance_counts(
            results, horizons, self.ranges.names
        )
        totals = dict(windows=len(results), scenes=len(lightrocc_counts.scenes))
        lightrocc: dict[str, Any] = totals | lightrocc_counts.compute_total_scores()
        lightrocc["interval"] = lightrocc_counts.compute_intervals(["IoU", "AP"], "avg")
        cam4docc: dict[str, Any] = totals | cam4docc_counts.compute_total_scores()
        cam4docc["interval"] = cam4docc_counts.compute_intervals(["IoU"], "fut")
        self.report = dict(
            scores=dict(lightrocc=lightrocc, cam4docc=cam4docc),
            bbox_aware=any(bbox_aware_values),
            per_scene=dump_scene_counts(
                dict(lightrocc=lightrocc_counts, cam4docc=cam4docc_counts),
                (window for window, _ in results),
            ),
        )
        headline = {
            "lightrocc/IoU": lightrocc["IoU"]["avg"],
            "lightrocc/AP": lightrocc["AP"]["avg"],
            "lightrocc/AP_cur": lightrocc["AP"]["cur"],
            "lightrocc/AP_ctr": lightrocc["AP_ctr"],
            "cam4docc/IoU_f": cam4docc["IoU"]["fut"],
            "cam4docc/VPQ": cam4docc["VPQ"],
        }
        return {key: math.nan if value is None else value for key, value in headline.items()}
