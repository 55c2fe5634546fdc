"""Overlaps of sparse masks: predictions with labels, and a shape with that of its next frame.

Shapes use P for predictions, G for labels and T for frames.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ4d.evaluation.ranges import SINGLE_RANGE, Ranges
from occ4d.instances import Masks, Voxels
from occ4d.ops.cpu import helper, inlined

# Run-length encoding: consecutive voxels as start << 32 | stop, ascending. A vertical column of an
# object is one run, so merging runs is several times faster than merging voxels.
Runs = NDArray[np.int64]
Floats = NDArray[np.float64]
_STOP_MASK = 0xFFFFFFFF
# Principal axes are ambiguous if the ratio of their variances is at least this.
_EQUAL_VARIANCE_RATIO = 0.9


@dataclass(frozen=True)
class Overlap:
    """The overlap of predictions and labels in one frame.

    Attributes:
        iou: (P, G); 0 where either is absent.
        predicted, labelled: (P,) and (G,), true for the masks that have a voxel to score.
        voxels: (ranges, 2) intersection and union of the two merged foregrounds.
    """

    iou: Floats
    predicted: NDArray[np.bool_]
    labelled: NDArray[np.bool_]
    voxels: NDArray[np.int64]


def compute_overlaps(
    prediction: Masks, truth: Masks, boxed: Masks | None = None, ranges: Ranges = SINGLE_RANGE
) -> list[Overlap]:
    """Compare each of the prediction's T frames with the last T of `truth` and `boxed`.

    Predicted voxels that are in `boxed` but in no label are ignored.
    """
    results = []
    for frame in range(-prediction.counts.shape[1], 0):
        (runs, edges), (labels, label_edges) = (
            _encode_frame_runs(prediction, frame),
            _encode_frame_runs(truth, frame),
        )
        merged, foreground = _merge_runs(runs), _merge_runs(labels)
        sizes, label_sizes = prediction.counts[:, frame], truth.counts[:, frame]
        label_counts = _count_run_voxels(ranges, foreground)
        union = _count_run_voxels(ranges, merged, foreground)
        intersection = _count_run_voxels(ranges, merged) + label_counts - union
        if boxed is not None:
            covered = _merge_runs(np.concatenate([foreground, _encode_frame_runs(boxed, frame)[0]]))
            uncovered = _count_run_voxels(ranges, merged, covered) - _count_run_voxels(
                ranges, covered
            )
            union = label_counts + uncovered
            regions = np.concatenate([foreground, covered])
            inside = _count_pairwise_intersections(
                runs, edges, regions, np.array([0, len(foreground), len(regions)])
            )
            sizes = sizes - (inside[:, 1] - inside[:, 0])
        intersections = _count_pairwise_intersections(runs, edges, labels, label_edges)
        iou = intersections / np.maximum(sizes[:, None] + label_sizes - intersections, 1)
        results.append(Overlap(iou, sizes > 0, label_sizes > 0, np.stack([intersection, union], 1)))
    return results


def compute_shape_consistency(masks: Masks, grid_shape: tuple[int, int, int]) -> Floats:
    """Return the TSC, from 0 to 1, of each instance that exists in two consecutive frames."""
    paired = (masks.counts[:, :-1] > 0) & (masks.counts[:, 1:] > 0)
    instances, frames = paired.nonzero()
    pairs = (instances * masks.counts.shape[1] + frames)[:, None] + np.arange(2)
    edges = np.append(masks.starts, len(masks.voxels))
    columns, column_edges = _encode_columns(masks.voxels, edges, *grid_shape[1:])
    covariance, skew = _compute_moments(columns, column_edges)
    axes = _compute_principal_axes(covariance[pairs], skew[pairs])
    ious = np.zeros(paired.shape)
    ious[paired] = _compute_aligned_ious(columns, column_edges, pairs, axes)
    steps = paired.sum(1)
    return ious.sum(1)[steps > 0] / steps[steps > 0]


def _compute_principal_axes(covariance: Floats, skew: Floats) -> Floats:
    """Return the (K, 2, 3, 3) principal axes, as columns, of K pairs of shapes.

    PCA determines neither the signs of the axes nor the directions among equal variances. The
    second shape gets the axes nearest to those of the first, which is a Procrustes problem within
    each group of equal variances.
    """
    variances, axes = np.linalg.eigh(covariance)
    distinct = (variances[..., :-1] < _EQUAL_VARIANCE_RATIO * variances[..., 1:] - 1e-9).all(1)
    group = np.pad(distinct.cumsum(1), ((0, 0), (1, 0)))
    axis_skew = np.einsum("kpi,kpij->kpj", skew, axes)
    similarity = axes[:, 1].swapaxes(1, 2) @ axes[:, 0]
    # After a 90° rotation neither sign is nearer, so the skewness breaks the tie.
    similarity += 1e-3 * axis_skew[:, 1, :, None] * axis_skew[:, 0, None, :] + 1e-12 * np.eye(3)
    left, _, right = np.linalg.svd(similarity * (group[:, :, None] == group[:, None, :]))
    axes[:, 1] = axes[:, 1] @ left @ right
    return axes


def _encode_frame_runs(masks: Masks, frame: int) -> tuple[Runs, NDArray[np.int64]]:
    """Return the concatenated runs of all masks in `frame`, and the masks' (N + 1,) offsets."""
    return _encode_runs(masks.voxels, masks.starts[:, frame].copy(), masks.counts[:, frame].copy())


