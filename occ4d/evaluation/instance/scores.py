"""Instance protocols: from overlaps to per-window statistics, and from those to per-scene counts.

Shapes use P for predictions, G for labels, T for the present and future frames and B for ranges.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ4d.evaluation.instance.average_precision import Ranking, pool_rankings
from occ4d.evaluation.instance.overlaps import (
    Floats,
    Overlap,
    compute_overlaps,
    compute_shape_consistency,
)
from occ4d.evaluation.instance.scene_counts import Cam4DOccCounts, LighTROccCounts, compute_ratio
from occ4d.evaluation.ranges import SINGLE_RANGE, Ranges
from occ4d.evaluation.scene_counts import Window, describe_windows
from occ4d.instances import Instances, Masks

AP_IOUS = (0.1, 0.2, 0.3)
VPQ_IOU = 0.2
CENTRE_METRES = 1.0
FOREGROUND_SCORE = 0.5


@dataclass(frozen=True)
class WindowStatistics:
    """The values that the scores need from one window.

    Attributes:
        voxels: (T, B, 2) intersection and union of the merged foregrounds.
        masks: each frame's predictions, matched by mask.
        queries, centres: the foreground queries and the present predictions, matched by centre.
        vpq: NaN for a window with no objects.
        tsc: the shape consistency of each predicted instance for which it is defined.
    """

    voxels: NDArray[np.int64]
    masks: list[Ranking]
    queries: Ranking
    centres: Ranking
    vpq: float
    tsc: Floats
    bbox_aware: bool


def compute_window_statistics(
    prediction: Instances,
    truth: Instances,
    grid_shape: tuple[int, int, int],
    queries: dict[str, Any] | None = None,
    boxed: Masks | None = None,
    ranges: Ranges = SINGLE_RANGE,
) -> WindowStatistics:
    """Score one window. `truth` and `boxed` may have earlier frames than the prediction's T."""
    frames = compute_overlaps(prediction.masks, truth.masks, boxed, ranges)
    targets = truth.centres[frames[0].labelled, -len(frames)]
    active = prediction.masks.counts[:, 0] > 0
    ranked = centres = _rank_by_centre(
        prediction.scores[active], prediction.centres[active, 0], targets
    )
    if queries is not None:
        scores, points = np.asarray(queries["scores"]), np.asarray(queries["centres"])
        foreground = scores > FOREGROUND_SCORE
        ranked = _rank_by_centre(scores[foreground], points[foreground], targets)
    return WindowStatistics(
        voxels=np.array([frame.voxels for frame in frames]),
        masks=[_rank_by_mask(prediction.scores, frame) for frame in frames],
        queries=ranked,
        centres=centres,
        vpq=compute_video_panoptic_quality(frames),
        tsc=compute_shape_consistency(prediction.masks, grid_shape),
        bbox_aware=boxed is not None,
    )


def match_greedily(allowed: NDArray[np.bool_], *priorities: NDArray[Any]) -> NDArray[np.int64]:
    """Match the (P, G) `allowed` pairs one to one. Return each prediction's label index, or -1.

    Pairs are selected in descending order of the first of `priorities`. Later ones break ties.
    """
    rows, columns = allowed.nonzero()
    order = np.lexsort(
        [-np.broadcast_to(m, allowed.shape)[rows, columns] for m in priorities[::-1]]
    )
    labels, matched_columns = [-1] * len(allowed), set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if labels[row] < 0 and column not in matched_columns:
            labels[row] = column
            matched_columns.add(column)
    return np.array(labels, np.int64)


def compute_video_panoptic_quality(frames: Sequence[Overlap]) -> float:
    """Return the VPQ of a window, from 0 to 1, or NaN if it has no objects."""
    # The IoU over all frames distinguishes objects that coincide in one frame.
    total_iou = np.sum([frame.iou for frame in frames], axis=0)
    last_match = np.full(total_iou.shape[1], -1)
    quality, masks = 0.0, 0
    for frame in frames:
        matches = match_greedily(frame.iou > VPQ_IOU, frame.iou, total_iou)
        rows = np.flatnonzero(matches >= 0)
        labels = matches[rows]
        kept = (last_match[labels] < 0) | (last_match[labels] == rows)
        last_match[labels] = rows
        quality += float(frame.iou[rows, labels][kept].sum())
        masks += int(frame.predicted.sum() + frame.labelled.sum())
    return 2 * quality / masks if masks else math.nan  # TP + FP/2 + FN/2 is half of all masks


