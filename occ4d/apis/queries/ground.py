"""The height of the ground, on a raster in the present frame. Lengths are in metres."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from occ4d.apis.queries.frames import Frame
from occ4d.ops import cpu

MAX_GRADE = 0.15  # by which the ground may rise or fall where no frame contains it
MIN_LAYER_GAP = 1.5  # between two surfaces of one cell that are not the same ground
VEHICLE_RADIUS = 12.0  # around the present pose, which the raster covers even outside the grids
SEARCH_RADIUS, MIN_COVERAGE = 15, 0.15  # in voxels, and as a fraction of the columns within it


class Ground:
    """Elevation relative to the ground under the present pose, over all history grids.

    The raster's cells are the present grid's columns, and its outermost cells lie outside every
    history grid.

    Args:
        is_ground: (256,) for each label.

    Attributes:
        x, y: (R, 1) and (1, C) cell centres.
        level: the z of the ground under the present pose, or None if no frame contains ground.
        surfaces: by a frame's time, the (2, X, Y) z indices of the top of each column's first and
            last run of ground voxels; 0 without any.
        has_surface: (R, C) whether a frame has ground in or beside a cell.
        elevation: (R, C) best estimate.
        lowest, highest: (R, C) bounds, which widen away from ground voxels.
    """

    def __init__(
        self, history: Sequence[Frame], frames: Sequence[Frame], is_ground: NDArray[np.bool_]
    ) -> None:
        self.cell_size = frames[0].grid.voxel_size
        self.surfaces = {
            frame.time: _find_surfaces(frame.labels, is_ground)
            for frame in frames
            if frame.labels is not None
        }
        self.x, self.y = _compute_cell_centres(history)
        self.shape = self.x.size, self.y.size
        distances = np.hypot(self.x, self.y)
        lowest, highest = self._rasterise_surfaces(frames)
        if np.isinf(lowest).all():
            self.level, self.elevation = None, np.zeros(self.shape)
            self.has_surface = np.zeros(self.shape, bool)
            self.lowest, self.highest = -MAX_GRADE * distances, MAX_GRADE * distances
            return

        gaps, (rows, columns) = ndimage.distance_transform_edt(
            np.isinf(lowest), self.cell_size, return_indices=True
        )
        self.has_surface = gaps < 1.5 * self.cell_size
        lowest, highest = lowest[rows, columns], highest[rows, columns]
        origin = self.get_cells(0.0, 0.0)
        self.level = float(min(lowest.flat[origin], highest.flat[origin], key=abs))
        lowest, highest = lowest - self.level, highest - self.level
        # An upper surface, such as an overpass, counts only if the vehicle can drive onto it.
        is_smooth = ndimage.morphological_gradient(highest, 3) <= 2.5 * self.cell_size
        regions, _ = ndimage.label(is_smooth)
        is_connected = is_smooth & (regions == regions.flat[origin])
        is_connected &= abs(highest.flat[origin]) < MIN_LAYER_GAP
        highest = np.where(is_connected | (highest - lowest < MIN_LAYER_GAP), highest, lowest)
        # A road that descends out of the grid continues at its mean grade from the present pose.
        source_distances = distances[rows, columns].clip(self.cell_size)
        grades = (lowest / source_distances).clip(-MAX_GRADE, MAX_GRADE)
        self.elevation = lowest + grades * (distances - source_distances).clip(0)
        # The filters keep an obstacle that has a ground voxel on top of it, or a kerb beside it.
        self.lowest = ndimage.minimum_filter(lowest, 5) - MAX_GRADE * gaps
        self.highest = ndimage.maximum_filter(highest, 3) + MAX_GRADE * gaps

    def get_cells(self, x: Any, y: Any) -> NDArray[np.intp]:
        """Return the flat index of the cell nearest to each position."""
        row, column = (
            np.clip((value - centres.flat[0]) / self.cell_size + 0.5, 0, centres.size - 1)
            for value, centres in [(x, self.x), (y, self.y)]
        )
        return row.astype(np.intp) * self.shape[1] + column.astype(np.intp)

    def find_raised_layers(self, frame: Frame, detects_bumps: bool) -> NDArray[np.int16]:
        """Return each column's (X, Y) lowest z index that is too high to be drivable ground.

        Frames disagree about heights, so only this frame's surfaces count.

        Args:
            detects_bumps: also count a rise of one voxel that has lower ground on both sides.
        """
        first = ndimage.grey_closing(self.surfaces[frame.time][0], 3)  # without small pits
        tops = np.where(first > 0, first, np.int16(2**14))
        layers = ndimage.minimum_filter(tops, 5) + 1  # a slope or a kerb rises by one voxel
        if detects_bumps:
            layers = np.minimum(layers, ndimage.grey_opening(tops, 9))
        return np.where(layers < 2**14, layers, np.int16(0))

    def _rasterise_surfaces(self, frames: Sequence[Frame]) -> tuple[NDArray, NDArray]:
        """Return the z of each cell's lowest and highest surface; infinite if it has none."""
        lowest, highest = np.full(self.shape, np.inf), np.full(self.shape, -np.inf)
        for frame in frames:
            if (surfaces := self.surfaces.get(frame.time)) is not None:
                first, last = surfaces.reshape(2, -1)
                lower, upper = np.flatnonzero(first), np.flatnonzero(last != first)
                rows, columns = np.divmod(np.append(lower, upper), surfaces.shape[2])
                layers = np.append(first[lower], last[upper])
                x, y, z = frame.get_positions(rows + 0.5, columns + 0.5, layers)
                is_inside = (self.x.min() < x) & (x < self.x.max())
                is_inside &= (self.y.min() < y) & (y < self.y.max())
                cells, z = self.get_cells(x, y)[is_inside], z[is_inside]
                np.minimum.at(lowest.reshape(-1), cells, z)
                np.maximum.at(highest.reshape(-1), cells, z)
        return lowest, highest


