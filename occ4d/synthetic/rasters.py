"""Bird's-eye rasters of a town."""

from collections.abc import Callable

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from occ4d.structures.raster_map import RasterMap
from occ4d.synthetic.scene import Scene

_RADIUS = 100  # metres around the route that a raster covers
_MAP_RESOLUTION = 3  # pixels per metre


def build_raster_map(scene: Scene) -> RasterMap:
    """Return the map around a scene's route, in the world frame."""
    rotation, translation = scene.world_from_town[:2, :2], scene.world_from_town[:2, 3]
    route = (scene.world_from_town @ scene.town_from_ego)[:, :2, 3]
    values, (x, y) = rasterise_classes(
        lambda xy: scene.map_value((xy - translation) @ rotation), route, _MAP_RESOLUTION
    )
    return RasterMap(values, float(x), float(y), _MAP_RESOLUTION)


def rasterise_classes(
    classify: Callable[[np.ndarray], np.ndarray], route: np.ndarray, resolution: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return (x, y) classes around an (n, 2) `route`, and the raster's (2,) corner in metres.

    `classify` maps (n, 2) positions to (n,) classes. It is sampled once a metre, and `resolution`
    times a metre only at class borders, so a region must be about a metre wide.
    """
    corner = np.floor(route.min(axis=0)) - _RADIUS
    shape = tuple(np.ptp(route, axis=0).astype(int) + 2 * _RADIUS)
    metres = np.moveaxis(np.indices(shape), 0, -1) + corner
    coarse = classify(metres.reshape(-1, 2) + 0.5).reshape(shape).astype(np.uint8)
    border = minimum_filter(coarse, 3) != maximum_filter(coarse, 3)
    cells = np.tile(coarse[..., None, None], (resolution, resolution))
    within = (np.moveaxis(np.indices(cells.shape[2:]), 0, -1) + 0.5) / resolution
    # Process in chunks that fit the cache.
    for i, j in (piece.T for piece in np.array_split(np.argwhere(border), resolution**2)):
        xy = metres[i, j, None, None] + within
        cells[i, j] = classify(xy.reshape(-1, 2)).reshape(xy.shape[:-1])
    return cells.swapaxes(1, 2).reshape(shape[0] * resolution, -1), corner