def _rank_by_mask(scores: NDArray[np.float32], frame: Overlap) -> Ranking:
    scores, iou = scores[frame.predicted], frame.iou[frame.predicted]
    hits = [match_greedily(iou > threshold, scores[:, None], iou) >= 0 for threshold in AP_IOUS]
    return Ranking(scores, np.stack(hits, axis=1), int(frame.labelled.sum()))


def _rank_by_centre(scores: NDArray[Any], centres: NDArray[Any], targets: NDArray[Any]) -> Ranking:
    distance = np.linalg.norm(centres[:, None] - targets, axis=-1)
    hits = match_greedily(distance <= CENTRE_METRES, scores[:, None], -distance) >= 0
    return Ranking(scores, hits[:, None], len(targets))


def build_instance_counts(
    results: Sequence[tuple[Window, WindowStatistics]], horizons: list[str], ranges: list[str]
) -> tuple[LighTROccCounts, Cam4DOccCounts]:
    """Sum the windows' statistics by scene. `horizons` names the future frames."""
    ordered = sorted(results, key=lambda result: result[0].scene)
    scenes = [
        [statistics for _, statistics in group]
        for _, group in groupby(ordered, lambda result: result[0].scene)
    ]
    step_count, range_count = 1 + len(horizons), len(ranges)
    voxels = [np.array([window.voxels for window in scene]) for scene in scenes]
    common = describe_windows([window for window, _ in results])
    common |= dict(horizons=horizons, ranges=ranges)
    rankings = [
        pool_rankings([window.masks[step] for window in scene])
        for scene in scenes
        for step in range(step_count)
    ]
    masks = pool_rankings([_build_empty_ranking(len(AP_IOUS)), *rankings])
    scene_queries = [pool_rankings([window.queries for window in scene]) for scene in scenes]
    queries = pool_rankings([_build_empty_ranking(1), *scene_queries])
    centres = [pool_rankings([window.centres for window in scene]) for scene in scenes]

    def stack_scenes(values: Sequence[Any], *shape: int, dtype: type = np.int64) -> NDArray:
        return np.array(values, dtype).reshape(len(scenes), *shape)

    lightrocc = LighTROccCounts(
        **common,
        iou=stack_scenes(
            [_sum_window_ious(scene) for scene in voxels],
            step_count + 1,
            range_count + 1,
            2,
            dtype=float,
        ),
        confidences=masks.scores,
        hits=masks.hits,
        prediction_counts=stack_scenes([len(r.scores) for r in rankings], step_count),
        label_counts=stack_scenes([ranking.labels for ranking in rankings], step_count),
        query_confidences=queries.scores,
        query_hits=queries.hits,
        query_counts=stack_scenes([len(ranking.scores) for ranking in scene_queries]),
        recall=stack_scenes([(ranking.hits.sum(), ranking.labels) for ranking in centres], 2),
        tsc=stack_scenes(
            [_sum_defined(np.concatenate([w.tsc for w in scene])) for scene in scenes],
            2,
            dtype=float,
        ),
    )
    cam4docc = Cam4DOccCounts(
        **common,
        voxels=stack_scenes([scene.sum(0) for scene in voxels], step_count, range_count, 2),
        vpq=stack_scenes(
            [_sum_defined(np.array([w.vpq for w in scene])) for scene in scenes], 2, dtype=float
        ),
    )
    return lightrocc, cam4docc


def _build_empty_ranking(criterion_count: int) -> Ranking:
    return Ranking(np.empty(0, np.float32), np.empty((0, criterion_count), bool), 0)


def _sum_window_ious(voxels: NDArray[np.int64]) -> Floats:
    """Reduce a scene's (windows, T, B, 2) counts to its entry of `LighTROccCounts.iou`."""
    voxels = np.concatenate([voxels, voxels[:, 1:].sum(1, keepdims=True)], axis=1)
    voxels = np.concatenate([voxels, voxels.sum(2, keepdims=True)], axis=2)
    return np.apply_along_axis(_sum_defined, 0, compute_ratio(voxels)).transpose(1, 2, 0)


def _sum_defined(values: Floats) -> Floats:
    """Return the sum and count of the values that are not NaN. Their order has no effect."""
    defined = values[~np.isnan(values)]
    return np.array([math.fsum(defined), len(defined)])
