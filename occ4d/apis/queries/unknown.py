"""The cells of the ground raster in which a vehicle would enter unknown space."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from occ4d.apis.queries.columns import Columns, get_tile_keys
from occ4d.apis.queries.frames import Frame
from occ4d.apis.queries.ground import Ground

FOOTPRINT_MARGIN = 1.5  # voxels around the vehicle, beyond its contact distance to a cell


def find_unobserved_points(history: Sequence[Frame], points: NDArray) -> NDArray[np.bool_]:
    """Return whether each of (..., 3) points has a known label in no history frame."""
    return np.all([np.logical_or(*frame.classify_points(points)) for frame in history], axis=0)


def iter_unknown_columns(
    history: Sequence[Frame], frames: Sequence[Frame], ground: Ground, box: NDArray
) -> Iterator[tuple[Columns, float, float]]:
    """Yield unknown columns, with the start and end of the period in which they are unknown.

    Between two frames, a column is unknown if it is outside both or labelled unknown in either.
    The space that the vehicle occupies at present is known.

    Args:
        box: (2, 3) the vehicle's lowest and highest corner.
    """
    has_unknown_labels = any(frame.has_unknown_labels for frame in [*history, *frames])
    heights = _sample_heights(frames[0], ground, box, has_unknown_labels)
    points = np.stack(np.broadcast_arrays(ground.x, ground.y, ground.elevation + heights), -1)
    is_exempt = _rasterise_footprint(ground, box, np.eye(4))
    is_observed = ~find_unobserved_points(history, points).any(0) | is_exempt
    # Ground that the forecast contains below or above the history grids continues a known road.
    is_continued = ground.has_surface & ~is_observed
    grid, clamped = frames[0].grid, points[:, is_continued]
    limits = grid.origin[2] + np.array([grid.voxel_size, grid.extent[2] - grid.voxel_size])
    clamped[..., 2] = clamped[..., 2].clip(*limits)
    is_unobserved = ~is_observed
    is_unobserved[is_continued] = find_unobserved_points(history, clamped).any(0)
    is_unobserved[[0, -1]] = is_unobserved[:, [0, -1]] = True

    def group(mask: NDArray[np.bool_]) -> Columns:
        rows, columns = np.divmod(np.flatnonzero(mask), mask.shape[1])
        positions = np.stack([ground.x[rows, 0], ground.y[0, columns]], 1)
        return Columns.from_keys(positions, np.ones(len(rows)), get_tile_keys(rows, columns))

    yield group(is_unobserved), 0.0, frames[-1].time
    masks = []
    for frame in frames:
        is_outside, is_labelled = frame.classify_points(points)
        # Where the history shows the rest, a frame need only contain some of the vehicle's height.
        is_outside = np.where(is_observed, is_outside.all(0), is_outside.any(0)) & ~is_unobserved
        # A grid that starts at the sensor never contains the rear of its own vehicle.
        is_outside &= ~_rasterise_footprint(ground, box, frame.pose)
        masks.append((frame.time, is_outside, is_labelled.any(0) & ~is_unobserved & ~is_exempt))
        yield group(is_outside), frame.time, frame.time
    for (start, *first), (end, *second) in pairwise(masks):
        yield group(first[0] & second[0] | first[1] | second[1]), start, end


def _sample_heights(frame: Frame, ground: Ground, box: NDArray, is_dense: bool) -> NDArray:
    """Return (N, 1, 1) z values in the part of the vehicle that the present grid contains.

    Without unknown labels the two ends suffice, because a grid is convex.
    """
    grid = frame.grid
    floor = grid.origin[2] if ground.level is None else ground.level
    bottom, ceiling = max(box[0, 2], floor), grid.origin[2] + grid.extent[2]
    # Clear of the space under the surface, but inside the grid if the box's bottom is.
    low = min(bottom + 0.95 * grid.voxel_size, max(bottom, ceiling - grid.voxel_size / 2))
    high = min(box[1, 2], ceiling) - grid.voxel_size / 2
    count = max(2, is_dense * int(np.ceil((high - low) / grid.voxel_size) + 1))
    return np.linspace(low, max(low, high), count)[:, None, None]


def _rasterise_footprint(ground: Ground, box: NDArray, pose: NDArray) -> NDArray[np.bool_]:
    x, y, margin = ground.x - pose[0, 3], ground.y - pose[1, 3], FOOTPRINT_MARGIN * ground.cell_size
    along, across = (
        np.abs(x * pose[0, axis] + (y * pose[1, axis] - box[:, axis].mean()))
        <= np.ptp(box[:, axis]) / 2 + margin
        for axis in (0, 1)
    )
    return along & across
