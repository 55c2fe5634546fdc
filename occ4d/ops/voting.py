"""The most frequent label among the points of each voxel."""

import numpy as np
from numpy.typing import NDArray

from occ4d.ops.cpu import helper


@helper
def find_majority_points(voxels: NDArray, labels: NDArray, voxel_count: int) -> NDArray[np.int32]:
    """Return the index of one point of each voxel: the first that has its most frequent label.

    The lowest label wins a tie.

    Args:
        voxels: (P,) flat indices below `voxel_count`. A point with a negative one is left out.
        labels: (P,) uint8.
    """
    # Each voxel's points form a linked list of 1-based indices, which avoids sorting them.
    heads, links = np.zeros(voxel_count, np.int32), np.empty(len(voxels), np.int32)
    winners, count = np.empty(len(voxels), np.int32), 0
    for point, voxel in enumerate(voxels):
        if voxel >= 0:
            if heads[voxel] == 0:
                winners[count], count = point, count + 1
            links[point], heads[voxel] = heads[voxel], point + 1
    votes = np.zeros(256, np.int32)
    for row in range(count):
        head = heads[voxels[winners[row]]] - 1
        point = best = head
        while point >= 0:
            label, best_label = labels[point], labels[best]
            votes[label] += 1
            if votes[label] + (label <= best_label) > votes[best_label]:
                best = point
            point = links[point] - 1
        winners[row], point = best, head
        while point >= 0:
            votes[labels[point]], point = 0, links[point] - 1
    return winners[:count].copy()
