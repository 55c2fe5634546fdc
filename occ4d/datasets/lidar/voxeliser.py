"""From a drive's scans, one at a time, to semantic grids with Occ3D's classes."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numba
import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.lidar.log import Scan
from occ4d.datasets.lidar.mounting import Mounting
from occ4d.datasets.lidar.segmentation import GROUND_THICKNESS, compute_heights, find_objects
from occ4d.datasets.readers.occ3d_classes import CLASSES, MOVABLE
from occ4d.geometry.grid import Grid
from occ4d.ops.cpu import helper, kernel
from occ4d.ops.masks import voxelise
from occ4d.ops.traversal import clear_rays
from occ4d.ops.voting import find_majority_points
from occ4d.structures import UNKNOWN_LABEL

# A frame adds the earlier scans that are nearest to these ages, in seconds, so that it is as dense
# at any scan rate.
AGES = (0.5, 1.0, 1.5, 2.0)
MAX_AGE = 2.25
GROUND, OBJECT, STRUCTURE, FREE = map(
    CLASSES.index, ("driveable_surface", "car", "manmade", "free")
)
IS_GROUND = np.isin(CLASSES, ("driveable_surface", "other_flat", "sidewalk", "terrain"))
IS_MOVABLE = np.isin(CLASSES, MOVABLE)
MIN_SHARED_COLUMNS = 100  # of ground in two scans, from which their heights are aligned
_VACATED = UNKNOWN_LABEL - 1  # while scans are merged: unknown, since a movable object was there


@dataclass(frozen=True)
class VoxelisedScan:
    """What one scan measured, in its own ego frame.

    Attributes:
        labels: (X, Y, Z) classes, `FREE` or `UNKNOWN_LABEL`.
        surface, surface_labels: (V, 3) one point of each occupied voxel in metres, and its class.
    """

    time: float
    world_from_ego: NDArray[np.float64]
    labels: NDArray[np.uint8]
    surface: NDArray[np.float32]
    surface_labels: NDArray[np.uint8]

    @cached_property
    def ground(self) -> NDArray[np.float32]:
        return self.surface[IS_GROUND[self.surface_labels]]


@dataclass(frozen=True)
class LidarFrame:
    """A drive at one scan: (X, Y, Z) `labels`, and that scan's (P, 3) ego-frame `points`."""

    world_from_ego: NDArray[np.float64]
    labels: NDArray[np.uint8]
    points: NDArray[np.float32]


@dataclass
class Voxeliser:
    """Call it with each scan in time order. It keeps the scans of the last `MAX_AGE` seconds.

    A call replaces `history` instead of changing it, so a shallow copy saves the state.
    """

    grid: Grid
    mounting: Mounting
    history: list[VoxelisedScan] = field(default_factory=list, repr=False)

    def __call__(self, scan: Scan) -> LidarFrame:
        points, is_kept = self.mounting.to_ego_points(scan.points)
        point_labels = None if scan.labels is None else scan.labels[is_kept]
        present = self._voxelise(replace(scan, points=points, labels=point_labels))
        # Rounded, so that the choice of scans does not depend on the clock's epoch.
        earlier = {round(scan.time - past.time, 4): past for past in self.history}
        earlier = {age: past for age, past in earlier.items() if age <= MAX_AGE}
        ages = {min(earlier, key=lambda age: round(abs(age - a), 4)) for a in AGES if earlier}
        labels = self._merge(present, [earlier[age] for age in sorted(ages)])
        self.history = [*earlier.values(), present]
        return LidarFrame(present.world_from_ego, labels, points)

    def _voxelise(self, scan: Scan) -> VoxelisedScan:
        """Voxelise a scan whose points are in the ego frame."""
        grid, points = self.grid, scan.points
        heights = compute_heights(points)
        classes = np.where(heights < GROUND_THICKNESS, np.uint8(GROUND), np.uint8(STRUCTURE))
        if scan.labels is not None:
            classes = np.where(scan.labels == UNKNOWN_LABEL, classes, scan.labels)
        voxels = voxelise(grid, points, np.eye(4))
        rows = find_majority_points(voxels, classes, math.prod(grid.shape))
        surface, classes = points[rows], classes[rows]
        if scan.labels is None:
            obstacles = np.flatnonzero(classes == STRUCTURE)
            classes[obstacles[find_objects(surface[obstacles], heights[rows[obstacles]])]] = OBJECT
        labels = np.full(grid.shape, UNKNOWN_LABEL, np.uint8)
        clear_rays(labels, self.mounting.ego_from_sensor[:3, 3], points, grid, FREE)
        labels.flat[voxels[rows]] = classes
        world_from_ego = self.mounting.to_ego_poses(scan.world_from_sensor)
        return VoxelisedScan(scan.time, world_from_ego, labels, surface, classes)

    def _merge(self, present: VoxelisedScan, earlier: list[VoxelisedScan]) -> NDArray[np.uint8]:
        """Fill what is unknown in `present` from `earlier` scans, the latest first."""
        grid, labels = self.grid, present.labels.copy()
        columns, elevations = self._locate_ground(present, np.eye(4))
        ground = np.full(math.prod(grid.shape[:2]), np.nan)
        ground[columns] = elevations
        has_ground = ~np.isnan(ground)
        ego_from_index = np.diag([*[grid.voxel_size] * 3, 1.0])
        ego_from_index[:3, 3] = grid.origin
        for scan in earlier:
            ego_from_scan = np.linalg.inv(present.world_from_ego) @ scan.world_from_ego
            # Poses drift in height, and planar ones have none, which would leave steps in the road.
            columns, elevations = self._locate_ground(scan, ego_from_scan)
            offsets = (ground[columns] - elevations)[~np.isnan(ground[columns])]
            ego_from_scan[2, 3] += np.median(offsets) if len(offsets) >= MIN_SHARED_COLUMNS else 0
            voxels = voxelise(grid, scan.surface, ego_from_scan)
            _add_surface(labels, has_ground, voxels, scan.surface_labels)
            m = np.linalg.inv(ego_from_scan @ ego_from_index) @ ego_from_index
            m[:3, 3] += m[:3, :3].sum(1) / 2  # from a voxel's corner to its centre
            _add_free_space(labels, scan.labels, m.astype(np.float32))
        labels += labels == _VACATED
        return labels

    def _locate_ground(
        self, scan: VoxelisedScan, ego_from_scan: NDArray
    ) -> tuple[NDArray, NDArray]:
        """Return the flat column index and the z of each point of `scan.ground` within the grid."""
        voxels = voxelise(self.grid, scan.ground, ego_from_scan)
        elevations = scan.ground @ ego_from_scan[2, :3] + ego_from_scan[2, 3]
        return voxels[voxels >= 0] // self.grid.shape[2], elevations[voxels >= 0]


