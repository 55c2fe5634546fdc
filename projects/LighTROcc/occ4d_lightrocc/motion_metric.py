"""Scores of the forecast motion, separately for moving and for static objects."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ4d.errors import Occ4dError
from occ4d.evaluation.instance.overlaps import compute_overlaps
from occ4d.evaluation.instance.scores import AP_IOUS, match_greedily
from occ4d.evaluation.window_metric import WindowMetric
from occ4d.registry import METRICS
from occ4d.structures import Forecast

MOVING_DISTANCE = 1.0  # metres between a moving object's present and final centres, exclusive


@METRICS.register_module()
class InstanceMotionMetric(WindowMetric):
    """Scores each detected object's forecast. Static objects dominate the protocols' scores.

    An object counts if it has voxels in the present and the final frame. It is detected if a
    prediction matches its present mask at AP's lowest IoU threshold. Each group reports:

    - `objects`, and `recall`, the percentage of them that is detected;
    - `IoU`, in percent, of a detected object and its prediction, averaged over the future frames;
    - `FDE`, the mean ground-plane error in metres of the displacement to the final frame.
    """

    def count_window(self, sample: Mapping[str, Any]) -> NDArray[np.float64]:
        """Return (N, 3) true distances, IoUs and errors. The last two are NaN if undetected."""
        if (prediction := Forecast.from_sample(sample).instances) is None:
            raise Occ4dError("InstanceMotionMetric needs `pred_instances` on each sample.")
        truth = sample["gt_instances"]
        present, *future = compute_overlaps(prediction.masks, truth.masks, sample.get("gt_boxed"))
        matches = match_greedily(present.iou > AP_IOUS[0], prediction.scores[:, None], present.iou)
        detections = np.flatnonzero(matches >= 0)
        objects = matches[detections]
        predicted_displacements, true_displacements = (
            (instances.centres[:, -1] - instances.centres[:, -1 - len(future)])[:, :2]
            for instances in (prediction, truth)
        )
        rows = np.full((len(truth), 3), np.nan)
        rows[:, 0] = np.linalg.norm(true_displacements, axis=-1)
        rows[objects, 1] = np.mean([frame.iou[detections, objects] for frame in future], axis=0)
        errors = predicted_displacements[detections] - true_displacements[objects]
        rows[objects, 2] = np.linalg.norm(errors, axis=-1)
        return rows[present.labelled & future[-1].labelled]

    def compute_metrics(self, results: Iterable[NDArray[np.float64]]) -> dict[str, float]:
        rows = np.concatenate([np.empty((0, 3)), *results])
        is_moving = rows[:, 0] > MOVING_DISTANCE
        groups = dict(moving=_summarise(rows[is_moving]), static=_summarise(rows[~is_moving]))
        self.report = dict(instance_motion=groups)
        return {
            f"{group}/{key}": math.nan if value is None else value
            for group, scores in groups.items()
            for key, value in scores.items()
        }


def _summarise(rows: NDArray[np.float64]) -> dict[str, float | None]:
    """Reduce rows of `count_window`. A score without any object is None."""
    detected = rows[np.isfinite(rows[:, 1])]
    # A baseline's centre is NaN once its instance is absent.
    errors = detected[np.isfinite(detected[:, 2]), 2]
    return dict(
        objects=len(rows),
        recall=100 * len(detected) / len(rows) if len(rows) else None,
        IoU=100 * float(detected[:, 1].mean()) if len(detected) else None,
        FDE=float(errors.mean()) if len(errors) else None,
    )
