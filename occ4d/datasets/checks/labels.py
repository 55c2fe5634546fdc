"""The LighTROcc paper's checks of instance labels, as defined in docs/reference/labels.md."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from occ4d.datasets.camera_dataset import NuScenesCameraDataset
from occ4d.datasets.checks.label_geometry import compute_free_space, compute_surface_distances
from occ4d.datasets.labels.observed import gather_points, read_sweep
from occ4d.datasets.readers.nuscenes import SensorScene
from occ4d.datasets.readers.nuscenes_index import LIDAR
from occ4d.fileio.text_tables import format_table
from occ4d.instances import Masks
from occ4d.ops.masks import fill_boxes
from occ4d.structures import Layout

DISTANCES = ("0-10", "10-20", "20-30", "30-40", "40-50", "50+")  # metres
LEVELS = ("1", "2", "3", "4")
BIN_SIZE, BIN_COUNT = 0.001, 20_000  # of the histogram of surface distances, in metres

Window = tuple[SensorScene, slice, Layout]


def _build_density_report(overall: Any, by_distance: Any, by_visibility: Any) -> dict[str, Any]:
    return dict(
        all=overall,
        distance=dict(zip(DISTANCES, by_distance, strict=True)),
        visibility=dict(zip(LEVELS, by_visibility, strict=True)),
    )


PAPER = dict(  # Tables 5 and 6
    density=dict(
        before=_build_density_report(
            17.62, (28.07, 23.39, 17.63, 13.95, 11.55, 8.11), (11.63, 14.54, 16.94, 21.94)
        ),
        after=_build_density_report(
            71.51, (74.06, 72.73, 71.59, 70.79, 69.97, 68.90), (69.19, 70.24, 71.15, 73.24)
        ),
    ),
    surface_distance=dict(mean=0.20, p90=0.38),
    free_space=dict(after=2.4),
)


def check_labels(dataset: NuScenesCameraDataset) -> dict[str, Any]:
    """Measure the labels of each window's present frame. A metric that doesn't apply is None.

    Returns:
        `density` (`before` and `after` supplementation) and `free_space` (those, and the `added`
        voxels) in percent; `surface_distance` in metres; `ms` to build a window's labels; and
        what was measured: `data`, `labels`, and the counts of `windows`, `boxes` and `sweeps`.
    """
    # Warm up until the first object compiles the kernels, then clear the point cache for timing.
    any(dataset.labels(*window).masks.counts.any() for window in _iter_windows(dataset))
    gather_points.cache_clear()
    statistics, ms = _LabelStatistics(dataset), []
    for window in tqdm(_iter_windows(dataset), "Checking labels", len(dataset), unit="window"):
        start = time.perf_counter()
        instances = dataset.labels(*window)
        ms.append(1000 * (time.perf_counter() - start))
        statistics.add(window, instances.masks)
    data = dataset.describe()
    measured = dict(labels=data.pop("labels"), data=data, windows=len(ms))
    return (
        measured
        | statistics.compute_metrics()
        | dict(ms=dict(median=float(np.median(ms)), max=max(ms)))
    )


def _iter_windows(dataset: NuScenesCameraDataset) -> Iterator[Window]:
    for record in map(dataset.get_data_info, range(len(dataset))):
        yield record["drive"], record["frames"], record["layout"]


class _LabelStatistics:
    """Sums over windows, in arrays of fixed size."""

    def __init__(self, dataset: NuScenesCameraDataset) -> None:
        self.labels, self.boxes, self.sweeps = dataset.labels, 0, 0
        # Voxels of the boxes, and those labelled before and after. Level 0 is unannotated.
        self.box_voxel_counts = np.zeros((3, len(DISTANCES), 1 + len(LEVELS)), np.int64)
        self.free = np.zeros(
            (2, 2), np.int64
        )  # [in free space, total] by [before, after] supplementation
        self.distance_histogram = np.zeros(BIN_COUNT + 1, np.int64)

    def add(self, window: Window, after: Masks) -> None:
        scene, frames, layout = window
        grid, present, shapes = layout.grid, layout.history - 1, self.labels.shapes
        tracks, before = self.labels.observe(*window)
        boxes = fill_boxes(
            grid, tracks.poses[:, [present]], tracks.sizes, tracks.exists[:, [present]]
        )
        free = None
        # A recording has no sweeps.
        if (
            LIDAR in scene.channels
            and Path(sweep := scene.get_files(LIDAR)[frames][present]).exists()
        ):
            free = compute_free_space(grid, read_sweep(sweep)[:, :3])
            self.sweeps += 1
        for n in np.flatnonzero(tracks.exists[:, present]).tolist():
            self.boxes += 1
            box, stages = (
                boxes.get_voxels(n, 0),
                (before.get_voxels(n, present), after.get_voxels(n, present)),
            )
            ring = min(int(np.hypot(*tracks.centres[n, present, :2]) // 10), len(DISTANCES) - 1)
            inside = [np.isin(box, voxels).sum() for voxels in stages]
            self.box_voxel_counts[:, ring, tracks.visibility[n, present]] += np.array(
                [len(box), *inside]
            )
            if free is not None:
                self.free += np.transpose([(free[voxels].sum(), len(voxels)) for voxels in stages])
            if shapes:
                pose, size = tracks.poses[n, present], tracks.sizes[n]
                local = (grid.compute_voxel_centres(stages[0]) - pose[:3, 3]) @ pose[:3, :3]
                volume = shapes.volumes[shapes.choose(tracks.classes[n], size)]
                steps = np.rint(compute_surface_distances(local, volume, size) / BIN_SIZE)
                np.add.at(self.distance_histogram, steps.clip(max=BIN_COUNT).astype(np.int64), 1)

    def compute_metrics(self) -> dict[str, Any]:
        def compute_density(stage: int) -> dict[str, Any]:
            counts = self.box_voxel_counts[[stage, 0]]
            rings, levels = counts.sum(2).T, counts.sum(1).T[1:]
            return _build_density_report(
                _compute_percentage(rings.sum(0)),
                map(_compute_percentage, rings),
                map(_compute_percentage, levels),
            )

        shapes, (before, after), surface = self.labels.shapes, self.free.T, None
        if count := self.distance_histogram.sum():
            mean = np.average(np.arange(BIN_COUNT + 1), weights=self.distance_histogram)
            p90 = self.distance_histogram.cumsum().searchsorted(0.9 * count)
            surface = dict(mean=float(mean * BIN_SIZE), p90=float(p90 * BIN_SIZE))
        free = dict(
            before=_compute_percentage(before),
            after=_compute_percentage(after) if shapes else None,
            added=_compute_percentage(after - before),
        )
        return dict(
            boxes=self.boxes,
            sweeps=self.sweeps,
            density=dict(before=compute_density(1), after=compute_density(2) if shapes else None),
            surface_distance=surface,
            free_space=free if self.sweeps else None,
        )


def _compute_percentage(ratio: NDArray) -> float | None:
    numerator, denominator = ratio.tolist()
    return 100 * numerator / denominator if denominator else None


def format_label_table(report: Mapping[str, Any]) -> str:
    """Format a report of `check_labels` as text, next to the paper's values."""

    def build_row(title: str, *paths: tuple[str, ...]) -> list[str]:
        return [
            title,
            *(_format_metric(source, path) for source in (report, PAPER) for path in paths),
        ]

    def build_density_row(title: str, *keys: str) -> list[str]:
        return build_row(title, ("density", "before", *keys), ("density", "after", *keys))

    density_rows = [
        ["Density (%)", "before", "after", "before*", "after*"],
        build_density_row("  all", "all"),
        *(build_density_row(f"  {name} m", "distance", name) for name in DISTANCES),
        *(build_density_row(f"  visibility {name}", "visibility", name) for name in LEVELS),
    ]
    distance_rows = [
        ["Distance to the shape (m)", "ours", "paper*"],
        build_row("  mean", ("surface_distance", "mean")),
        build_row("  P90", ("surface_distance", "p90")),
    ]
    free_space_rows = [
        ["In free space (%)", "ours", "paper*"],
        *(build_row(f"  {name}", ("free_space", name)) for name in ("before", "after", "added")),
    ]
    tables = [
        format_table(rows, min_widths=[26, 7, 7, 7, 7])
        for rows in (density_rows, distance_rows, free_space_rows)
    ]
    data, labels, ms = report["data"], report["labels"], report["ms"]
    shapes = labels["shapes"]["name"] if labels["shapes"] else "none"
    lines = [
        f"{data['dataset']}{' (synthetic)' if data['synthetic'] else ''}, split {data['split']}: "
        f"{report['windows']} windows, {report['boxes']} boxes, {report['sweeps']} sweeps",
        f"source {labels['source']}, filter {labels['filter']}, shapes {shapes}",
        f"classes {', '.join(labels['classes'])}",
        "",
        "\n\n".join(tables),
        "",
        f"A window's labels take {ms['median']:.1f} ms (median), and at most {ms['max']:.1f} ms.",
        "Before and after refer to supplementation.",
        "* Quoted from the LighTROcc paper (Tables 5 and 6): nuScenes-Occupancy, with its meshes.",
    ]
    return "\n".join(lines)


def _format_metric(source: Any, path: tuple[str, ...]) -> str:
    for key in path:
        source = (source or {}).get(key)
    return "-" if source is None else f"{source:.2f}"
