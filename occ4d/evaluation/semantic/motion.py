"""Bird's-eye scores of moving objects. docs/reference/protocols.md defines them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ4d.evaluation.iou import Counts, Fractions, divide_counts
from occ4d.evaluation.protocols import Protocol, as_percent
from occ4d.geometry.grid import Grid
from occ4d.ops.cpu import helper
from occ4d.structures import UNKNOWN_LABEL

KEPT_RADIUS = 8.0  # metres around a vehicle's true centre
KEPT_AREA = 1.6  # m² of vehicle cells within that radius
_MOVABLE, _VEHICLE = 1, 2  # bit flags of a label


def count_motion(
    truth: NDArray, prediction: NDArray, sample: Mapping[str, Any], meta: Mapping[str, Any]
) -> Counts:
    """Return (F, 4) counts of (F, X, Y, Z) labels: the cells in the intersection and the union of
    moving objects, and the vehicles kept and present.
    """
    grid = Grid(**meta["grid"])
    axes = [grid.origin[n] + (np.arange(grid.shape[n]) + 0.5) * grid.voxel_size for n in (0, 1)]
    is_counted = np.ones(truth.shape[:3], bool)
    _exclude_boxes(sample["gt_stationary_boxes"], *axes, grid.voxel_size, is_counted)

    flags = np.zeros(UNKNOWN_LABEL + 1, np.uint8)
    flags[np.flatnonzero(np.isin(meta["classes"], meta["movable"]))] = _MOVABLE
    flags[sample["gt_vehicle_labels"]] |= _VEHICLE
    if "gt_observed" in sample:
        truth = np.where(sample["gt_observed"], truth, np.uint8(UNKNOWN_LABEL))
    columns = np.zeros((2, is_counted.size), np.uint8)
    grids = (
        np.ascontiguousarray(g, np.uint8).reshape(-1, g.shape[-1]) for g in (truth, prediction)
    )
    _project_flags(*grids, flags, columns)
    true_flags, predicted_flags = columns.reshape(2, *is_counted.shape) * is_counted

    counts = np.zeros((len(truth), 4), np.int64)
    for column, cells in enumerate([true_flags & predicted_flags, true_flags | predicted_flags]):
        counts[:, column] = [np.count_nonzero(frame) for frame in cells]
    min_cell_count = max(round(KEPT_AREA / grid.voxel_size**2), 1)
    vehicles = sample["gt_moving_vehicles"]
    for step in np.unique(vehicles[:, 0]).astype(int):
        centres = vehicles[vehicles[:, 0] == step, 1:]
        cells = np.flatnonzero(predicted_flags[step] > _MOVABLE)
        x, y = axes[0][cells // grid.shape[1]], axes[1][cells % grid.shape[1]]
        is_near = np.hypot(x - centres[:, :1], y - centres[:, 1:]) < KEPT_RADIUS
        counts[step, 2:] = (is_near.sum(1) >= min_cell_count).sum(), len(centres)
    return counts


def compute_motion_scores(counts: Counts, protocol: Protocol, labels: list[str]) -> dict[str, Any]:
    """Reduce summed `count_motion` counts to percentages. `labels` name the horizons and `avg`."""
    iou = protocol.score_by_horizon(counts[:, :2], _divide_pairs)
    last_counts = counts[max(map(max, protocol.groups)) - 1, 2:]
    return dict(
        IoU_moving=dict(zip(labels, as_percent(iou), strict=True)),
        vehicles_kept=as_percent(_divide_pairs(last_counts[None]))[0],
        moving_vehicles=int(last_counts[1]),
    )


def _divide_pairs(pairs: Counts) -> Fractions:
    """Return the (...) ratios of (..., 2) counts; NaN for 0 / 0."""
    return np.asarray(divide_counts(pairs[..., 0], pairs[..., 1]))


@helper
def _project_flags(truth: NDArray, prediction: NDArray, flags: NDArray, columns: NDArray) -> None:
    """Fill (2, N) `columns` with the combined `flags` of (N, Z) labels whose truth is known."""
    for column in range(len(truth)):
        true_flags, predicted_flags = 0, 0
        for layer in range(truth.shape[1]):
            if truth[column, layer] != UNKNOWN_LABEL:
                true_flags |= flags[truth[column, layer]]
                predicted_flags |= flags[prediction[column, layer]]
        columns[0, column], columns[1, column] = true_flags, predicted_flags


@helper
def _exclude_boxes(
    boxes: NDArray, xs: NDArray, ys: NDArray, margin: float, is_counted: NDArray
) -> None:
    """Clear the cells of (F, X, Y) `is_counted` whose centres lie within `margin` of a box."""
    for step, x, y, heading, length, width in boxes:
        # Part of the definition: for a box smaller than 1.4 margins, it cuts the margin's corners.
        radius = max(length, width) + margin
        cos, sin = np.cos(heading), np.sin(heading)
        for row in range(np.searchsorted(xs, x - radius), np.searchsorted(xs, x + radius)):
            for column in range(np.searchsorted(ys, y - radius), np.searchsorted(ys, y + radius)):
                dx, dy = xs[row] - x, ys[column] - y
                if (
                    abs(dx * cos + dy * sin) <= length / 2 + margin
                    and abs(dy * cos - dx * sin) <= width / 2 + margin
                ):
                    is_counted[int(step), row, column] = False
