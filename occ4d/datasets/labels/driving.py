"""Planning data of a drive: its driving commands, and the traffic for collision checks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.readers.nuscenes_index import to_pose_matrices
from occ4d.structures import LEFT, RIGHT, STRAIGHT

COMMAND_SECONDS = 3.0  # the look-ahead time of a command
COMMAND_METRES = 2.0  # the lateral offset after that time that counts as a turn


def compute_commands(
    world_from_ego: NDArray[np.float64], period: float, lidar: Sequence[float]
) -> NDArray[np.int64]:
    """Return the (N,) command of each of a drive's (N, 4, 4) poses.

    The look-ahead is clipped at the last frame. As in the info pickles, the LiDAR's path is used;
    `lidar` is its position in the ego frame.
    """
    last = len(world_from_ego) - 1
    target_frames = np.minimum(np.arange(last + 1) + round(COMMAND_SECONDS / period), last)
    positions = world_from_ego[:, :3] @ [*lidar, 1]
    lateral_offsets = ((positions[target_frames] - positions) * world_from_ego[:, :3, 1]).sum(-1)
    turns = [lateral_offsets <= -COMMAND_METRES, lateral_offsets >= COMMAND_METRES]
    return np.select(turns, [RIGHT, LEFT], STRAIGHT)


def select_traffic(boxes: NDArray, categories: Sequence[str]) -> NDArray:
    """Return the vehicles and pedestrians among `BOX` records of nuScenes' `categories`."""
    is_traffic = np.array([name.startswith(("vehicle.", "human.")) for name in categories], bool)
    return boxes[is_traffic[boxes["category"]]]


def compute_footprints(
    traffic: NDArray, frames: NDArray, world_from_present: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return (M, 6) rows of index in `frames`, x, y, heading, length and width.

    `traffic` has a scene's `BOX` records. The rows are in the present ego frame.
    """
    steps, boxes = select_frames(traffic, frames)
    return project_boxes(steps, boxes, np.linalg.inv(world_from_present))


def select_frames(boxes: NDArray, frames: NDArray) -> tuple[NDArray[np.int64], NDArray]:
    """Return the (M,) indices in `frames` and the `BOX` records of those frames' sorted `boxes`."""
    starts, ends = (np.searchsorted(boxes["frame"], frames, side) for side in ("left", "right"))
    rows = np.concatenate(list(map(np.arange, starts, ends)))
    return np.arange(len(frames)).repeat(ends - starts), boxes[rows]


def project_boxes(steps: NDArray, boxes: NDArray, ego_from_world: NDArray) -> NDArray[np.float64]:
    """Return (M, 6) rows of step, x, y, heading, length and width, by one pose or (M, 4, 4)."""
    poses = ego_from_world @ to_pose_matrices(boxes["pose"])
    headings = np.arctan2(poses[:, 1, 0], poses[:, 0, 0])
    return np.column_stack([steps, poses[:, :2, 3], headings, boxes["size"][:, :2]])