@helper
def _add_surface(labels: NDArray, has_ground: NDArray, voxels: NDArray, classes: NDArray) -> None:
    """Add a scan's (V,) flat `voxels` to `labels`, and its ground to the (X * Y,) `has_ground`.

    Rays graze the ground's voxels, so ground also replaces free space. Only the latest scan with
    ground in a column does so, or errors in the poses' height would thicken it.
    """
    had_ground, flat = has_ground.copy(), labels.flat
    for row, voxel in enumerate(voxels):
        label, column = classes[row], voxel // labels.shape[2]
        if voxel < 0:
            continue
        if not IS_GROUND[label]:
            if flat[voxel] == UNKNOWN_LABEL:
                flat[voxel] = _VACATED if IS_MOVABLE[label] else label
        elif not had_ground[column]:
            has_ground[column] = True
            if flat[voxel] >= FREE:
                flat[voxel] = label


@kernel
def _add_free_space(labels: NDArray, earlier: NDArray, m: NDArray) -> None:
    """Free each unknown voxel whose centre is free in `earlier`.

    The float32 `m` maps a voxel's indices to its centre's continuous indices in `earlier`. Each
    slab takes three loops, of which the first and the last vectorise.
    """
    size_x, size_y, size_z = labels.shape
    count, f, flat = size_y * size_z, np.float32, earlier.reshape(-1)
    offsets = np.empty((3, count), np.float32)
    for n in range(count):
        for axis in range(3):
            offsets[axis, n] = m[axis, 1] * (n // size_z) + m[axis, 2] * (n % size_z) + m[axis, 3]
    for x in numba.prange(size_x):
        sources, found = np.empty(count, np.int32), np.empty(count, np.uint8)
        di, dj, dk, slab = m[0, 0] * f(x), m[1, 0] * f(x), m[2, 0] * f(x), labels[x].reshape(-1)
        for n in range(count):
            i, j, k = offsets[0, n] + di, offsets[1, n] + dj, offsets[2, n] + dk
            is_inside = (
                (i >= 0) & (j >= 0) & (k >= 0) & (i < f(size_x)) & (j < f(size_y)) & (k < f(size_z))
            )
            source = (np.int32(i) * size_y + np.int32(j)) * size_z + np.int32(k)
            sources[n] = source if is_inside else -1
        for n in range(count):
            found[n] = flat[np.uint32(max(sources[n], 0))]
        for n in range(count):
            is_freed = (found[n] == FREE) & (sources[n] >= 0) & (slab[n] == UNKNOWN_LABEL)
            slab[n] = FREE if is_freed else slab[n]
