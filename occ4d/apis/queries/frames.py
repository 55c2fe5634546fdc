"""A prediction's frames, each placed in the present ego frame and in time."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from occ4d.geometry.grid import Grid
from occ4d.ops import cpu
from occ4d.structures import UNKNOWN_LABEL

if TYPE_CHECKING:
    from occ4d.apis.prediction import Prediction


@dataclass(frozen=True)
class Frame:
    """One grid at `time` seconds from the present, with (4, 4) `pose` as `present_from_grid`.

    Attributes:
        labels: (X, Y, Z), or None if only the grid's extent is known.
        probabilities: (X, Y, Z) of being occupied, or None.
    """

    grid: Grid
    time: float
    pose: NDArray[np.float64]
    labels: NDArray[np.uint8] | None = None
    probabilities: NDArray[np.float32] | None = None

    @cached_property
    def present_from_index(self) -> NDArray[np.float64]:
        """(4, 4) map from continuous voxel indices, in which voxel i spans i to i + 1."""
        grid_from_index = np.diag([*[self.grid.voxel_size] * 3, 1.0])
        grid_from_index[:3, 3] = self.grid.origin
        return self.pose @ grid_from_index

    @cached_property
    def has_unknown_labels(self) -> bool:
        return self.labels is not None and self.labels.max() == UNKNOWN_LABEL

    def locate_points(self, points: NDArray) -> NDArray[np.int32]:
        """Return the (...) flat voxel indices of (..., 3) present-frame points; -1 outside."""
        indices = np.empty(points.shape[:-1], np.int32)
        rows = np.ascontiguousarray(points, np.float64).reshape(-1, 3)
        _locate(rows, np.linalg.inv(self.present_from_index), self.grid.shape, indices.reshape(-1))
        return indices

    def classify_points(self, points: NDArray) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return whether each of (..., 3) points is outside the grid, and is labelled unknown."""
        indices = self.locate_points(points)
        if self.labels is None or not self.has_unknown_labels:
            return indices < 0, np.zeros(indices.shape, bool)
        return indices < 0, (indices >= 0) & (self.labels.take(indices) == UNKNOWN_LABEL)

    def get_positions(self, x: Any, y: Any, z: Any) -> NDArray[np.float64]:
        """Return (3, ...) present-frame coordinates of continuous voxel indices."""
        return np.stack([a * x + b * y + c * z + d for a, b, c, d in self.present_from_index[:3]])


def get_frames(prediction: "Prediction") -> tuple[list[Frame], list[Frame]]:
    """Return the history frames and the forecast's frames. Both include the present frame.

    If the prediction has no history, the present frame has no labels.
    """
    grid, empty = prediction.grid, [None] * len(prediction.times)
    labels, probabilities = (
        empty if array is None else np.ascontiguousarray(array, dtype)
        for array, dtype in [(prediction.semantics, "u1"), (prediction.probabilities, "f4")]
    )
    fields: Any = zip(prediction.times, prediction.poses, labels, probabilities, strict=True)
    frames = [Frame(grid, *values) for values in fields]
    history = [Frame(grid, 0.0, np.eye(4))]
    if prediction.history is not None:
        fields = zip(*prediction.history, strict=True)
        history = [Frame(grid, *values) for values in fields]
    return history, frames if frames[0].time <= 0 else [history[-1], *frames]


@cpu.helper
def _locate(points: Any, index_from_point: Any, shape: Any, indices: Any) -> None:
    m, (rows, columns, layers) = index_from_point, shape
    for n in range(len(points)):
        x, y, z = points[n, 0], points[n, 1], points[n, 2]
        i = m[0, 0] * x + m[0, 1] * y + m[0, 2] * z + m[0, 3]
        j = m[1, 0] * x + m[1, 1] * y + m[1, 2] * z + m[1, 3]
        k = m[2, 0] * x + m[2, 1] * y + m[2, 2] * z + m[2, 3]
        is_inside = 0 <= i < rows and 0 <= j < columns and 0 <= k < layers
        indices[n] = (int(i) * columns + int(j)) * layers + int(k) if is_inside else -1
