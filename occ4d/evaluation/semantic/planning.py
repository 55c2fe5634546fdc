"""Scores of a predicted ego path: (F, 2) waypoints in the present ego frame, in metres."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from occ4d.evaluation.protocols import Protocol

EGO_SIZE = np.array([4.084, 1.85])
EGO_OFFSET = np.array([0.5, 0.0])  # of the box's centre from the LiDAR
CELL_SIZE, RASTER_RADIUS = 0.5, 50.0  # of the raster around the present LiDAR


def detect_collisions(
    waypoints: NDArray, footprints: NDArray, lidar: Sequence[float]
) -> NDArray[np.bool_]:
    """Return (F,) whether the ego box, which is never rotated, shares a cell with another box.

    The ego box occupies the raster cells whose centres it covers. The others,
    `OccupancySample.gt_footprints`, occupy every cell that they touch, so that no pedestrian is
    lost between cell centres.
    """
    centres = waypoints[footprints[:, 0].astype(int)] + EGO_OFFSET
    spans = np.ceil(EGO_SIZE / CELL_SIZE).astype(int) + 1
    block = np.indices(spans).reshape(2, -1).T
    cells = (np.floor((centres - EGO_SIZE / 2) / CELL_SIZE)[:, None] + block + 0.5) * CELL_SIZE
    is_covered = (
        (abs(cells - centres[:, None]) <= EGO_SIZE / 2) & (abs(cells) < RASTER_RADIUS)
    ).all(-1)

    # A cell and a box touch unless one of their four axes separates them.
    offsets = cells - (footprints[:, None, 1:3] - lidar[:2])
    cos, sin = np.cos(footprints[:, 3]), np.sin(footprints[:, 3])
    axes = np.moveaxis(np.array([[cos, -sin], [sin, cos]]), -1, 0)  # columns: length and width
    halves, square = footprints[:, None, 4:] / 2, np.full(2, CELL_SIZE / 2)
    touched = (abs(offsets @ axes) < halves + (square @ abs(axes))[:, None]).all(-1)
    touched &= (abs(offsets) < square + halves @ abs(axes).swapaxes(1, 2)).all(-1)
    return np.isin(np.arange(len(waypoints)), footprints[(is_covered & touched).any(-1), 0])


def aggregate_by_convention(
    per_step: NDArray, protocol: Protocol, labels: list[str]
) -> dict[str, dict]:
    """Reduce `per_step` values to horizons by both conventions.

    UniAD takes the last step of a horizon. ST-P3 and VAD average all steps up to it.
    """
    ends = [max(group) for group in protocol.groups]
    conventions = dict(
        uniad=[per_step[end - 1] for end in ends], stp3=[per_step[:end].mean() for end in ends]
    )
    return {
        name: dict(zip(labels, map(float, [*values, np.mean(values)]), strict=True))
        for name, values in conventions.items()
    }
