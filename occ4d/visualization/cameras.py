"""Instances on the camera images, each in the colour of its id."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from occ4d.datasets.labels.colours import get_colour
from occ4d.geometry.cameras import Cameras
from occ4d.geometry.grid import Grid
from occ4d.instances import Instances
from occ4d.structures import InstanceSample
from occ4d.visualization import marks
from occ4d.visualization.clips import get_instance_rows
from occ4d.visualization.sheets import add_caption, build_sheet

OPACITY = 0.5
MAX_COLUMNS = 3  # cameras in a row


def build_camera_rows(
    title: str, names: Sequence[str], images: Iterable[NDArray[np.uint8]]
) -> list[list[Image.Image]]:
    """Return a captioned panel for each camera, in rows of similar length."""
    panels = [
        add_caption(image, f"{title}: {name}") for name, image in zip(names, images, strict=True)
    ]
    column_count = math.ceil(len(panels) / math.ceil(len(panels) / MAX_COLUMNS))
    return [panels[start : start + column_count] for start in range(0, len(panels), column_count)]


def project(camera: Cameras, points: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Return the (..., 2) pixels, (...) depths and (...) visibility of (..., 3) points."""
    pixels, depths = camera.project(torch.tensor(points).float())
    return pixels.numpy(), depths.numpy(), camera.is_visible(pixels, depths).numpy()


def draw_on_cameras(
    sample: InstanceSample, meta: Mapping[str, Any], images: NDArray[np.uint8], cameras: Cameras
) -> Image.Image:
    """Draw present voxels and future paths on (C, rows, columns, 3) images of (C,) cameras."""
    grid, rows = Grid(**meta["grid"]), []
    for name, instances in get_instance_rows(sample, meta).items():
        drawn = (
            _draw_on_image(instances, grid, image, cameras[n]) for n, image in enumerate(images)
        )
        rows += build_camera_rows(name, meta["cameras"], drawn)
    return build_sheet(rows)


def _draw_on_image(instances: Instances, grid: Grid, image: NDArray, camera: Cameras) -> NDArray:
    overlay, (paths, distances, on_path) = image.copy(), project(camera, instances.centres)
    farthest_first = np.argsort(-distances[:, 0])
    for n in farthest_first:
        pixels, depths, is_visible = project(
            camera, grid.compute_voxel_centres(instances.masks.get_voxels(n, 0))
        )
        if is_visible.any():
            column, row = (pixels[is_visible] + 0.5).astype(int).T
            dots = np.zeros(image.shape[:2], np.uint8)
            dots[row, column] = 1
            side = (
                int(camera.focal[0] * grid.voxel_size / max(1, np.median(depths[is_visible]))) + 1
            )
            covered = cv2.dilate(dots, np.ones((side, side), np.uint8)).astype(bool)
            overlay[covered] = get_colour(int(instances.ids[n]))
    blended = cv2.addWeighted(overlay, OPACITY, image, 1 - OPACITY, 0)
    for n in farthest_first:
        path, colour = paths[n, on_path[n]], get_colour(int(instances.ids[n]))
        marks.draw_line(blended, path, colour, 2)
        for pixel in path:
            marks.draw_dot(blended, pixel, colour, 3)
    return blended
