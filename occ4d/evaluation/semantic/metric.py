"""The metric of semantic forecasts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from mmengine.evaluator import BaseMetric
from numpy.typing import NDArray

from occ4d.errors import Occ4dError
from occ4d.evaluation.counts import count_voxels, count_voxels_by_range
from occ4d.evaluation.iou import Counts, average_defined, compute_class_iou
from occ4d.evaluation.protocols import PROTOCOLS, find_protocol
from occ4d.evaluation.ranges import build_ranges
from occ4d.evaluation.scene_counts import Window, build_window, dump_scene_counts
from occ4d.evaluation.semantic import planning, rays
from occ4d.evaluation.semantic.calibration import count_probabilities
from occ4d.evaluation.semantic.depth import count_depth_errors
from occ4d.evaluation.semantic.motion import count_motion
from occ4d.evaluation.semantic.scores import (
    PATH_ERROR_UNIT,
    Sums,
    build_semantic_counts,
    compute_protocol_scores,
)
from occ4d.evaluation.window_metric import WindowMetric
from occ4d.geometry.grid import Grid
from occ4d.registry import METRICS
from occ4d.structures import UNKNOWN_LABEL, Forecast


@METRICS.register_module()
class OccupancyMetric(WindowMetric):
    """Compute every protocol in one pass, keeping only counts.

    Args:
        protocols: names in `PROTOCOLS`, or the fields of a `Protocol`. By default, all that are
            compatible with the data set.
        ray_iou: also compute RayIoU, which is far slower than all other scores.
    """

    def __init__(
        self, protocols: Sequence[str | dict] | None = None, ray_iou: bool = False
    ) -> None:
        super().__init__()
        protocols = [protocols] if isinstance(protocols, str) else protocols
        self.requested_protocols = {p.name: p for p in map(find_protocol, protocols or ())}
        self.ray_iou = ray_iou
        # The ray returns of the last window's labels, by frame.
        self.true_returns: dict[tuple, rays.Returns] = {}

    @BaseMetric.dataset_meta.setter
    def dataset_meta(self, meta: dict[str, Any]) -> None:
        self._dataset_meta = meta
        self.ranges = build_ranges(meta)
        self.protocols = self.requested_protocols or {
            n: p for n, p in PROTOCOLS.items() if p.is_compatible(meta)
        }
        for protocol in (self.protocols or PROTOCOLS).values():
            if not protocol.is_compatible(meta):
                padding = " with pad_edges" if protocol.windows == "padded" else ""
                raise Occ4dError(
                    f"Protocol {protocol.name!r} needs a data set{padding} of {protocol.history} + "
                    f"{protocol.future} frames, not {meta['history']} + {meta['future']}. Give "
                    "the evaluator's `protocols` a compatible one (docs/reference/protocols.md)."
                )

    def get_protocol_names(self, window: Mapping[str, Any]) -> list[str]:
        """Return the names of the protocols that score `window`."""
        position = window["frame"], window["unbroken"]
        return [
            name for name, protocol in self.protocols.items() if protocol.includes_window(*position)
        ]

    def count_window(self, sample: Mapping[str, Any]) -> tuple[Window, list[str], Sums] | None:
        if not (names := self.get_protocol_names(sample)):
            return None
        terms = self._compute_terms(sample)
        mean_iou = average_defined(compute_class_iou(terms["future"].sum((0, 1)))[:-1])
        return build_window(sample, float(mean_iou)), names, terms

    def compute_metrics(
        self, results: Iterable[tuple[Window, list[str], Sums]]
    ) -> dict[str, float]:
        self.true_returns = {}
        sums: dict[str, dict[str, Sums]] = {name: defaultdict(dict) for name in self.protocols}
        windows: dict[str, list[Window]] = defaultdict(list)
        for window, names, terms in results:
            for name in names:
                _add_terms(sums[name][window.scene], terms)
                windows[name].append(window)
        scores, counts = {}, {}
        for name, protocol in self.protocols.items():
            if scenes := [sums[name][scene] for scene in sorted(sums[name])]:
                counts[name] = build_semantic_counts(
                    protocol, scenes, windows[name], self.ranges.names, self.dataset_meta
                )
                scores[name] = compute_protocol_scores(protocol, scenes, counts[name])
        if not scores:
            raise Occ4dError(f"No window counts under {', '.join(sums)}. Use longer scenes.")
        headline = {
            f"{n}/{key}": s[key]["avg"] for n, s in scores.items() for key in ("mIoU", "IoU")
        }
        first_name, first = next(iter(scores.items()))
        for key in "IoU_moving", "depth_L1":
            if key in first:
                headline[f"{first_name}/{key}"] = first[key]["avg"]
        self.report = dict(scores=scores, per_frame=first["per_frame"])
        if "reconstruction" in first:
            self.report["reconstruction"] = first["reconstruction"]
            headline["reconstruction/mIoU"] = first["reconstruction"]["mIoU"]
        if "L2" in first:
            self.report["ego_l2"] = first["L2"]["uniad"]
            headline["ego/L2"] = first["L2"]["uniad"]["avg"]
        self.report["per_scene"] = dump_scene_counts(counts, chain(*windows.values()))
        return {key: np.nan if value is None else value for key, value in headline.items()}

    def _compute_terms(self, sample: Mapping[str, Any]) -> Sums:
        def read_pair(name: str, predicted: Any) -> list[NDArray]:
            return [sample[f"gt_{name}"].cpu().numpy(), predicted.cpu().numpy()]

        meta, forecast = self.dataset_meta, Forecast.from_sample(sample)
        truth, prediction = read_pair("future", forecast.future)
        classes = len(meta["classes"])
        terms: Sums = dict(windows=1)
        terms["future"] = count_voxels_by_range(
            truth, prediction, classes, self.ranges, sample.get("gt_observed")
        )
        if "gt_stationary_boxes" in sample:
            terms["motion"] = count_motion(truth, prediction, sample, meta)
            terms["windows_with_boxes"] = 1
        if forecast.past is not None:
            true_past, decoded_past = read_pair("past", forecast.past)
            terms["past"] = count_voxels(true_past, decoded_past, classes).sum(0)
        if forecast.probabilities is not None:
            is_counted = (truth != UNKNOWN_LABEL) & sample.get("gt_observed", True)
            probabilities = forecast.probabilities.cpu().numpy()[is_counted]
            terms["probabilities"] = count_probabilities(
                probabilities, truth[is_counted] != classes - 1
            )
        if self.ray_iou:
            terms["rays"] = self._count_rays(sample, truth, np.minimum(prediction, classes - 1))
        if "gt_lidar_rays" in sample:
            grid, free = Grid(**meta["grid"]), classes - 1
            terms["depth"] = count_depth_errors(
                np.minimum(prediction, free), sample["gt_lidar_rays"], grid, free
            )
        if forecast.present_from_future is not None:
            pair = read_pair("poses", forecast.present_from_future)
            paths = [poses[:, :2, 3].astype(float) for poses in pair]
            # A diverged model's path gets a large finite error, so that training can report it.
            path_error = np.nan_to_num(np.linalg.norm(paths[0] - paths[1], axis=1), nan=1e4).clip(
                max=1e4
            )
            terms["path_error"] = (path_error / PATH_ERROR_UNIT).round().astype(np.int64)
            if "gt_footprints" in sample:
                true_hits, hits = (
                    planning.detect_collisions(path, sample["gt_footprints"], meta["lidar"])
                    for path in paths
                )
                terms["collisions"] = (hits & ~true_hits).astype(np.int64)
        return terms

    def _count_rays(self, sample: Mapping[str, Any], truth: NDArray, prediction: NDArray) -> Counts:
        grid, classes = Grid(**self.dataset_meta["grid"]), len(self.dataset_meta["classes"])
        cached_returns, self.true_returns, counts = self.true_returns, {}, []
        for step, positions in enumerate(sample["gt_lidar_positions"]):
            origins = rays.choose_origins(positions, grid)
            index = sample["frame"] + min(step + 1, sample["unbroken"][1])
            frame = sample.get("source"), sample["scene"], index
            true_returns = cached_returns.get(frame) or rays.cast_rays(
                truth[step], origins, grid, classes - 1
            )
            predicted = rays.cast_rays(prediction[step], origins, grid, classes - 1)
            self.true_returns[frame] = true_returns
            counts.append(rays.count_rays(true_returns, predicted, classes))
        return np.stack(counts)


def _add_terms(sums: Sums, terms: Sums) -> None:
    sums.update({key: sums.get(key, 0) + term for key, term in terms.items()})
