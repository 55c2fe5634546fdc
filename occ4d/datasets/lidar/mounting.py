"""Where a LiDAR is on its vehicle."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.recordings.description import IMPORT_RECORD
from occ4d.errors import ArgumentError, Occ4dError
from occ4d.fileio.files import read_json
from occ4d.ops.cpu import helper

AXES = {
    sign + name: float(f"{sign}1") * np.eye(3)[axis] + 0.0
    for sign in ("", "-")
    for axis, name in enumerate("xyz")
}
MAX_LENGTH = 50.0  # metres, of the height and of each extent
MIN_EXTENT = 0.1  # metres; many drivers report a beam without a return as a point at the sensor
HEADROOM = 0.5  # metres above the sensor up to which points may be the vehicle's
Direction = str | Sequence[float]


@dataclass(frozen=True)
class Mounting:
    """A LiDAR's pose on its vehicle. The ego frame lies on the ground below the sensor.

    Attributes:
        forward: the direction of travel in the sensor's axes: a name such as `y` or `-x`, or
            three numbers.
        height: of the sensor above the ground, in metres.
        up: the ground's normal, given like `forward`.
        extent: metres from the sensor to the vehicle's front, rear, left and right. Points within
            them are dropped.
    """

    forward: Direction
    height: float
    up: Direction = "z"
    extent: Sequence[float] = (0.0, 0.0, 0.0, 0.0)

    def __post_init__(self) -> None:
        if abs(parse_direction("forward", self.forward) @ parse_direction("up", self.up)) > 0.9:
            raise ArgumentError(f"`forward` is {self.forward}, along `up`. Correct either.")
        for name, shape, count in ("height", (), "metres"), ("extent", (4,), "four lengths"):
            lengths = _to_floats(value := getattr(self, name))
            if lengths.shape != shape or not ((lengths >= 0) & (lengths <= MAX_LENGTH)).all():
                raise ArgumentError(f"`{name}` is {value}. Give {count} from 0 to {MAX_LENGTH:g}.")

    @classmethod
    def load(cls, scene_directory: str | Path) -> "Mounting":
        """Return the mounting with which `occ4d import` wrote `RECORDING/<split>/<scene>`."""
        path = Path(scene_directory).expanduser() / IMPORT_RECORD
        hint = "Name RECORDING/<split>/<scene> of a scene that `occ4d import` wrote."
        try:
            return cls(**read_json(path, hint)["mounting"])
        except (KeyError, TypeError):
            raise Occ4dError(f"{path} has no valid `mounting`. {hint}") from None

    @cached_property
    def ego_from_sensor(self) -> NDArray[np.float64]:
        """(4, 4), for an ego frame with x forward, y left and z up."""
        up = parse_direction("up", self.up)
        left = np.cross(up, parse_direction("forward", self.forward))
        left /= np.linalg.norm(left)
        pose = np.eye(4)
        pose[:3, :3], pose[2, 3] = (np.cross(left, up), left, up), self.height
        return pose

    def to_ego_poses(self, world_from_sensor: NDArray) -> NDArray[np.float64]:
        """Convert (..., 4, 4) poses of the sensor to `world_from_ego`."""
        return world_from_sensor @ np.linalg.inv(self.ego_from_sensor)

    def to_ego_points(self, points: NDArray) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Return those of (P, 3) sensor-frame points that are off the vehicle, and their mask.

        The returned points are in the ego frame.
        """
        front, rear, left, right = np.maximum(self.extent, MIN_EXTENT)
        box = front, rear, left, right, self.height + HEADROOM
        return _transform_and_crop(np.ascontiguousarray(points, "f4"), self.ego_from_sensor, box)


def parse_direction(name: str, value: Direction) -> NDArray[np.float64]:
    """Return the (3,) unit vector of an axis' name or of three numbers."""
    vector = _to_floats(AXES.get(value) if isinstance(value, str) else value)
    if vector.shape != (3,) or not 0 < np.linalg.norm(vector) < np.inf:
        raise ArgumentError(f"`{name}` is {value}. Give {', '.join(AXES)} or three numbers.")
    return vector / np.linalg.norm(vector)


def _to_floats(value: Any) -> NDArray[np.float64]:
    """Return `value` as an array, or NaN if it is not numeric."""
    array = np.asarray(value)
    return array.astype(float) if array.dtype.kind in "iuf" else np.array(np.nan)


@helper
def _transform_and_crop(points: NDArray, m: NDArray, box: tuple) -> tuple[NDArray, NDArray]:
    front, rear, left, right, top = box
    kept, is_kept, count = np.empty_like(points), np.empty(len(points), np.bool_), 0
    for n in range(len(points)):
        for axis in range(3):
            kept[count, axis] = (
                m[axis, 0] * points[n, 0] + m[axis, 1] * points[n, 1] + m[axis, 2] * points[n, 2]
            ) + m[axis, 3]
        x, y, z = kept[count, 0], kept[count, 1], kept[count, 2]
        is_kept[n] = not (-rear <= x <= front and -right <= y <= left and z <= top)
        count += is_kept[n]
    return kept[:count], is_kept
