"""The scores of point cloud forecasting: depth error along a scan's rays, and Chamfer distance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from occ4d.evaluation.iou import Counts, Fractions
from occ4d.evaluation.protocols import Protocol
from occ4d.geometry.grid import Grid
from occ4d.ops.traversal import find_first_hits

UNIT = 1e-6  # of the sums, which are integers so that their order can't change a score
SCORES = ("depth_L1", "depth_AbsRel", "chamfer")  # in metres, percent and square metres


def count_depth_errors(prediction: NDArray, rays: NDArray, grid: Grid, free: int) -> Counts:
    """Return (F, 4) sums in `UNIT`: each frame's `SCORES` and 1, or zeros if it has no ray.

    Args:
        prediction: (F, X, Y, Z) labels without unknown ones.
        rays: (R, 7) the future step, and in that step's frame a ray's origin and its point.
    """
    sums = np.zeros((len(prediction), len(SCORES) + 1))
    for step, labels in enumerate(prediction):
        origins, points = np.split(rays[rays[:, 0] == step, 1:].astype(float), 2, axis=1)
        is_scored = grid.contains(points) & (points != origins).any(1)
        if is_scored.any():
            sums[step] = *_score_scan(labels, origins[0], points[is_scored], grid, free), 1
    return (sums / UNIT).round().astype(np.int64)


def _score_scan(
    labels: NDArray, origin: NDArray, points: NDArray, grid: Grid, free: int
) -> tuple[float, float, float]:
    depths = np.linalg.norm(points - origin, axis=1)
    directions = (points - origin) / depths[:, None]
    (predicted_depths,) = find_first_hits(labels, origin[None], directions, grid, free)[1]
    errors = abs(predicted_depths - depths)
    predicted_points = origin + directions * predicted_depths[:, None]
    squared_distances = [
        KDTree(targets, balanced_tree=False).query(queries)[0] ** 2
        for queries, targets in [(points, predicted_points), (predicted_points, points)]
    ]
    return errors.mean(), 100 * (errors / depths).mean(), float(np.mean(squared_distances))


def compute_depth_scores(sums: Counts, protocol: Protocol, spans: Sequence[str]) -> dict[str, Any]:
    """Return each of `SCORES` by span, from the sum of `count_depth_errors` over windows."""

    def average(pools: Counts) -> Fractions:
        return pools[..., :-1] / np.where(pools[..., -1:] > 0, pools[..., -1:], np.nan)

    return {
        name: {s: None if np.isnan(v) else float(v) for s, v in zip(spans, values, strict=True)}
        for name, values in zip(SCORES, protocol.score_by_horizon(sums, average).T, strict=True)
    }
