"""The common errors in ego poses, each with the transform that corrects it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

Poses = NDArray[np.float64]  # (N, 4, 4) `world_from_ego`

# The ego frame has x forward, y left and z up.
CAMERA_FROM_EGO = np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
Y_FORWARD_FROM_EGO = np.array([[0.0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
Z_DOWN_FROM_EGO = np.diag([1.0, -1, -1, 1])
_METRES_PER_UNIT = dict(
    feet=0.3048, centimetres=0.01, millimetres=0.001, decimetres=0.1, inches=0.0254, kilometres=1e3
)
_CONVERT_AXES = "Convert them to x forward, y left, z up."


@dataclass(frozen=True)
class PoseError:
    """One way to misread poses.

    Attributes:
        description: the cause and the fix, as they follow "Likely cause:" in a message.
        correct: maps the misread (N, 4, 4) poses to the true ones, in some world frame.
    """

    description: str
    correct: Callable[[Poses], Poses]


def _scale_translations(factor: float, poses: Poses) -> Poses:
    scaled = poses.copy()
    scaled[:, :3, 3] *= factor
    return scaled


def _transpose_rotations(poses: Poses) -> Poses:
    transposed = poses.copy()
    transposed[:, :3, :3] = poses[:, :3, :3].swapaxes(1, 2)
    return transposed


def _reorder_quaternions(shift: int, poses: Poses) -> Poses:
    rolled, quaternions = poses.copy(), Rotation.from_matrix(poses[:, :3, :3]).as_quat()
    rolled[:, :3, :3] = Rotation.from_quat(np.roll(quaternions, shift, axis=1)).as_matrix()
    return rolled


def _convert_axes(sensor_from_ego: NDArray[np.float64], poses: Poses) -> Poses:
    return poses @ sensor_from_ego


# Most likely first, because several can have the same effect on a straight drive.
POSE_ERRORS = (
    PoseError("they are inverted (ego_from_world). Give world_from_ego.", np.linalg.inv),
    PoseError(
        "quaternions in the order x, y, z, w were read as w, x, y, z. Put w first.",
        partial(_reorder_quaternions, 1),
    ),
    *(
        PoseError(
            f"translations are in {unit}. Multiply them by {factor:g} to get metres.",
            partial(_scale_translations, factor),
        )
        for unit, factor in _METRES_PER_UNIT.items()
    ),
    PoseError(
        "poses in LiDAR axes were converted as a camera's. Read them with axes='ego'.",
        partial(_convert_axes, CAMERA_FROM_EGO.T),
    ),
    PoseError(
        f"they are in camera axes (z forward). {_CONVERT_AXES}",
        partial(_convert_axes, CAMERA_FROM_EGO),
    ),
    PoseError(
        f"they have y forward, as nuScenes' LiDAR does. {_CONVERT_AXES}",
        partial(_convert_axes, Y_FORWARD_FROM_EGO),
    ),
    PoseError(
        "their axes are rotated by 90 degrees about z. Give poses and grids x forward, y left.",
        partial(_convert_axes, Y_FORWARD_FROM_EGO.T),
    ),
    PoseError(
        f"they have x backward. {_CONVERT_AXES}", partial(_convert_axes, np.diag([-1.0, -1, 1, 1]))
    ),
    PoseError(
        f"they have y right (z down, or left-handed). {_CONVERT_AXES}",
        partial(_convert_axes, Z_DOWN_FROM_EGO),
    ),
    PoseError(
        "quaternions in the order w, x, y, z were read as x, y, z, w. Correct the order.",
        partial(_reorder_quaternions, -1),
    ),
    PoseError("rotations are transposed. Give those of world_from_ego.", _transpose_rotations),
)


def compute_ego_steps(poses: Poses) -> NDArray[np.float64]:
    """Return (N - 1, 3) translations between consecutive poses, each in the earlier ego frame."""
    return np.einsum("nij,ni->nj", poses[:-1, :3, :3], np.diff(poses[:, :3, 3], axis=0))
