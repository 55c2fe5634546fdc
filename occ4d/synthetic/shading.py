"""Shading of a camera's ray hits."""

from typing import Any

import numpy as np
from numba import njit

from occ4d.datasets.readers.occ3d_classes import CLASSES
from occ4d.synthetic.rays import FAST, GROUND, SKY, Fan, Hits
from occ4d.synthetic.sight import transform
from occ4d.synthetic.stage import FACADE, GROUND_CELLS, LEAVES, SHADOW, SMOOTH, RenderScene

_TERRAIN = CLASSES.index("terrain")
_HAZE = 260.0  # metres at which haze contributes half of the light
_AMBIENT, _DIRECT = 0.62, 0.5
_STOREY, _BAY = 3.0, 2.6  # metres between windows


def shade(stage: RenderScene, fan: Fan, town_from_fan: np.ndarray, hits: Hits) -> np.ndarray:
    """Return the (height, width, 3) uint8 RGB image."""
    map_from_fan = town_from_fan.copy()
    map_from_fan[:2, 3] -= stage.corner
    image = np.empty((*hits.depth.shape[::-1], 3), np.uint8)
    _shade(
        fan.headings,
        fan.slopes,
        hits.depth,
        hits.solid,
        hits.cube_from_fan,
        stage.solids,
        map_from_fan,
        stage.ground,
        stage.ground_colours,
        stage.sun @ town_from_fan[:3, :3],
        stage.sky,
        image,
    )
    return image


@njit(**FAST)
def _shade(
    headings: np.ndarray,
    slopes: np.ndarray,
    depth: np.ndarray,
    solid: np.ndarray,
    cube_from_fan: np.ndarray,
    solids: np.ndarray,
    map_from_fan: np.ndarray,
    ground: np.ndarray,
    ground_colours: np.ndarray,
    sun: np.ndarray,
    sky: np.ndarray,
    image: np.ndarray,
) -> None:
    """Fill `image`; `sun` is in the fan's frame."""
    columns, rows = depth.shape
    for i in range(columns):
        heading_norm = np.hypot(headings[i, 0], headings[i, 1])
        for j in range(rows):
            n, t = solid[i, j], depth[i, j]
            x, y, z = t * headings[i, 0], t * headings[i, 1], t * slopes[j]
            transmittance = _HAZE / (_HAZE + t * heading_norm)
            if n == SKY:
                transmittance = min(max(2.5 * slopes[j] / heading_norm, 0.0), 1.0)
                light, red, green, blue = 1.0, sky[1, 0], sky[1, 1], sky[1, 2]
            elif n == GROUND or solids[n].finish == SHADOW:
                east, north, _ = transform(map_from_fan, x, y, z, 1.0)
                a, b = int(east * GROUND_CELLS), int(north * GROUND_CELLS)
                mapped = 0 <= a < ground.shape[0] and 0 <= b < ground.shape[1]
                label = ground[a, b] if mapped else _TERRAIN
                texture = _sample_texture(east, north, t * t / 8) * (2 if label == _TERRAIN else 1)
                light = (_AMBIENT + _DIRECT * sun[2]) * (1 + 0.08 * texture)
                if n != GROUND:
                    u, v, _ = transform(cube_from_fan[n], x, y, z, 1.0)
                    inset = min((1 - abs(u)) * solids[n].size[0], (1 - abs(v)) * solids[n].size[1])
                    light *= 1 - 0.7 * min(inset, 1.0)
                red, green = ground_colours[label, 0], ground_colours[label, 1]
                blue = ground_colours[label, 2]
            else:
                light = _compute_brightness(solids, cube_from_fan, n, x, y, z, t, sun)
                red, green, blue = solids[n].colour[0], solids[n].colour[1], solids[n].colour[2]
            for channel, colour in enumerate((float(red), float(green), float(blue))):
                value = transmittance * light * colour + (1 - transmittance) * sky[0, channel]
                image[rows - 1 - j, columns - 1 - i, channel] = int(min(255 * value, 255.0))


@njit(inline="always", **FAST)
def _compute_brightness(
    solids: np.ndarray,
    cubes: np.ndarray,
    n: int,
    x: float,
    y: float,
    z: float,
    depth: float,
    sun: np.ndarray,
) -> float:
    """Return the brightness of solid `n` at a point in the fan's frame."""
    solid: Any = solids[n]
    u = cubes[n, 0, 0] * x + cubes[n, 0, 1] * y + cubes[n, 0, 2] * z + cubes[n, 0, 3]
    v = cubes[n, 1, 0] * x + cubes[n, 1, 1] * y + cubes[n, 1, 2] * z + cubes[n, 1, 3]
    w = cubes[n, 2, 0] * x + cubes[n, 2, 1] * y + cubes[n, 2, 2] * z + cubes[n, 2, 3]
    along, up = (u * solid.size[0] + v * solid.size[1]) / 2, (w + 1) * solid.size[2] / 2
    if not solid.ellipsoid:  # the normal is that of the nearest face
        largest = max(abs(u), abs(v), abs(w))
        u, v, w = u * (abs(u) == largest), v * (abs(v) == largest), w * (abs(w) == largest)
    nx = cubes[n, 0, 0] * u + cubes[n, 1, 0] * v + cubes[n, 2, 0] * w
    ny = cubes[n, 0, 1] * u + cubes[n, 1, 1] * v + cubes[n, 2, 1] * w
    nz = cubes[n, 0, 2] * u + cubes[n, 1, 2] * v + cubes[n, 2, 2] * w
    facing = (nx * sun[0] + ny * sun[1] + nz * sun[2]) / np.sqrt(nx * nx + ny * ny + nz * nz)
    # Faces in the shade also vary with their angle.
    light = _AMBIENT + _DIRECT * max(facing, 0.25 * facing)
    if solid.finish == SMOOTH:
        return light
    if (
        solid.finish == FACADE
        and _get_fractional_part(up / _STOREY) > 0.5
        and _get_fractional_part(along / _BAY) < 0.5
    ):
        return 0.35 * light
    return light * (
        1 + (0.3 if solid.finish == LEAVES else 0.04) * _sample_texture(along, up, depth)
    )


@njit(inline="always", **FAST)
def _get_fractional_part(x: float) -> float:
    return x - np.floor(x)


@njit(inline="always", **FAST)
def _sample_texture(u: float, v: float, blur: float) -> float:
    """Return a texture value of about ±1 at (u, v) metres. `blur` fades out the fine scale."""
    coarse = _sample_noise(0.9 * u + 0.6 * v, 0.9 * v - 0.6 * u)
    return 0.6 * coarse + _sample_noise(6 * u - 2 * v, 6 * v + 2 * u) / (1 + blur / 25)


@njit(inline="always", **FAST)
def _sample_noise(u: float, v: float) -> float:
    """Return a fixed pseudo-random value from -1 to 1 for each unit square."""
    mixed = int(np.floor(u)) * 0x9E3779B1 + int(np.floor(v)) * 0x85EBCA6B
    return (((mixed ^ (mixed >> 15)) * 0x2C1B3C6D >> 16) & 255) / 127.5 - 1
