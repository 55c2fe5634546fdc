"""Smooth lines, dots and labels, drawn in place on an RGB array. Pixels are (column, row)."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from occ4d.visualization.clips import Colour, Trajectory

OUTLINE_COLOUR = (35, 35, 35)
LABEL_FONT = ImageFont.load_default(size=12)
_LABEL_SIZE = (80, 20)  # pixels
_ANGLES = np.linspace(0, 2 * np.pi, 65)
CIRCLE = np.stack([np.cos(_ANGLES), np.sin(_ANGLES), 0 * _ANGLES], axis=-1)
_SHIFT = 4  # fractional bits of the positions passed to OpenCV


def draw_line(image: NDArray, pixels: NDArray, colour: Colour, width: int) -> None:
    cv2.polylines(image, [_to_fixed_point(pixels)], False, colour, width, cv2.LINE_AA, _SHIFT)


def draw_polygon(image: NDArray, pixels: NDArray, colour: Colour) -> None:
    cv2.fillPoly(image, [_to_fixed_point(pixels)], colour, cv2.LINE_AA, _SHIFT)
    draw_line(image, np.vstack([pixels, pixels[:1]]), OUTLINE_COLOUR, 1)


def draw_dot(image: NDArray, pixel: NDArray, colour: Colour, radius: float) -> None:
    draw_polygon(image, pixel + radius * CIRCLE[::4, :2], colour)


def draw_text(image: NDArray, pixel: NDArray, label: str, colour: str = "black") -> None:
    """Draw text to the right of a pixel, with a white outline."""
    x, y = np.round(pixel).astype(int) - (0, _LABEL_SIZE[1] // 2)
    patch = image[max(0, y) : max(0, y + _LABEL_SIZE[1]), max(0, x) : max(0, x + _LABEL_SIZE[0])]
    if patch.size:
        patch_image, position = (
            Image.fromarray(patch),
            (8 + min(0, x), _LABEL_SIZE[1] // 2 + min(0, y)),
        )
        draw = ImageDraw.Draw(patch_image)
        draw.text(position, label, colour, LABEL_FONT, "lm", stroke_width=2, stroke_fill="white")
        patch[:] = patch_image


def draw_trajectories(
    image: NDArray, paths: Sequence[Trajectory], project: Callable[[NDArray], NDArray]
) -> None:
    """Draw paths on top of the scene, with a dark outline for contrast with any palette."""
    scale = max(4, max(image.shape) / 180)
    drawn = [
        (trajectory, project(trajectory.points)) for trajectory in paths if len(trajectory.points)
    ]
    moving = [
        (trajectory, pixels) for trajectory, pixels in drawn if np.ptp(pixels, axis=0).max() > 3
    ]
    for outline in 2, 0:  # all outlines first, so that coinciding paths stay visible
        for trajectory, pixels in moving:
            width = max(1, round(trajectory.weight * scale))
            draw_line(
                image, pixels, OUTLINE_COLOUR if outline else trajectory.colour, width + outline
            )
    for trajectory, pixels in moving:
        draw_dot(image, pixels[-1], trajectory.colour, trajectory.weight * scale / 2 + 2)
    label_positions: list[NDArray] = []
    for trajectory, pixels in reversed(drawn):  # of two overlapping labels, the later is drawn
        if trajectory.label and all(
            (abs(pixels[-1] - other) > (30, 13)).any() for other in label_positions
        ):
            draw_text(image, pixels[-1], trajectory.label)
            label_positions.append(pixels[-1])


def _to_fixed_point(pixels: NDArray) -> NDArray[np.int32]:
    return (np.clip(pixels, -(2**14), 2**14) * 2**_SHIFT).round().astype(np.int32)
