"""A window's instance labels, built at load time by the rules in docs/reference/labels.md."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from occ4d.datasets.checks.limits import MAX_WINDOW_BOX_VOXELS
from occ4d.datasets.labels import observed
from occ4d.datasets.labels.shapes import ShapeSet
from occ4d.datasets.labels.tracks import (
    CLASS_OF_CATEGORY,
    Tracks,
    enter_when_visible,
    freeze_stationary_poses,
    keep_initially_visible,
    read_tracks,
)
from occ4d.datasets.readers.nuscenes import SensorScene
from occ4d.datasets.readers.nuscenes_index import LIDAR
from occ4d.errors import Occ4dError
from occ4d.geometry.grid import Grid
from occ4d.instances import Instances, Masks
from occ4d.ops.masks import add_shape_voxels, fill_boxes, resolve_overlaps
from occ4d.structures import Layout

SOURCES = ("boxes", "inflated", "occupancy", "lidar")
SPARSE_SOURCES = ("occupancy", "lidar")
FILTERS = ("all", "visible", "cam4docc", "observed")
VEHICLES = ("bicycle", "bus", "car", "construction_vehicle", "motorcycle", "trailer", "truck")


class InstanceLabels:
    """Sparse voxels for each object, in the present LiDAR frame.

    Args:
        available_classes: the classes of the data's boxes.
        source: where the voxels come from; one of `SOURCES`.
        classes: the classes to label; a subset of `available_classes`.
        filter: which of their boxes count; one of `FILTERS`.
        shapes: what supplements a sparse source: `procedural`, a directory of meshes, or None.
        bbox_aware: scoring ignores the unlabelled voxels of annotated boxes.
        occupancy_root: the nuScenes-Occupancy directory, if it is not in or next to the data root.
    """

    def __init__(
        self,
        available_classes: Collection[str] = tuple(CLASS_OF_CATEGORY.values()),
        /,
        source: str = "boxes",
        classes: Sequence[str] = VEHICLES,
        filter: str = "visible",
        shapes: str | None = None,
        bbox_aware: bool = False,
        occupancy_root: str | None = None,
    ) -> None:
        self.classes = sorted({classes} if isinstance(classes, str) else set(classes or ()))
        available_classes = observed.FILE_CLASSES if source == "occupancy" else available_classes
        for key, values, choices in (
            ("source", [source], SOURCES),
            ("filter", [filter], FILTERS),
            ("classes", self.classes or [""], sorted(set(available_classes))),
        ):
            if unknown := [value for value in values if value not in choices]:
                raise Occ4dError(f"labels.{key} can't be {unknown[0]!r}. Use {', '.join(choices)}.")
        self.source, self.filter, self.bbox_aware = source, filter, bool(bbox_aware)
        self.occupancy_root = occupancy_root
        # A full box has nothing to supplement.
        self.shapes = ShapeSet(shapes) if shapes and source in SPARSE_SOURCES else None
        if self.shapes:
            self.shapes.require(self.classes)

    def describe(self) -> dict[str, Any]:
        """Return the settings that a result records.

        Scores are comparable only if all are equal.
        """
        return dict(
            source=self.source,
            classes=self.classes,
            filter=self.filter,
            shapes=self.shapes and self.shapes.describe(),
            bbox_aware=self.bbox_aware,
        )

    def get_files(self, scene: SensorScene) -> list[str]:
        """Return the paths of the files that these labels need, in addition to the tables."""
        if self.source == "occupancy":
            return observed.get_occupancy_paths(scene, self.occupancy_root)
        return scene.get_files(LIDAR) if self.source == "lidar" else []

    def read_file(self, path: str) -> None:
        """Decode one of the label files, to check that it is readable."""
        if self.source == "occupancy":
            observed.read_occupancy(path, [observed.FILE_CLASSES[name] for name in self.classes])
        else:
            observed.read_sweep(path)

    def __call__(self, scene: SensorScene, frames: slice, layout: Layout) -> Instances:
        tracks, masks = self.observe(scene, frames, layout)
        if self.shapes:
            masks = add_shape_voxels(masks, self.build_shape_masks(tracks, layout.grid))
        centres = np.where(masks.counts[..., None] > 0, tracks.centres, np.nan).astype(np.float32)
        return Instances(tracks.ids, np.ones(len(centres), np.float32), centres, masks)

    def observe(self, scene: SensorScene, frames: slice, layout: Layout) -> tuple[Tracks, Masks]:
        """Return the boxes that pass the filter, and their voxels before supplementation."""
        grid, history = layout.grid, layout.history
        tracks = self._read_filtered_tracks(scene, frames, layout)
        _check_box_volume(scene, frames, tracks, grid)
        if self.source == "boxes":
            masks = fill_boxes(grid, tracks.poses, tracks.sizes, tracks.exists)
        elif self.source == "inflated":
            masks = _fill_inflated_boxes(tracks, grid)
        elif self.source == "lidar":
            masks = observed.build_lidar_masks(scene, tracks, grid)
        else:
            poses = _get_present_from_world(scene, frames, layout) @ scene.world_from_ego[frames]
            masks = observed.build_occupancy_masks(
                self.get_files(scene)[frames], poses, tracks, grid
            )
        if self.filter != "observed":
            return tracks, masks
        is_observed = masks.counts > 0
        kept = is_observed[:, :history].all(1)
        return tracks.keep_boxes(is_observed)[kept], masks.select(kept)

    def _read_filtered_tracks(self, scene: SensorScene, frames: slice, layout: Layout) -> Tracks:
        """Return the boxes that pass those rules of the filter that do not depend on voxels."""
        tracks = read_tracks(scene, frames, self.classes)
        if self.filter in ("visible", "cam4docc"):
            tracks = enter_when_visible(tracks, layout.history)
        elif self.filter == "observed":
            tracks = keep_initially_visible(tracks)
        present_from_world = _get_present_from_world(scene, frames, layout)
        if self.filter in ("cam4docc", "observed"):
            tracks = freeze_stationary_poses(tracks).transform(present_from_world)
            tracks = tracks.keep_boxes(layout.grid.contains(tracks.corners).all(-1))
        else:
            tracks = tracks.transform(present_from_world)
            tracks = tracks.keep_boxes(layout.grid.contains(tracks.centres))
        return tracks[tracks.exists[:, : None if self.filter == "all" else layout.history].any(1)]

    def build_shape_masks(self, tracks: Tracks, grid: Grid) -> Masks:
        """Return the masks of each track's shape, posed and scaled to its boxes."""
        assert self.shapes is not None
        choices = np.array(list(map(self.shapes.choose, tracks.classes, tracks.sizes)))
        return fill_boxes(
            grid, tracks.poses, tracks.sizes, tracks.exists, self.shapes.volumes, choices
        )

    def build_box_masks(self, scene: SensorScene, frames: slice, layout: Layout) -> Masks:
        """Return the voxels of every annotated box of `classes`, ignoring the filter."""
        tracks = read_tracks(scene, frames, self.classes)
        tracks = tracks.transform(_get_present_from_world(scene, frames, layout))
        _check_box_volume(scene, frames, tracks, layout.grid)
        return fill_boxes(layout.grid, tracks.poses, tracks.sizes, tracks.exists)


