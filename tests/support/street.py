"""A straight street with boxes on it, seen from a standing or a driving ego."""

import numpy as np

from tests.support.small import FREE, LAYOUT, build_pose

CAR, PEDESTRIAN, ROAD, WALKWAY = 4, 7, 11, 13
STREET = dict(LAYOUT, grid=dict(shape=(96, 32, 4), voxel_size=0.5, origin=(-24, -8, -1)))


def draw_street(boxes, ego_step=0):
    """Return ten frames and their poses. The ego advances by `ego_step` voxels a frame.

    Each box is (label, x at the present, y, length, width, step), in voxels.
    """
    labels = np.full((10, *STREET["grid"]["shape"]), FREE, np.uint8)
    labels[..., 0] = ROAD
    for time, frame in enumerate(labels, start=-3):
        for label, x, y, length, width, step in boxes:
            start = x + (step - ego_step) * time
            frame[max(start, 0) : max(start + length, 0), y : y + width, 1:3] = label
    return labels, np.stack([build_pose(x=0.5 * ego_step * time) for time in range(-3, 7)])
