"""A prediction as ground, obstacles and unknown space, and the queries on those."""

import math
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from mmengine.structures import InstanceData
from numpy.typing import NDArray
from scipy.spatial import KDTree

from occ4d.apis.queries import columns
from occ4d.apis.queries.columns import Columns
from occ4d.apis.queries.frames import Frame, get_frames
from occ4d.apis.queries.ground import Ground, infer_ground_label
from occ4d.apis.queries.sweep import Obstacles, sweep_paths
from occ4d.apis.queries.tracking import MAX_ACCELERATION, Motion, Tracker
from occ4d.apis.queries.unknown import iter_unknown_columns

if TYPE_CHECKING:
    from occ4d.apis.prediction import Prediction

GROUND = (
    *("driveable_surface", "other_flat", "sidewalk", "terrain", "road", "ground", "floor"),
    *("parking", "other-ground", "lane-marking", "marking", "crosswalk"),
)
CAR = ((-1.0, -0.95, 0.0), (3.2, 0.95, 1.8))  # corners in a frame on the road, under the rear axle
CAR_FROM_LIDAR = ((-0.95, -2.0, -1.8), (0.95, 2.2, 0.0))  # nuScenes', whose y is forward
MIN_PROBABILITY = 0.2
# Distances from a column's centre, in voxels. A surface may lie half a voxel outside the voxels
# that it is labelled in, and a velocity between two centroids is uncertain by as much again.
COLUMN_RADIUS = math.sqrt(0.5)
STATIC_MARGIN, MOVING_MARGIN = COLUMN_RADIUS + 0.5, COLUMN_RADIUS + 1.0


class PathAssessment(InstanceData):
    """(K,) arrays with one entry for each path. Indexing it selects paths.

    Attributes:
        risk: from 0 to 1, the highest probability among the voxels that the vehicle touches.
        first_collision_time: in seconds; infinite if the path is clear.
        first_unknown_time: when the vehicle enters unknown space; infinite if it does not.
        clearance: the least horizontal distance to an obstacle in metres; 0 for a collision, and
            infinite without obstacles.
    """


