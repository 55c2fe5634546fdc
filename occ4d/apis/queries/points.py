"""The labels of points at any time."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from occ4d.apis.queries.columns import MOVABLE, MOVABLE_SURFACE
from occ4d.apis.queries.frames import Frame, get_frames
from occ4d.apis.queries.scene import Scene
from occ4d.apis.queries.unknown import find_unobserved_points
from occ4d.structures import UNKNOWN_LABEL

if TYPE_CHECKING:
    from occ4d.apis.prediction import Prediction


def get_labels_at(
    prediction: "Prediction", points: NDArray, time: float, get_scene: Callable[[], Scene]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return the (...) labels of (..., 3) points, free where there is none, and which are unknown.

    Args:
        get_scene: is called only for a `time` between two frames.
    """
    history, frames = get_frames(prediction)
    if prediction.instances is None:
        frames = [frame for frame in frames if frame.labels is not None]
    free, rows = len(prediction.classes) - 1, points.reshape(-1, 3)

    def look_up(frame: Frame, positions: NDArray) -> NDArray[np.int64]:
        grid = frame.labels
        if grid is None:
            grid = prediction.labels[np.searchsorted(prediction.times, frame.time)]
        indices = frame.locate_points(positions)
        return np.where(indices < 0, UNKNOWN_LABEL, grid.take(indices)).astype(np.int64)

    nearest = min(frames, key=lambda frame: abs(frame.time - time))
    labels = look_up(nearest, rows)
    is_unknown = (labels == UNKNOWN_LABEL) | find_unobserved_points(history, rows)
    labels[labels == UNKNOWN_LABEL] = free
    if abs(nearest.time - time) > 1e-3:
        scene, tree = get_scene(), KDTree(rows[:, :2])
        for frame, columns, shift in scene.iter_moving_objects(time):
            neighbours = tree.query_ball_point(columns + shift, scene.voxel_size)
            indices = np.unique(np.concatenate(neighbours)).astype(np.intp)
            moved = look_up(frame, rows[indices] - (*shift, 0))
            is_object = scene.roles[moved] == MOVABLE
            is_object |= (scene.roles[moved] == MOVABLE_SURFACE) & (labels[indices] == free)
            labels[indices[is_object]] = moved[is_object]
    return labels.reshape(points.shape[:-1]), is_unknown.reshape(points.shape[:-1])
