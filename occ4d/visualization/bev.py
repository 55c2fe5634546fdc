"""Bird's-eye views: forward is up and left is left."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from occ4d.geometry.grid import Grid
from occ4d.visualization import ego, marks
from occ4d.visualization.clips import WHITE, Colour, Labels

DARKEST_SHADE = 0.55  # brightness factor at the top of the grid
RING_SPACINGS = (1, 2, 5, 10, 20, 50, 100)  # metres
RING = (205, 205, 205)


def find_top_labels(labels: Labels, free: int) -> tuple[Labels, NDArray[np.int64]]:
    """Return each (X, Y) column's highest occupied label, or `free`, and its depth from the top."""
    depth = (labels[..., ::-1] != free).argmax(-1)
    return np.take_along_axis(labels[..., ::-1], depth[..., None], axis=-1)[..., 0], depth


def render_top_view(labels: Labels, palette: Sequence[Sequence[int]]) -> NDArray[np.uint8]:
    """Return (X, Y, 3) RGB of each column's highest occupied voxel, darker the higher it is."""
    top, depth = find_top_labels(labels, free := len(palette) - 1)
    shade = np.where(top != free, np.linspace(DARKEST_SHADE, 1, labels.shape[-1])[depth], 1)
    return (np.array(palette)[top] * shade[..., None]).astype(np.uint8)[::-1, ::-1]


class TopView:
    """A grid from above, at the integer number of pixels per voxel that best matches `size`.

    Args:
        rings: draw range rings and do not shade by height, for a few objects in empty space.
    """

    def __init__(self, grid: Grid, size: int, rings: bool = False) -> None:
        self.grid, self.rings = grid, rings
        self.zoom = max(1, round(size / max(grid.shape[:2])))

    def project(self, points: NDArray) -> NDArray:
        """Return the (..., 2) columns and rows of (..., 3) points in metres."""
        from_corner = np.add(self.grid.origin, self.grid.extent) - points
        return from_corner[..., 1::-1] * self.zoom / self.grid.voxel_size - 0.5

    def draw(self, labels: Labels, palette: Sequence[Colour]) -> NDArray[np.uint8]:
        """Draw (X, Y, Z) labels as (rows, columns, 3) RGB. The last label is free space."""
        if self.rings:
            top, _ = find_top_labels(labels, len(palette) - 1)
            return self.finish(np.array(palette, np.uint8)[top])
        return self.finish(render_top_view(labels, palette)[::-1, ::-1])

    def finish(self, colours: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Enlarge the columns' (X, Y, 3) colours to an image, and draw the rings and the ego."""
        image = colours[::-1, ::-1].repeat(self.zoom, 0).repeat(self.zoom, 1)
        if self.rings:
            max_radius = max(self.grid.extent[:2]) / 2
            spacing = min(RING_SPACINGS, key=lambda candidate: abs(max_radius / candidate - 2.5))
            for radius in range(spacing, int(max_radius), spacing):
                marks.draw_line(image, self.project(radius * marks.CIRCLE), RING, 1)
                marks.draw_text(
                    image, self.project(np.array([radius, 0, 0])), f"{radius} m", "grey"
                )
        marks.draw_polygon(image, self.project(np.array(ego.OUTLINE)), WHITE)
        return image
