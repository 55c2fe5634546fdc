"""Reduce the per-scene sums to the scores of one protocol."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from occ4d.evaluation.iou import Counts, Fractions, average_defined, compute_class_iou
from occ4d.evaluation.protocols import PROTOCOLS, Protocol, as_percent
from occ4d.evaluation.scene_counts import Window, describe_windows
from occ4d.evaluation.semantic.calibration import compute_calibration
from occ4d.evaluation.semantic.depth import compute_depth_scores
from occ4d.evaluation.semantic.motion import compute_motion_scores
from occ4d.evaluation.semantic.planning import aggregate_by_convention
from occ4d.evaluation.semantic.rays import TOLERANCES
from occ4d.evaluation.semantic.scene_counts import SemanticCounts

# Totals over windows. All are integers, so that the order of summation can't change a score:
# `windows`, `future` (F, ranges, 3, C), and optionally `past` (3, C),
# `rays` (F, tolerances, 3, C), `probabilities` from `count_probabilities`, `path_error` (F,) in
# `PATH_ERROR_UNIT` and `collisions` (F,). A scene with boxes has `windows_with_boxes`, and
# `motion` from `count_motion`. One with scans has `depth` from `count_depth_errors`.
Sums = dict[str, Any]
PATH_ERROR_UNIT = 1e-9  # metres


def build_semantic_counts(
    protocol: Protocol,
    scenes: Sequence[Sums],
    windows: Sequence[Window],
    ranges: Sequence[str],
    meta: Mapping[str, Any],
) -> SemanticCounts:
    """Collect the counts of `scenes`, which are sorted by name."""
    classes = list(meta["classes"][:-1])
    return SemanticCounts(
        **describe_windows(windows),
        horizons=protocol.get_horizon_names(meta["frame_period"])[:-1],
        ranges=list(ranges),
        classes=classes,
        labelled=list(meta.get("labelled", classes)),
        movable=list(meta.get("movable", ())),
        average=protocol.average,
        absent_classes=protocol.absent_classes,
        counts=np.stack([protocol.pool_horizons(scene["future"]) for scene in scenes]),
    )


def compute_protocol_scores(
    protocol: Protocol, scenes: Sequence[Sums], scene_counts: SemanticCounts
) -> dict[str, Any]:
    """Return all scores, in percent or metres. docs/reference/protocols.md describes them."""
    keys = {key for scene in scenes for key in scene}
    total: Sums = {key: sum(scene.get(key, 0) for scene in scenes) for key in keys}
    labels, columns = [*scene_counts.horizons, "avg"], scene_counts.get_columns()

    def compute_ray_iou(counts: Counts) -> Fractions:
        by_tolerance = compute_class_iou(counts, "skipped-unless-predicted")[..., columns]
        return average_defined(by_tolerance.reshape(*by_tolerance.shape[:-2], -1))

    def score_horizons(score: Any, counts: Counts) -> dict[str, float | None]:
        return dict(zip(labels, as_percent(protocol.score_by_horizon(counts, score)), strict=True))

    headline = {name: partial(scene_counts.compute_metric, metric=name) for name in ("mIoU", "IoU")}
    frame_counts = total["future"].sum(1)
    scores = dict(
        windows=total["windows"],
        scenes=len(scenes),
        **scene_counts.compute_total_scores(),
        interval=scene_counts.compute_intervals(list(headline), "avg"),
        per_frame={name: as_percent(score(frame_counts)) for name, score in headline.items()},
    )
    # A custom protocol may reuse the name of a built-in one.
    if protocol != PROTOCOLS.get(protocol.name):
        scores["definition"] = json.loads(json.dumps(asdict(protocol)))
    if "motion" in total:
        scores |= compute_motion_scores(total["motion"], protocol, labels)
        scores["windows_with_boxes"] = total["windows_with_boxes"]
    if "depth" in total:
        scores |= compute_depth_scores(total["depth"], protocol, labels)
    if "past" in total:
        values = as_percent(np.array([score(total["past"]) for score in headline.values()]))
        scores["reconstruction"] = dict(zip(headline, values, strict=True))
    if "probabilities" in total:
        scores["calibration"] = compute_calibration(total["probabilities"])
    if "rays" in total:
        scores["RayIoU"] = score_horizons(compute_ray_iou, total["rays"])
        for index, metres in enumerate(TOLERANCES):
            scores[f"RayIoU@{metres:g}m"] = score_horizons(
                compute_ray_iou, total["rays"][:, [index]]
            )
    for name, key, unit in ("L2", "path_error", PATH_ERROR_UNIT), ("collision", "collisions", 100):
        if key in total:
            scores[name] = aggregate_by_convention(
                unit * total[key] / total["windows"], protocol, labels
            )
    return scores
