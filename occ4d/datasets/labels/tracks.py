"""Boxes over a window of frames, and the rules that decide which of them become labels."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.readers.nuscenes import SensorScene
from occ4d.datasets.readers.nuscenes_index import to_pose_matrices
from occ4d.geometry.grid import Grid

CLASS_OF_CATEGORY = {
    "vehicle.bicycle": "bicycle",
    "vehicle.bus.bendy": "bus",
    "vehicle.bus.rigid": "bus",
    "vehicle.car": "car",
    "vehicle.construction": "construction_vehicle",
    "vehicle.motorcycle": "motorcycle",
    "vehicle.trailer": "trailer",
    "vehicle.truck": "truck",
    "vehicle.emergency.ambulance": "other_vehicle",
    "vehicle.emergency.police": "other_vehicle",
    "human.pedestrian.adult": "pedestrian",
    "human.pedestrian.child": "pedestrian",
    "human.pedestrian.construction_worker": "pedestrian",
    "human.pedestrian.police_officer": "pedestrian",
    "human.pedestrian.personal_mobility": "other_pedestrian",
    "human.pedestrian.stroller": "other_pedestrian",
    "human.pedestrian.wheelchair": "other_pedestrian",
}
# Cam4DOcc keeps a box's pose if it moves at most this many metres along world x and y.
STATIONARY_DISTANCE = 1.0
_CORNERS = np.array(list(product((-0.5, 0.5), repeat=3)))


@dataclass(frozen=True)
class Tracks:
    """N objects over T frames.

    Attributes:
        ids: (N,) rows of the instance table, so an object keeps its id from window to window.
        classes: (N,) names.
        sizes: (N, 3) length, width and height in metres.
        poses: (N, T, 4, 4) of the boxes' centres, in the world frame until they are transformed.
        exists: (N, T).
        visibility: (N, T) levels from 1 (under 40 % visible) to 4; 0 without an annotation.
    """

    ids: NDArray[np.int64]
    classes: NDArray[np.str_]
    sizes: NDArray[np.float64]
    poses: NDArray[np.float64]
    exists: NDArray[np.bool_]
    visibility: NDArray[np.int8]

    def __getitem__(self, rows: NDArray) -> "Tracks":
        return Tracks(*(getattr(self, field.name)[rows] for field in fields(self)))

    def keep_boxes(self, where: NDArray[np.bool_]) -> "Tracks":
        """Remove the boxes at which (N, T) `where` is false."""
        return replace(self, exists=self.exists & where)

    def transform(self, dst_from_world: NDArray) -> "Tracks":
        return replace(self, poses=dst_from_world @ self.poses)

    @property
    def centres(self) -> NDArray[np.float64]:
        """The (N, T, 3) centres of the boxes."""
        return self.poses[..., :3, 3]

    @property
    def corners(self) -> NDArray[np.float64]:
        """The (N, T, 8, 3) corners of the boxes."""
        local = _CORNERS * self.sizes[:, None, None]
        return local @ self.poses[..., :3, :3].swapaxes(-1, -2) + self.centres[:, :, None]

    def compute_hulls(self, grid: Grid) -> tuple[NDArray, NDArray]:
        """Return the (N, T, 3) first and last voxels of Cam4DOcc's inflated boxes."""
        cells = np.round((self.corners - grid.origin) / grid.voxel_size)
        return cells.min(2), cells.max(2)


def read_tracks(scene: SensorScene, frames: slice, classes: Sequence[str]) -> Tracks:
    """Return every annotated box of `classes`, in order of first appearance."""
    names = np.array(
        [CLASS_OF_CATEGORY.get(category, category) for category in scene.categories], str
    )
    boxes = scene.get_boxes(frames)
    boxes = boxes[np.isin(names, classes)[boxes["category"]]]
    ids, first, row = np.unique(boxes["track"], return_index=True, return_inverse=True)
    shape = len(ids), frames.stop - frames.start
    poses, visibility = np.tile(np.eye(4), (*shape, 1, 1)), np.zeros(shape, np.int8)
    poses[row, boxes["frame"]] = to_pose_matrices(boxes["pose"])
    visibility[row, boxes["frame"]] = boxes["visibility"]
    class_names, sizes = names[boxes["category"][first]], boxes["size"][first].astype(np.float64)
    tracks = Tracks(ids.astype(np.int64), class_names, sizes, poses, visibility > 0, visibility)
    return tracks[first.argsort()]


def enter_when_visible(tracks: Tracks, history: int) -> Tracks:
    """Start each track at its first observed frame with visibility above 1, and sort by it."""
    visible = tracks.visibility > 1
    visible[:, history:] = False
    entered = np.logical_or.accumulate(visible, axis=1)
    return tracks.keep_boxes(entered)[np.argsort(-entered.sum(1), kind="stable")]


def keep_initially_visible(tracks: Tracks) -> Tracks:
    """Keep the objects whose first annotation has visibility above 1."""
    first = np.take_along_axis(tracks.visibility, tracks.exists.argmax(1)[:, None], axis=1)
    return tracks.keep_boxes(first > 1)


def freeze_stationary_poses(tracks: Tracks) -> Tracks:
    """Apply Cam4DOcc's rule: an unannotated or nearly stationary box keeps its previous pose."""
    poses, exists = tracks.poses.copy(), np.logical_or.accumulate(tracks.exists, axis=1)
    for frame in range(1, exists.shape[1]):
        previous, current = poses[:, frame - 1], poses[:, frame]
        is_stationary = (abs(current - previous)[:, :2, 3] <= STATIONARY_DISTANCE).all(-1)
        is_frozen = exists[:, frame - 1] & (is_stationary | ~tracks.exists[:, frame])
        current[is_frozen] = previous[is_frozen]
    return replace(tracks, poses=poses, exists=exists)
