"""Occupancy labels, built like Occ3D's: one point cloud per drive, voxelised in each frame."""

from collections.abc import Iterator

import numpy as np
from numba import njit
from numpy.random import Generator

from occ4d.datasets.readers.occ3d_classes import CLASSES, GRID
from occ4d.synthetic.scene import Scene
from occ4d.synthetic.sight import (
    CELL,
    VisibilityMaps,
    compute_exposure,
    compute_visibility,
    transform,
)
from occ4d.synthetic.surfaces import (
    Patches,
    build_ground_patches,
    build_solid_patches,
    build_solid_table,
    stack_owner_poses,
)

_FREE = CLASSES.index("free")
_GROUND_RADIUS = 52.0  # metres from the route beyond which no ground is sampled
_CEILING = 8.0  # metres above which walls cannot reach the grid
_RETURNS = 170.0  # a patch is fully sampled where its exposure times this reaches 1
_ACTOR_GAIN = 5.0  # objects are much more complete in Occ3D than their surroundings
_GAP_SIZE = 2.0  # size in metres of a region of weak or strong returns
_NOISE = np.full(len(CLASSES), 0.025, dtype=np.float32)  # metres
_NOISE[[CLASSES.index(name) for name in ("terrain", "manmade", "vegetation")]] = 0.04, 0.04, 0.2
_QUARTERS = np.array([(-1, -1), (-1, 1), (1, -1), (1, 1)], dtype=np.float32) / 4


def iter_label_frames(scene: Scene) -> Iterator[dict[str, np.ndarray]]:
    """Yield each frame's `semantics`, `mask_lidar` and `mask_camera`: uint8, on Occ3D's grid."""
    rng = np.random.default_rng(scene.seed)
    solids, town_from_owner = build_solid_table(scene), stack_owner_poses(scene)
    views = compute_visibility(scene.town_from_ego, solids, town_from_owner)
    # Later points overwrite earlier ones, so objects take precedence over the ground.
    clouds = [
        _sample_returns(rng, patches, compute_exposure(patches, town_from_owner, views))
        for patches in (
            build_ground_patches(scene, _GROUND_RADIUS),
            build_solid_patches(solids, _CEILING),
        )
    ]
    points, owners, labels = (np.concatenate(arrays) for arrays in zip(*clouds, strict=True))
    starts = np.searchsorted(owners, np.arange(town_from_owner.shape[1] + 1))
    corner, lowest = _compute_min_visible_heights(scene, views)

    ego_from_voxel = np.diag([*[GRID.voxel_size] * 3, 1])
    ego_from_voxel[:3, 3] = GRID.origin
    for frame, town_from_voxel in enumerate(scene.town_from_ego @ ego_from_voxel):
        semantics = np.full(GRID.shape, _FREE, dtype=np.uint8)
        voxel_from_owner = np.linalg.inv(town_from_voxel) @ town_from_owner[frame]
        _voxelise(points, labels, starts, voxel_from_owner, semantics)
        lidar = _mask_above(town_from_voxel, corner, lowest) | (semantics != _FREE)
        camera = _mask_above(town_from_voxel, views.corners[frame], views.floors[frame]) & lidar
        yield {
            "semantics": semantics,
            "mask_lidar": lidar.view(np.uint8),
            "mask_camera": camera.view(np.uint8),
        }


def _sample_returns(
    rng: Generator, patches: Patches, exposed: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Sample noisy (n, 3) returns, at most four per patch, with their (n,) owners and labels."""
    visible = np.flatnonzero(exposed)
    strength_field = rng.lognormal(-0.5, 1.0, (64, 64, 8))
    field_cell = np.floor(
        patches.centres[visible] / _GAP_SIZE + rng.random((len(visible), 3)) / 2
    ).astype(int)
    strength = strength_field.take(
        np.ravel_multi_index(tuple(field_cell.T), strength_field.shape, mode="wrap")
    )
    strength[patches.owners[visible] > 0] *= _ACTOR_GAIN
    # Steep, which gives contiguous gaps.
    probability = (_RETURNS * exposed[visible] * strength) ** 2
    hit, quarter = np.nonzero(
        rng.random((len(visible), 4), dtype=np.float32) < probability[:, None]
    )
    patch = visible[hit]
    labels = patches.labels[patch]
    points = np.einsum("ne,nek->nk", _QUARTERS.take(quarter, axis=0), patches.edges[patch])
    points += patches.centres.take(patch, axis=0)
    points += rng.standard_normal(points.shape, dtype=np.float32) * _NOISE[labels, None]
    return points, patches.owners[patch], labels


def _compute_min_visible_heights(
    scene: Scene, views: VisibilityMaps
) -> tuple[np.ndarray, np.ndarray]:
    """Return the corner cell and the map of the lowest above-ground height visible in any frame."""
    corner, side = views.corners.min(axis=0), views.floors.shape[1]
    lowest = np.full(np.ptp(views.corners, axis=0) + side, np.inf, dtype=np.float32)
    for (i, j), floors in zip(views.corners - corner, views.floors, strict=True):
        window = lowest[i : i + side, j : j + side]
        np.minimum(window, floors, out=window)
    xy = (np.moveaxis(np.indices(lowest.shape), 0, -1) + corner + 0.5) * CELL
    return corner, np.maximum(lowest, scene.terrain.compute_height(xy).astype(np.float32))


def _mask_above(town_from_voxel: np.ndarray, corner: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """Return a mask of the voxels above a map of town heights, whose first cell is `corner`."""
    first = np.full(GRID.shape[:2], GRID.shape[2])
    _find_first_layers(town_from_voxel, corner, floors, first)
    columns = np.arange(GRID.shape[2]) >= np.arange(GRID.shape[2] + 1)[:, None]
    return columns.take(first, axis=0, mode="clip")


@njit(cache=True, nogil=True, error_model="numpy")
def _find_first_layers(
    town_from_voxel: np.ndarray, corner: np.ndarray, floors: np.ndarray, first: np.ndarray
) -> None:
    """Lower each column of `first` to the layer that contains the floor."""
    for row in range(first.shape[0]):
        for column in range(first.shape[1]):
            x, y, z = transform(town_from_voxel, row + 0.5, column + 0.5, 0.0, 1.0)
            i, j = int(x / CELL - corner[0]), int(y / CELL - corner[1])
            if 0 <= i < floors.shape[0] and 0 <= j < floors.shape[1]:
                layer = (floors[i, j] - z) / town_from_voxel[2, 2]
                first[row, column] = int(min(layer, first[row, column]))


@njit(cache=True, nogil=True)
def _voxelise(
    points: np.ndarray,
    labels: np.ndarray,
    starts: np.ndarray,
    voxel_from_owner: np.ndarray,
    semantics: np.ndarray,
) -> None:
    """Write labels into `semantics`; owner i has the points from `starts[i]` to `starts[i + 1]`."""
    rows, columns, layers = semantics.shape
    for owner in range(len(voxel_from_owner)):
        pose = voxel_from_owner[owner]
        for n in range(starts[owner], starts[owner + 1]):
            x, y, z = transform(pose, points[n, 0], points[n, 1], points[n, 2], 1.0)
            if 0 <= x < rows and 0 <= y < columns and 0 <= z < layers:
                semantics[int(x), int(y), int(z)] = labels[n]
