"""The contents of a scene, independent of any sensor or file format.

Lengths are in metres and angles in radians. The town frame has z up and its origin near the start
of the drive. Actors and the ego have x forward, y left and their origin on the ground.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

Vector = tuple[float, float, float]


@dataclass(frozen=True)
class Solid:
    """An upright box, or the ellipsoid inside it, turned by `yaw`; `label` is a class name."""

    label: str
    centre: Vector
    size: Vector
    yaw: float = 0.0
    ellipsoid: bool = False


@dataclass(frozen=True)
class Body:
    """A rigid object: its class name, its length, width and height, and parts in its own frame."""

    label: str
    size: Vector
    parts: tuple[Solid, ...]


@dataclass(frozen=True)
class Actor:
    """An annotated object, moving or parked, with (frames, 4, 4) poses."""

    body: Body
    town_from_actor: np.ndarray


@dataclass(frozen=True)
class Terrain:
    """Rolling ground: a sum of sine waves with (waves, 2) wave vectors in radians per metre."""

    wave_vectors: np.ndarray
    amplitudes: np.ndarray
    phases: np.ndarray

    def compute_height(self, xy: np.ndarray) -> np.ndarray:
        """Return the (...) heights of the ground at (..., 2) town positions."""
        angles = np.einsum("...i,wi->...w", xy, self.wave_vectors) + self.phases
        return np.einsum("...w,w->...", np.sin(angles.astype(np.float32)), self.amplitudes)

    def compute_ground_poses(self, xy: np.ndarray, yaw: ArrayLike) -> np.ndarray:
        """Return (..., 4, 4) `town_from_object` of objects on the ground at (..., 2) `xy`."""
        angles = xy @ self.wave_vectors.T + self.phases
        slope = (np.cos(angles) * self.amplitudes) @ self.wave_vectors
        heading = np.stack([np.cos(yaw), np.sin(yaw)], axis=-1)
        pose = np.zeros((*xy.shape[:-1], 4, 4))
        pose[..., :2, 0], pose[..., 2, 0] = heading, (slope * heading).sum(axis=-1)
        pose[..., :2, 2], pose[..., 2, 2] = -slope, 1
        pose[..., :3, 1] = np.cross(pose[..., :3, 2], pose[..., :3, 0])
        pose[..., :3] /= np.linalg.norm(pose[..., :3], axis=-2, keepdims=True)
        pose[..., :2, 3], pose[..., 2, 3], pose[..., 3, 3] = xy, self.compute_height(xy), 1
        return pose


@dataclass(frozen=True)
class Scene:
    """One drive through a town that is generated for it.

    Attributes:
        name: such as `demo-val-0001`.
        seed: for a writer's random values, such as sensor noise and tokens.
        timestamps: (frames,) microseconds.
        world_from_town: (4, 4).
        town_from_ego: (frames, 4, 4).
        terrain: the height of the ground.
        ground_class: maps (n, 2) town positions to (n,) indices into Occ3D's classes.
        map_value: maps (n, 2) town positions to (n,) indices into `MAP_VALUES`.
        solids: buildings, plants and street furniture, in the town frame.
        actors: all tracked objects except the ego. An actor's identity is its index.
    """

    name: str
    seed: int
    timestamps: np.ndarray
    world_from_town: np.ndarray
    town_from_ego: np.ndarray
    terrain: Terrain
    ground_class: Callable[[np.ndarray], np.ndarray]
    map_value: Callable[[np.ndarray], np.ndarray]
    solids: tuple[Solid, ...]
    actors: tuple[Actor, ...]
