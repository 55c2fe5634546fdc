"""Visualization of a query-based model's attention, lifted centres and Gaussians."""

from collections.abc import Callable, Mapping
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from occ4d.datasets.labels.colours import HUE_COUNT, get_colour
from occ4d.geometry.cameras import Cameras
from occ4d.structures import InstanceSample
from occ4d.visualization import marks
from occ4d.visualization.bev import TopView, find_top_labels
from occ4d.visualization.cameras import build_camera_rows, project
from occ4d.visualization.clips import Colour, build_clip, to_ego
from occ4d.visualization.sheets import add_caption, build_sheet

WIDTH = 480  # pixels, of each camera
DIMMED = 0.65  # brightness factor of the image under the attention
MIN_OPACITY = 0.1  # more transparent Gaussians are not drawn
MIN_DEPTH = 0.5  # metres; nearer Gaussians are not drawn on a camera's image
TRUTH, REJECTED = (200, 200, 200), (255, 255, 255)


def draw_queries(sample: InstanceSample, meta: Mapping[str, Any]) -> Image.Image:
    """Draw the present frame of a sample that has `pred_attention`.

    It has the model's input (C, rows, columns, 3) `images`, their (C,) `cameras`, and `maps`:
    the N instances' (N, C, cell rows, cell columns) attention.
    """
    images, cameras, maps = (sample.pred_attention[k] for k in ("images", "cameras", "maps"))
    instances, gaussians = sample.pred_instances, sample.pred_gaussians
    colours, centres = list(map(get_colour, instances.ids.tolist())), instances.centres[:, 0]
    # (N, G, 2, 3, 3): both ends of each Gaussian's three axes, at one standard deviation.
    axes = (gaussians["rotations"] * gaussians["scales"][..., None, :]).swapaxes(-1, -2)
    ends = (centres[:, None] + gaussians["means"])[:, :, None, None] + np.stack([axes, -axes], 2)
    shapes = [
        instance_ends[kept]
        for instance_ends, kept in zip(ends, gaussians["opacities"] > MIN_OPACITY, strict=True)
    ]
    heat = maps / maps.max((1, 2, 3), keepdims=True, initial=1e-12)

    scale, attended, shaped = WIDTH / images.shape[2], [], []
    for index, image in enumerate(images):
        size = WIDTH, round(scale * len(image))
        shaped.append(resized := cv2.resize(image, size, interpolation=cv2.INTER_AREA))
        attended.append(attention_image := _draw_attention(resized, heat[:, index], colours))
        to_pixels = _make_projection(cameras[index], scale)
        for centre, shape, colour in zip(centres, shapes, colours, strict=True):
            # Gaussians outside the image would be distorted.
            is_visible = project(cameras[index], shape.mean((1, 2)))[2]
            _draw_ellipses(resized, to_pixels(shape[is_visible]), colour)
            if project(cameras[index], centre)[2] and np.isfinite(pixel := to_pixels(centre)).all():
                marks.draw_dot(attention_image, pixel, colour, 3)
    rows = build_camera_rows("attention", meta["cameras"], attended)
    rows += build_camera_rows("Gaussians", meta["cameras"], shaped)

    clip = build_clip(sample, meta)
    left, occupied = build_sheet(rows), np.zeros(clip.grid.shape[:2], bool)
    if "truth" in clip.rows:
        occupied = find_top_labels(clip.rows["truth"][0].labels, HUE_COUNT)[0] != HUE_COUNT
    view = TopView(clip.grid, min(left.height, 1024), rings=True)
    top_image = view.finish(np.where(occupied[..., None], TRUTH, 255).astype(np.uint8))
    for pixel in view.project(to_ego(sample.pred_queries["centres"], meta)):
        marks.draw_dot(top_image, pixel, REJECTED, 1.5)
    for centre, shape, colour in zip(centres, shapes, colours, strict=True):
        _draw_ellipses(top_image, view.project(to_ego(shape, meta)), colour)
        marks.draw_dot(top_image, view.project(to_ego(centre, meta)), colour, 2.5)
    legend = {"other queries": REJECTED} | ({"truth": TRUTH} if "truth" in clip.rows else {})
    return build_sheet(
        [[left, build_sheet([[add_caption(top_image, "lifted centres and Gaussians")]], legend)]]
    )


def _make_projection(camera: Cameras, scale: float) -> Callable[[NDArray], NDArray]:
    """Return a function from points to pixels of a scaled image, or NaN behind the camera."""

    def to_pixels(points: NDArray) -> NDArray:
        pixels, depths, _ = project(camera, points)
        return np.where(depths[..., None] > MIN_DEPTH, (pixels + 0.5) * scale - 0.5, np.nan)

    return to_pixels


def _draw_attention(image: NDArray, heat: NDArray, colours: list[Colour]) -> NDArray[np.uint8]:
    """Overlay (N, cell rows, cell columns) maps from 0 to 1 on a dimmed image, in `colours`.

    The square root of each map is used, so that low values are visible.
    """
    blended = DIMMED * image.astype(np.float32)
    for cells, colour in zip(heat, colours, strict=True):
        if cells.max() > 1 / 255:
            alpha = cv2.resize(np.sqrt(cells), image.shape[1::-1])[..., None]
            blended += alpha * (np.array(colour, np.float32) - blended)
    return blended.astype(np.uint8)


def _draw_ellipses(image: NDArray, ends: NDArray, colour: Colour) -> None:
    """Draw the outlines of Gaussians, from the (G, 2, 3, 2) pixels of their axes' ends."""
    for axis_ends in ends[np.isfinite(ends).all((1, 2, 3))]:
        _, lengths, directions = np.linalg.svd((axis_ends[0] - axis_ends[1]) / 2)
        marks.draw_line(
            image, axis_ends.mean((0, 1)) + marks.CIRCLE[:, :2] * lengths @ directions, colour, 1
        )
