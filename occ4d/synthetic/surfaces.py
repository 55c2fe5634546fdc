"""A scene's geometry as flat arrays: its solids, and the small patches that cover them."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from occ4d.datasets.readers.occ3d_classes import CLASSES
from occ4d.synthetic.scene import Scene, Solid

PATCH = 0.54  # metres, at most, along the side of a patch
_TILE = 16  # patches along the side of a piece of ground

SOLID = np.dtype(
    [
        ("owner", int),
        ("label", np.uint8),
        ("centre", np.float32, 3),
        ("size", np.float32, 3),
        ("yaw", np.float32),
        ("ellipsoid", bool),
    ]
)
# The outward normal and two edge directions of each face of a cube.
_FACES = np.array(
    [sign * np.roll(np.eye(3), axis, axis=1) for axis in range(3) for sign in (1, -1)], np.float32
)


@dataclass(frozen=True)
class Patches:
    """Small parallelograms, each in the frame of its owner.

    Attributes:
        owners, labels: (n,) owners as in `stack_owner_poses`, and class indices.
        centres, normals: (n, 3).
        edges: (n, 2, 3) vectors along the two sides.
    """

    owners: np.ndarray
    labels: np.ndarray
    centres: np.ndarray
    normals: np.ndarray
    edges: np.ndarray


def stack_owner_poses(scene: Scene) -> np.ndarray:
    """Return (frames, owners, 4, 4) `town_from_owner`. Owner 0 is the town, and i + 1 actor i."""
    identity = np.broadcast_to(np.eye(4), scene.town_from_ego.shape)
    return np.stack([identity, *(actor.town_from_actor for actor in scene.actors)], axis=1)


def build_solid_table(scene: Scene) -> np.ndarray:
    """Return a record for each solid of the town and its actors, in the frame of its owner."""
    groups = [scene.solids, *(actor.body.parts for actor in scene.actors)]
    rows = [to_solid_record(owner, solid) for owner, group in enumerate(groups) for solid in group]
    return np.array(rows, dtype=SOLID)


def to_solid_record(owner: int, solid: Solid) -> tuple:
    """Return the fields of a `SOLID` record."""
    return owner, CLASSES.index(solid.label), solid.centre, solid.size, solid.yaw, solid.ellipsoid


def build_solid_patches(solids: np.ndarray, ceiling: float) -> Patches:
    """Cover `solids` with patches, cutting boxes off at `ceiling` metres above their base."""
    size, centre, is_ellipsoid = solids["size"].copy(), solids["centre"].copy(), solids["ellipsoid"]
    excess = np.maximum(size[:, 2] - ceiling, 0) * ~is_ellipsoid
    size[:, 2] -= excess
    centre[:, 2] -= excess / 2

    # An ellipsoid is covered as a smaller cube, whose patches are then pushed out onto it.
    spans = np.einsum(
        "fek,sk->sfe", np.abs(_FACES[:, 1:]), size * np.where(is_ellipsoid, 0.7, 1)[:, None]
    )
    cuts = np.ceil(spans / PATCH).astype(np.int32)
    cuts[~is_ellipsoid, -1] = 0  # the underside of a box is never visible
    cuts[excess > 0, -2] = 0
    cuts = cuts.reshape(-1, 2)
    counts = cuts.prod(axis=1)
    solid, face = np.divmod(np.repeat(np.arange(len(counts)), counts), len(_FACES))
    cuts = np.repeat(cuts, counts, axis=0)
    cell = np.divmod(
        np.arange(len(solid)) - np.repeat(counts.cumsum() - counts, counts), cuts[:, 1]
    )

    # Rows of `frame`: the centre, the two edges and the normal, first on a cube of side 1.
    frame = _FACES[:, [0, 1, 2, 0]].take(face, axis=0)
    frame[:, 0] /= 2
    for side in (0, 1):
        steps = cuts[:, side, None].astype(np.float32)
        frame[:, 1 + side] /= steps
        frame[:, 0] += frame[:, 1 + side] * (cell[side][:, None] + 0.5 - steps / 2)
    pushed = np.flatnonzero(is_ellipsoid[solid])
    frame[pushed, :3] /= 2 * np.linalg.norm(frame[pushed, :1], axis=-1, keepdims=True)
    frame[pushed, 3] = 2 * frame[pushed, 0]
    frame[:, :3] *= size.take(solid, axis=0)[:, None]
    cos, sin = np.cos(solids["yaw"])[solid, None], np.sin(solids["yaw"])[solid, None]
    x, y = frame[..., 0], frame[..., 1]
    frame[..., 0], frame[..., 1] = cos * x - sin * y, sin * x + cos * y
    return Patches(
        owners=solids["owner"][solid],
        labels=solids["label"][solid],
        centres=frame[:, 0] + centre.take(solid, axis=0),
        normals=np.ascontiguousarray(frame[:, 3]),
        edges=frame[:, 1:3],
    )


def build_ground_patches(scene: Scene, radius: float) -> Patches:
    """Cover the ground out to about `radius` metres from the ego's route."""
    route, side = scene.town_from_ego[:, :2, 3], _TILE * PATCH
    bounds = zip(route.min(axis=0) - radius, route.max(axis=0) + radius + side, strict=True)
    tiles = np.stack(np.meshgrid(*(np.arange(*bound, side) for bound in bounds)), axis=-1)
    tiles = tiles[KDTree(route).query(tiles)[0] < radius]
    within = (np.indices((_TILE, _TILE)).reshape(2, -1).T - _TILE / 2) * PATCH
    xy = (tiles[:, None] + within).reshape(-1, 2)
    axes = np.eye(3, dtype=np.float32)
    return Patches(
        owners=np.zeros(len(xy), dtype=int),
        labels=scene.ground_class(xy).astype(np.uint8),
        centres=np.column_stack([xy, scene.terrain.compute_height(xy)]).astype(np.float32),
        normals=np.tile(axes[2], (len(xy), 1)),
        edges=np.broadcast_to(PATCH * axes[:2], (len(xy), 2, 3)),
    )
