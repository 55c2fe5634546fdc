"""A bird's-eye map of the roads around a drive."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from occ4d.errors import ArgumentError

MAP_VALUES = ("nothing", "road", "walkway", "crossing", "road divider", "lane divider")
CROP_SIZE = 640  # pixels along each side of a model's input
CROP_RESOLUTION = 3.0  # pixels per metre, so that it reaches 106 m from the ego


@dataclass(frozen=True, eq=False)
class RasterMap:
    """Row i and column j of `values` cover the world position (x, y) + (i, j) / pixels_per_metre.

    Attributes:
        values: (rows, columns) indices into `MAP_VALUES`.
    """

    values: NDArray[np.uint8]
    x: float
    y: float
    pixels_per_metre: float

    def __post_init__(self) -> None:
        values = np.asarray(self.values)
        if not (values.ndim == 2 and values.size and values.dtype.kind in "iu"):
            raise ArgumentError("A map's `values` must be one integer for each pixel.")
        if values.min() < 0 or values.max() >= len(MAP_VALUES):
            raise ArgumentError(
                f"A map has values from {values.min()} to {values.max()}. Use "
                f"{', '.join(f'{value} {name}' for value, name in enumerate(MAP_VALUES))}."
            )
        placement = self.x, self.y, self.pixels_per_metre
        if not (np.isfinite(placement).all() and self.pixels_per_metre > 0):
            raise ArgumentError(
                "A map needs finite `x` and `y`, and a positive `pixels_per_metre`."
            )
        object.__setattr__(self, "values", values.astype(np.uint8, copy=False))

    def crop(self, world_from_ego: NDArray) -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
        """Return the pixels around a (4, 4) pose, and the (4, 4) affine `pixel_from_world`.

        The crop keeps the map's axes, so that sampling it adds no error at `CROP_RESOLUTION`.
        """
        origin = np.array([self.x, self.y])
        first = np.round((world_from_ego[:2, 3] - origin) * CROP_RESOLUTION) - CROP_SIZE // 2
        centres = first[:, None] + np.arange(CROP_SIZE) + 0.5
        indices = np.floor(centres * self.pixels_per_metre / CROP_RESOLUTION).astype(np.int64)
        last = np.array(self.values.shape)[:, None] - 1
        (rows, columns), is_inside = indices.clip(0, last), (indices >= 0) & (indices <= last)
        pixels = self.values[np.ix_(rows, columns)] * np.outer(*is_inside)
        pixel_from_world = np.diag([CROP_RESOLUTION, CROP_RESOLUTION, 1, 1])
        pixel_from_world[:2, 3] = -origin * CROP_RESOLUTION - first
        return pixels, pixel_from_world
