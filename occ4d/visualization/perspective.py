"""Shaded voxels in perspective, with the ego vehicle."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from occ4d.geometry.grid import Grid
from occ4d.visualization import ego
from occ4d.visualization.clips import Colour, Labels
from occ4d.visualization.tracing import render

ASPECT = 10 / 16
DISTANCE = 1.25  # from the camera to the grid's centre, in grid diagonals
BORDER = 0.015  # of the image, around the grid
FLOOR = (243, 244, 246)
# Degrees from the camera, degrees up, intensity.
SUN_TURN, SUN_ELEVATION, SUN_STRENGTH = 65, 48, 0.4
SKY_RETURN = 0.12  # fraction of the sky light restored at each layer, as if from the side
MIN_WHITE_FRACTION = 0.1  # fraction of white in every colour; black would hide its shading


class PerspectiveView:
    """A camera that frames the entire grid.

    Args:
        size: the image's width, in pixels.
        azimuth: degrees from behind the ego towards its left.
        elevation: degrees above the horizon.
        zoom: values above 1 zoom in on the ego.
    """

    def __init__(
        self, grid: Grid, size: int, azimuth: float, elevation: float, zoom: float
    ) -> None:
        self.grid, self.shape = grid, (round(size * ASPECT), size)
        self.sun = _compute_direction(azimuth + SUN_TURN, SUN_ELEVATION)
        back, right = _compute_direction(azimuth, elevation), _compute_direction(azimuth - 90, 0)
        corners = grid.origin + np.indices((2, 2, 2)).reshape(3, -1).T * grid.extent
        self.eye = corners.mean(0) + DISTANCE * np.linalg.norm(grid.extent) * back
        self.pixel_from_ray = np.stack([right, np.cross(right, back), -back])

        on_plane, sides = self.project(corners), np.array(self.shape[::-1])
        focal = zoom * (1 - 2 * BORDER) * (sides / np.ptp(on_plane, axis=0)).min()
        middle, car = (on_plane.min(0) + on_plane.max(0)) / 2, self.project(np.zeros(3))
        column, row = (sides - 1) / 2 - focal * (car + (middle - car) / max(1, zoom) ** 2)
        intrinsics = np.array([[focal, 0, column], [0, focal, row], [0, 0, 1]])
        self.pixel_from_ray = intrinsics @ self.pixel_from_ray

    def project(self, points: NDArray) -> NDArray:
        """Return the (..., 2) columns and rows of (..., 3) points in metres."""
        pixels = (points - self.eye) @ self.pixel_from_ray.T
        return pixels[..., :2] / pixels[..., 2:]

    def draw(self, labels: Labels, palette: Sequence[Colour]) -> NDArray[np.uint8]:
        """Draw (X, Y, Z) labels as (rows, columns, 3) RGB. The last label is free space."""
        grid, solid = self.grid, labels != len(palette) - 1
        road = ego.estimate_road_height(solid, grid)
        floor, roof = (np.array([0, ego.GRID.extent[2]]) + road - grid.origin[2]) / grid.voxel_size
        floor = float(np.clip(floor, 0, grid.shape[2]))
        solid[(*ego.get_footprint(grid), slice(round(floor), max(0, int(roof))))] = True
        colours = np.array([*palette[:-1], FLOOR], float)
        colours[:-1] += MIN_WHITE_FRACTION * (255 - colours[:-1])
        image = np.empty((*self.shape, 3), np.uint8)
        render(
            image,
            np.linalg.inv(self.pixel_from_ray),
            tuple((self.eye - grid.origin) / grid.voxel_size),
            np.require(labels, np.uint8, ("C", "W")),  # a fixed array type avoids recompilation
            colours,
            _compute_lighting(solid, self.sun),
            tuple(SUN_STRENGTH * self.sun),
            floor,
            ego.CAR,
            ego.PALETTE,
            tuple((self.eye - ego.GRID.origin - (0, 0, road)) / ego.GRID.voxel_size),
            ego.GRID.voxel_size / grid.voxel_size,
        )
        return image


def _compute_direction(azimuth: float, elevation: float) -> NDArray[np.float64]:
    azimuth, elevation = np.radians([azimuth, elevation])
    return np.append(
        np.cos(elevation) * np.array([-np.cos(azimuth), np.sin(azimuth)]), np.sin(elevation)
    )


def _compute_lighting(solid: NDArray[np.bool_], sun: NDArray) -> NDArray[np.float32]:
    """Return the (Z + 2, X + 2, Y + 2, 2) fractions of sky and sun light that reach each voxel.

    Light propagates down layer by layer and is blurred at each, so shadows soften with distance and
    no shadow rays are needed.
    """
    is_empty = ~np.pad(solid.transpose(2, 0, 1), 1)
    light = np.ones((*is_empty.shape, 2), np.float32)
    sky = rays = np.ones(is_empty.shape[1:], np.float32)
    slant = np.array([[1, 0, -sun[1] / sun[2]], [0, 1, -sun[0] / sun[2]]])
    for layer in reversed(range(len(is_empty) - 1)):
        sky = is_empty[layer] * ((1 - SKY_RETURN) * cv2.blur(sky, (3, 3)) + SKY_RETURN)
        rays = is_empty[layer] * cv2.warpAffine(rays, slant, rays.shape[::-1], borderValue=(1,))
        light[layer, ..., 0], light[layer, ..., 1] = sky, rays
    return light