def infer_ground_label(frame: Frame, free: int) -> int | None:
    """Return the label that is lowest in most columns around the vehicle, if it is below it."""
    if frame.labels is None:
        return None
    x, y, z = (-np.divide(frame.grid.origin, frame.grid.voxel_size)).astype(int).tolist()
    rows, columns = (slice(max(n - SEARCH_RADIUS, 0), max(n + SEARCH_RADIUS, 0)) for n in (x, y))
    labels = frame.labels[rows, columns, : max(z, 0) + 1]
    lowest = np.take_along_axis(labels, (labels < free).argmax(-1, keepdims=True), -1)
    counts = np.bincount(lowest[lowest < free], minlength=1)
    return int(counts.argmax()) if counts.max() > MIN_COVERAGE * lowest.size else None


def _compute_cell_centres(history: Sequence[Frame]) -> tuple[NDArray, NDArray]:
    grid = history[-1].grid
    corners = np.transpose(list(product(*((0, count) for count in grid.shape))))
    positions = np.hstack([frame.get_positions(*corners) for frame in history])
    centres = []
    for values, origin, count in zip(positions[:2], grid.origin, grid.shape, strict=False):
        values = np.append(values, [-VEHICLE_RADIUS, VEHICLE_RADIUS])
        # A history frame further away than one grid length must not enlarge the raster.
        indices = ((values - origin) / grid.voxel_size).clip(-count, 2 * count)
        cells = np.arange(np.floor(indices.min()) - 1, np.ceil(indices.max()) + 1)
        centres.append(origin + (cells + 0.5) * grid.voxel_size)
    return centres[0][:, None], centres[1][None]


@cpu.helper
def _find_surfaces(labels: Any, is_ground: Any) -> Any:
    rows, columns, layers = labels.shape
    surfaces = np.zeros((2, rows, columns), np.int16)
    for x in range(rows):
        for y in range(columns):
            for z in range(layers):
                if is_ground[labels[x, y, z]]:
                    if surfaces[0, x, y] == 0 or surfaces[0, x, y] == z:
                        surfaces[0, x, y] = z + 1
                    surfaces[1, x, y] = z + 1
    return surfaces