class Scene:
    """What the queries derive from one prediction.

    Args:
        ignore: the classes that a vehicle may touch.
    """

    def __init__(self, prediction: "Prediction", ignore: Collection[str]) -> None:
        self.instances, self.voxel_size = prediction.instances, prediction.grid.voxel_size
        self.history, self.frames = get_frames(prediction)
        # The last frame before the present gives a velocity to objects that the forecast drops.
        self.tracked_frames = [f for f in self.history if f.time < 0][-1:] + self.frames

        names = np.array([*prediction.classes, *[""] * (256 - len(prediction.classes))])
        free, declared = len(prediction.classes) - 1, prediction.meta.get("movable")
        is_movable = np.isin(names, [*declared, "others"] if declared else prediction.classes)
        is_ground = np.isin(names, GROUND)
        self.roles = np.where(is_movable, columns.MOVABLE, columns.STATIC)
        self.roles[is_ground] = columns.SURFACE
        frame = next((f for f in self.frames if f.labels is not None), self.frames[0])
        label = infer_ground_label(frame, free)
        if label is not None and not is_ground[label] and names[label] not in (declared or ()):
            is_ground[label] = True
            self.roles[label] = columns.MOVABLE_SURFACE if is_movable[label] else columns.SURFACE
        self.roles[np.isin(names, [*ignore, ""])] = columns.IGNORED
        self.free, self.roles[free] = free, columns.FREE
        self.ground = Ground(self.history, self.tracked_frames, is_ground)

        is_ego_frame = self.instances is None or prediction.meta.get("ego_frame")
        self.default_box = np.array(CAR if is_ego_frame else CAR_FROM_LIDAR)
        if self.ground.level is not None:  # the origin may be at a sensor
            self.default_box[:, 2] += min(self.ground.level, 0)
        self.track_objects = lru_cache(4)(self._track_objects)
        self.build_obstacles = lru_cache(4)(self._build_obstacles)

    def assess_paths(
        self,
        paths: NDArray[np.float64],
        times: NDArray[np.float64],
        box: NDArray[np.float64],
        is_unknown_blocked: bool,
        min_probability: float,
    ) -> PathAssessment:
        """Assess (K, T, 4) rows of x, y, yaw and z (NaN on the ground) at (T,) times from 0."""
        ground, results = self.ground, np.empty((4, len(paths)))
        cells = ground.get_cells(paths[..., 0], paths[..., 1])
        # A pose above the ground may be a planar path on a descent, so the box spans both heights.
        lifts = np.nan_to_num(paths[..., 3] - ground.highest.take(cells)).max(1, initial=0)
        lifts = np.ceil((lifts - self.voxel_size / 2).clip(0, self.frames[0].grid.extent[2]))
        planar_paths = np.dstack([paths[..., :2], np.unwrap(paths[..., 2])])
        for lift in np.unique(lifts):
            obstacles = self.build_obstacles(tuple(box.ravel()), lift, min_probability)
            rows = lifts == lift
            results[:, rows] = sweep_paths(
                planar_paths[rows], times, box, obstacles, min_probability
            )
        risk, collision_times, unknown_times, distances = results

        # A path that starts beyond the raster's border of unknown cells may never cross it.
        x, y = paths[:, 0, :2].T
        is_outside = (x != x.clip(*ground.x[[0, -1], 0])) | (y != y.clip(*ground.y[0, [0, -1]]))
        unknown_times[is_outside] = 0
        if is_unknown_blocked:
            risk[np.isfinite(unknown_times)] = 1
            collision_times = np.minimum(collision_times, unknown_times)
        clearances = (distances - COLUMN_RADIUS * self.voxel_size).clip(0)
        return PathAssessment(
            risk=risk,
            first_collision_time=collision_times,
            first_unknown_time=unknown_times,
            clearance=np.where(np.isfinite(collision_times), 0.0, clearances),
        )

    def iter_moving_objects(self, time: float) -> Iterator[tuple[Frame, NDArray, NDArray]]:
        """Yield each moving object's frame, (N, 2) columns in it, and (2,) shift by `time`."""
        _, objects, motions = self.track_objects(*self.default_box[:, 2], MIN_PROBABILITY)
        for motion in motions:
            first, second = self.tracked_frames[motion.interval : motion.interval + 2]
            frame = self.tracked_frames[motion.frame]
            for index, velocity in zip(motion.objects, motion.velocities, strict=True):
                if first.time < time < second.time and velocity.any():
                    positions = objects[motion.frame].select_groups(index[None]).positions
                    yield frame, positions, velocity * (time - frame.time)

    def _track_objects(
        self, bottom: float, top: float, min_probability: float
    ) -> tuple[list[Columns], list[Columns], list[Motion]]:
        """Return each tracked frame's static and movable columns, and the latter's motions."""
        frames, instances = self.tracked_frames, self.instances
        # The ground's height and an obstacle's are each rounded to a voxel.
        heights = np.array([bottom - self.voxel_size, top + self.voxel_size])
        static, objects = [columns.NO_COLUMNS] * len(frames), [columns.NO_COLUMNS] * len(frames)
        for step, frame in enumerate(frames):
            if instances is None:
                static[step], objects[step] = columns.extract_semantic_columns(
                    frame, self.ground, heights, self.roles, min_probability
                )
            elif self.roles[0] != columns.IGNORED:
                objects[step] = columns.extract_instance_columns(
                    frame, instances, step, self.ground, heights, min_probability
                )
        times = [frame.time for frame in frames]
        tracker = Tracker(objects, times, self.voxel_size, self.free if instances is None else None)
        intervals = range(times.index(0), len(times) - 1)
        return static, objects, [m for index in intervals for m in tracker.iter_motions(index)]

    def _build_obstacles(
        self, corners: tuple[float, ...], lift: float, min_probability: float
    ) -> Obstacles:
        box, size = np.reshape(corners, (2, 3)), self.voxel_size
        static, objects, motions = self.track_objects(box[0, 2], box[1, 2] + lift, min_probability)
        times = [frame.time for frame in self.tracked_frames]
        parts = []
        for step in range(times.index(0), len(times)):
            period = times[max(step - 1, 0)], times[min(step + 1, len(times) - 1)]
            parts.append(Obstacles.from_columns(static[step], period, STATIC_MARGIN * size))
            if step + 1 < len(times):
                # An object's columns that the next frame also has are occupied in between, even
                # if merging or clipping has moved its centroid.
                tree = KDTree(objects[step + 1].positions, balanced_tree=False)
                distances, _ = tree.query(objects[step].positions, distance_upper_bound=size * 0.75)
                persistent = objects[step].select_rows(np.isfinite(distances))
                period = times[step], times[step + 1]
                parts.append(Obstacles.from_columns(persistent, period, STATIC_MARGIN * size))
        for interval, frame, indices, velocities in motions:
            start, end = times[interval : interval + 2]
            travel = np.hypot(*velocities.T) * (end - start)
            # The most that an accelerating object leaves the straight line between two frames.
            deviations = np.minimum(MAX_ACCELERATION * (end - start) ** 2 / 8, travel / 8)
            margins = (
                np.minimum(STATIC_MARGIN * size + travel / 4, MOVING_MARGIN * size) + deviations
            )
            moving = objects[frame].select_groups(indices)
            parts.append(
                Obstacles.from_columns(moving, (start, end), margins, velocities, times[frame])
            )
        for cells, start, end in iter_unknown_columns(self.history, self.frames, self.ground, box):
            parts.append(Obstacles.from_columns(cells, (start, end), size / 2, is_unknown=True))
        return Obstacles(*map(np.concatenate, zip(*parts, strict=True)))
