"""Which boxes of a window move, for the scores of moving objects."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.labels.driving import project_boxes, select_frames
from occ4d.datasets.readers.occ3d_classes import CLASSES
from occ4d.geometry.grid import Grid

MIN_DISPLACEMENT = 1.0  # metres within a window's future, above which an object moves
VEHICLES = ("bus", "car", "construction_vehicle", "trailer", "truck")
MIN_VEHICLE_AREA = 3.0  # m², of the median box of a class that Occ3D does not have


class SceneMotion:
    """A scene's boxes, from which `get_window_labels` selects.

    Args:
        boxes: `BOX` records sorted by frame. `category` indexes the classes, or is -1.
        meta: the data set's `metainfo`.
    """

    def __init__(self, boxes: NDArray, meta: Mapping[str, Any]) -> None:
        self.boxes, self.grid = boxes, Grid(**meta["grid"])
        movable = {n: name for n, name in enumerate(meta["classes"]) if name in meta["movable"]}
        self.movable_labels = list(movable)
        self.vehicle_labels = [n for n, name in movable.items() if self._is_vehicle_class(n, name)]

    def get_window_labels(self, frames: NDArray, world_from_ego: NDArray) -> dict[str, NDArray]:
        """Return `stationary_boxes`, `moving_vehicles` and `vehicle_labels`, as `OccupancySample`
        describes them.

        Args:
            frames: (1 + F,) the present frame and the future ones.
            world_from_ego: their (1 + F, 4, 4) poses.
        """
        indices, boxes = select_frames(self.boxes, frames)
        steps = indices - 1  # the present is -1
        _, first_rows, tracks = np.unique(boxes["track"], return_index=True, return_inverse=True)
        first_rows, positions = first_rows[tracks], boxes["pose"][:, :2]
        is_displaced = np.linalg.norm(positions - positions[first_rows], axis=1) > MIN_DISPLACEMENT
        is_moving = np.isin(tracks, tracks[is_displaced])
        is_moving &= np.isin(boxes["category"], self.movable_labels)

        rows = project_boxes(steps, boxes, np.linalg.inv(world_from_ego)[indices])
        offsets = rows[:, 1:3] - self.grid.origin[:2]
        is_inside = ((offsets > 0) & (offsets < self.grid.extent[:2])).all(-1)
        is_followed = is_moving & is_inside & (is_inside & (steps < 0))[first_rows]
        is_followed &= np.isin(boxes["category"], self.vehicle_labels)
        return dict(
            stationary_boxes=rows[~is_moving & (steps >= 0)],
            moving_vehicles=rows[is_followed & (steps >= 0), :3],
            vehicle_labels=np.array(self.vehicle_labels, np.int64),
        )

    def _is_vehicle_class(self, label: int, name: str) -> bool:
        if name in CLASSES:
            return name in VEHICLES
        areas = self.boxes["size"][self.boxes["category"] == label, :2].prod(-1)
        return bool(len(areas) and np.median(areas) >= MIN_VEHICLE_AREA)