def _get_present_from_world(scene: SensorScene, frames: slice, layout: Layout) -> np.ndarray:
    return np.linalg.inv(scene.world_from_ego[frames.start + layout.history - 1])


def _check_box_volume(scene: SensorScene, frames: slice, tracks: Tracks, grid: Grid) -> None:
    """Raise if the boxes' hulls exceed the voxel limit.

    Filling allocates the hulls, and a short file can list many that cover the grid.
    """
    low, high = tracks.compute_hulls(grid)
    sides = (high + 1).clip(0, grid.shape) - low.clip(0, grid.shape)
    if (voxel_count := sides.prod(-1)[tracks.exists].sum()) > MAX_WINDOW_BOX_VOXELS:
        raise Occ4dError(
            f"The boxes of scene {scene.name} in {scene.root} span {voxel_count:.3g} voxels in the "
            f"window from frame {frames.start}; the limit is {MAX_WINDOW_BOX_VOXELS:.3g}. Give "
            "their sizes in metres, or use larger voxels."
        )


def _fill_inflated_boxes(tracks: Tracks, grid: Grid) -> Masks:
    """Return the masks of the boxes' axis-aligned hulls. An overlap goes to the later track."""
    low, high = tracks.compute_hulls(grid)
    poses = np.tile(np.eye(4), (*tracks.exists.shape, 1, 1))
    poses[..., :3, 3] = (low + high + 1) / 2 * grid.voxel_size + grid.origin
    masks = fill_boxes(grid, poses, (high - low + 1) * grid.voxel_size, tracks.exists)
    return resolve_overlaps(masks, np.arange(len(poses))[::-1])