def _merge_runs(runs: Runs) -> Runs:
    # Timsort exploits the fact that each mask's runs are already sorted.
    return _coalesce_runs(np.sort(runs, kind="stable"))


def _count_run_voxels(ranges: Ranges, *masks: Runs) -> NDArray[np.int64]:
    """Count the voxels of the union of `masks`, each of which is merged, in each range."""
    runs = _merge_runs(np.concatenate(masks)) if len(masks) > 1 else masks[0]
    if ranges.indices is None:
        return ((runs & _STOP_MASK) - (runs >> 32)).sum(keepdims=True)
    return _count_by_range(runs, ranges.indices, len(ranges.names))


@helper
def _count_by_range(runs: Runs, range_indices: Any, range_count: int) -> Any:
    counts = np.zeros(range_count, np.int64)
    for run in runs:
        for index in range_indices[run >> 32 : run & _STOP_MASK]:
            counts[index] += 1
    return counts


@helper
def _encode_runs(voxels: Voxels, starts: Any, counts: Any) -> Any:
    runs, edges = np.empty(counts.sum(), np.int64), np.zeros(len(counts) + 1, np.int64)
    run_count = 0
    for mask in range(len(counts)):
        start = stop = -1
        for voxel in voxels[starts[mask] : starts[mask] + counts[mask]]:
            if voxel != stop:
                start, run_count = voxel, run_count + 1
            stop = voxel + 1
            runs[max(run_count - 1, 0)] = start << 32 | stop
        edges[mask + 1] = run_count
    return runs[:run_count], edges


@helper
def _coalesce_runs(runs: Runs) -> Runs:
    """Merge overlapping sorted runs in place."""
    run_count, start, stop = 0, -1, -1
    for run in runs:
        if run >> 32 > stop:
            start, run_count = run >> 32, run_count + 1
        stop = max(stop, run & _STOP_MASK)
        runs[run_count - 1] = start << 32 | stop
    return runs[:run_count]


@helper
def _count_intersection(a: Runs, b: Runs) -> int:
    """Count the voxels that are in both `a` and `b`."""
    if (
        len(a) == 0
        or len(b) == 0
        or a[0] >> 32 >= b[-1] & _STOP_MASK
        or b[0] >> 32 >= a[-1] & _STOP_MASK
    ):
        return 0
    i, j = max(np.searchsorted(a, b[0]) - 1, 0), max(np.searchsorted(b, a[0]) - 1, 0)
    total = 0
    while i < len(a) and j < len(b):
        a_stop, b_stop = a[i] & _STOP_MASK, b[j] & _STOP_MASK
        total += max(min(a_stop, b_stop) - (max(a[i], b[j]) >> 32), 0)
        i, j = i + (a_stop <= b_stop), j + (b_stop <= a_stop)
    return total


@helper
def _count_pairwise_intersections(a: Runs, a_edges: Any, b: Runs, b_edges: Any) -> Any:
    intersections = np.empty((len(a_edges) - 1, len(b_edges) - 1), np.int64)
    for i, j in np.ndindex(intersections.shape):
        intersections[i, j] = _count_intersection(
            a[a_edges[i] : a_edges[i + 1]], b[b_edges[j] : b_edges[j + 1]]
        )
    return intersections


