"""Group dense occupancy into instances by backward flow, as for OCFNet and similar models.

A voxel's flow points to where the centre of its object was one frame earlier. Every occupied voxel
ends in exactly one instance, so grouping leaves the foreground's IoU as it is.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from occ4d.geometry.grid import Grid

VOTE_CELL = 0.4  # metres, into which votes are binned
VOTE_RADIUS = 1.0  # metres within which votes are for one centre
TRACK_RADIUS = 2.0  # metres from an instance's voxels within which a vote continues it


def group_by_flow(voxels: list[NDArray], flows: list[NDArray], grid: Grid) -> list[NDArray]:
    """Return the instance id of each voxel. Ids start at 0 and are consistent across frames.

    Args:
        voxels: each frame's (V,) flat indices.
        flows: their (V, 3) flow, in metres.
    """
    frame_ids: list[NDArray] = []
    instance_count, previous_points = 0, np.empty((0, 3))
    for frame_voxels, flow in zip(voxels, flows, strict=True):
        points = grid.compute_voxel_centres(frame_voxels)
        votes, instance_ids = points + flow, np.full(len(frame_voxels), -1)
        if len(previous_points):
            _, nearest = KDTree(previous_points).query(votes, distance_upper_bound=TRACK_RADIUS)
            instance_ids = np.append(frame_ids[-1], -1)[nearest]
        if (is_new := instance_ids < 0).any():
            instance_ids[is_new] = instance_count + _cluster_votes(votes[is_new])
            instance_count = instance_ids.max() + 1
        frame_ids.append(instance_ids)
        previous_points = points
    return frame_ids


def _cluster_votes(votes: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return each vote's cluster by quick shift, which assigns it to a peak of the vote density."""
    cells, cell_indices, counts = np.unique(
        np.floor(votes / VOTE_CELL), axis=0, return_inverse=True, return_counts=True
    )
    pairs = KDTree(cells * VOTE_CELL).query_pairs(VOTE_RADIUS, output_type="ndarray")
    one, other = np.concatenate([pairs, pairs[:, ::-1]]).T
    density = counts + np.bincount(one, counts[other], minlength=len(cells))
    order = np.lexsort([counts, density])
    rank = np.argsort(order)
    highest = rank.copy()
    np.maximum.at(highest, one, rank[other])
    peak = order[highest]
    while (peak != peak[peak]).any():
        peak = peak[peak]
    return np.unique(peak, return_inverse=True)[1][cell_indices.ravel()]