@helper
def _encode_columns(voxels: Voxels, edges: Any, width: int, height: int) -> Any:
    """Return (C, 4) vertical runs (the lowest voxel's x, y, z and a length), and mask offsets."""
    columns, column_edges = np.empty((len(voxels), 4)), np.zeros_like(edges)
    run_count = 0
    for mask in range(len(edges) - 1):
        position, end = edges[mask], edges[mask + 1]
        while position < end:
            cell, z = divmod(voxels[position], height)
            count, max_count = 1, min(height - z, end - position)
            while count < max_count and voxels[position + count] == voxels[position] + count:
                count += 1
            columns[run_count, 0], columns[run_count, 1] = divmod(cell, width)
            columns[run_count, 2], columns[run_count, 3] = z, count
            position, run_count = position + count, run_count + 1
        column_edges[mask + 1] = run_count
    return columns[:run_count], column_edges


@helper
def _compute_moments(columns: Floats, edges: Any) -> Any:
    """Centre each mask in place, and return its covariance and its skewness, the mean of p |p|²."""
    covariance, skew = np.zeros((len(edges) - 1, 3, 3)), np.zeros((len(edges) - 1, 3))
    for mask in range(len(edges) - 1):
        mask_columns = columns[edges[mask] : edges[mask + 1]]
        total = x = y = z = 0.0
        for column in mask_columns:
            total += column[3]
            x, y, z = (
                x + column[3] * column[0],
                y + column[3] * column[1],
                z + column[3] * (column[2] + (column[3] - 1) / 2),
            )
        for column in mask_columns:
            column[0], column[1], column[2] = (
                column[0] - x / total,
                column[1] - y / total,
                column[2] - z / total,
            )
            p, weight = (column[0], column[1], column[2] + (column[3] - 1) / 2), column[3] / total
            column_variance = (column[3] ** 2 - 1) / 12  # the variance within the column
            for i in range(3):
                skew[mask, i] += (
                    weight * p[i] * (p[0] ** 2 + p[1] ** 2 + p[2] ** 2 + column_variance)
                )
                for j in range(3):
                    covariance[mask, i, j] += weight * p[i] * p[j]
            skew[mask, 2] += weight * 2 * p[2] * column_variance
            covariance[mask, 2, 2] += weight * column_variance
        variance = covariance[mask, 0, 0] + covariance[mask, 1, 1] + covariance[mask, 2, 2]
        for i in range(3):
            skew[mask, i] /= max(variance, 1.0) ** 1.5
    return covariance, skew


@inlined
def _project_onto_axis(column: Floats, axes: Floats, axis: int) -> float:
    return column[0] * axes[0, axis] + column[1] * axes[1, axis] + column[2] * axes[2, axis]


@helper
def _compute_aligned_ious(columns: Floats, edges: Any, pairs: Any, axes: Floats) -> Floats:
    """Return the (K,) IoU of pairs of centred masks, each voxelised along its principal axes."""
    ious = np.empty(len(pairs))
    for k in range(len(pairs)):
        half_size = np.zeros(3, np.int64)
        for side in range(2):
            rotation = axes[k, side]
            for column in columns[edges[pairs[k, side]] : edges[pairs[k, side] + 1]]:
                for axis in range(3):
                    low = _project_onto_axis(column, rotation, axis)
                    max_distance = max(abs(low), abs(low + (column[3] - 1) * rotation[2, axis]))
                    half_size[axis] = max(half_size[axis], int(max_distance) + 2)
        cells = np.zeros((2 * half_size[0], 2 * half_size[1], 2 * half_size[2]), np.uint8)
        # Round halves up despite float error: all coordinates of an even-sized box are halves.
        u0, v0, w0 = half_size[0] + 0.500001, half_size[1] + 0.500001, half_size[2] + 0.500001
        for side in range(2):
            rotation = axes[k, side]
            du, dv, dw = rotation[2, 0], rotation[2, 1], rotation[2, 2]
            for column in columns[edges[pairs[k, side]] : edges[pairs[k, side] + 1]]:
                u, v, w = (
                    u0 + _project_onto_axis(column, rotation, 0),
                    v0 + _project_onto_axis(column, rotation, 1),
                    w0 + _project_onto_axis(column, rotation, 2),
                )
                for _ in range(int(column[3])):
                    cells[np.uint32(u), np.uint32(v), np.uint32(w)] |= 1 << side
                    u, v, w = u + du, v + dv, w + dw
        intersection = union = 0
        for cell in cells.ravel():
            intersection, union = intersection + (cell == 3), union + (cell > 0)
        ious[k] = intersection / union
    return ious
