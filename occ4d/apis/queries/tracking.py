"""The velocities of objects between consecutive frames. Lengths are in metres."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from occ4d.apis.queries.columns import Columns

MAX_SPEED = 50.0  # m/s
MAX_ACCELERATION = 8.0  # m/s²
CLASS_OFFSET = 1e6  # metres
CANDIDATE_COUNT = 48  # nearest objects of the next frame that one object may continue as
DISTANCE_COST, SIZE_COST = 0.05, 1.0  # per metre, and per log ratio of the column counts
MAX_SIZE_RATIO = 2.0  # of a pair that no third frame confirms


class Links(NamedTuple):
    """L pairs of an object in one frame and in the next, as (L,) indices.

    `is_confirmed` is True where the pair's velocity also predicts an object in a third frame.
    """

    sources: NDArray[np.intp]
    targets: NDArray[np.intp]
    is_confirmed: NDArray[np.bool_]


class Motion(NamedTuple):
    """The `objects` of `frame` move at (M, 2) `velocities` from frame `interval` to the next."""

    interval: int
    frame: int
    objects: NDArray[np.intp]
    velocities: NDArray[np.float64]


class Tracker:
    """Associates the objects of consecutive frames.

    Args:
        objects: one group for each object, in each frame.
        times: of the frames, in seconds.
        free: the free label if `Columns.identities` are class labels, or None if they identify
            objects. Objects with that label are uncertain, so only like ones link, if confirmed.
    """

    def __init__(
        self,
        objects: Sequence[Columns],
        times: Sequence[float],
        voxel_size: float,
        free: int | None,
    ) -> None:
        self.objects, self.times, self.voxel_size = objects, times, voxel_size
        self.free = free
        self.centroids = [columns.compute_centroids() for columns in objects]
        # With the class as a third coordinate, a search finds only objects of one class.
        self.trees = [
            KDTree(np.column_stack([centroids, CLASS_OFFSET * columns.identities]))
            for centroids, columns in zip(self.centroids, objects, strict=True)
        ]
        link = self._link_by_identity if free is None else self._link_by_motion
        self.links = [link(interval) for interval in range(len(objects) - 1)]

    def iter_motions(self, interval: int) -> Iterator[Motion]:
        """Yield the motions of the objects of both frames of an interval.

        An object without a confirmed link also continues at the velocity that it has on its other
        side in time, or else stays in place, so that a wrong link cannot remove it.
        """
        links = self.links[interval]
        for side, linked in enumerate([links.sources, links.targets]):
            frame, adjacent = interval + side, interval + 2 * side - 1
            yield Motion(interval, frame, linked, self._compute_velocities(interval))
            velocities = np.zeros_like(self.centroids[frame])
            if 0 <= adjacent < len(self.links):
                velocities[self.links[adjacent][1 - side]] = self._compute_velocities(adjacent)
            remaining = np.delete(np.arange(len(velocities)), linked[links.is_confirmed])
            yield Motion(interval, frame, remaining, velocities[remaining])

    def _compute_velocities(self, interval: int) -> NDArray[np.float64]:
        sources, targets, _ = self.links[interval]
        shifts = self.centroids[interval + 1][targets] - self.centroids[interval][sources]
        return shifts / (self.times[interval + 1] - self.times[interval])

    def _link_by_identity(self, interval: int) -> Links:
        first, second = (columns.identities for columns in self.objects[interval : interval + 2])
        _, sources, targets = np.intersect1d(first, second, return_indices=True)
        return Links(sources, targets, np.ones(len(sources), bool))

    def _link_by_motion(self, interval: int) -> Links:
        """Link one to one, cheapest first: the stationary objects, then all that remain."""
        duration = self.times[interval + 1] - self.times[interval]
        is_free = [np.ones(len(self.centroids[interval + side]), bool) for side in (0, 1)]
        links = []
        for is_stationary in True, False:
            max_distance = self.voxel_size if is_stationary else MAX_SPEED * duration
            sources, targets = self._find_candidates(interval, is_free, max_distance)
            costs, is_confirmed = self._compute_costs(interval, sources, targets)
            rows = np.argsort(costs, kind="stable")
            rows = rows[is_confirmed[rows] if is_stationary else np.isfinite(costs[rows])]
            candidates = (values[rows].tolist() for values in (sources, targets, is_confirmed))
            for source, target, confirmed in zip(*candidates, strict=True):
                if is_free[0][source] and is_free[1][target]:
                    is_free[0][source] = is_free[1][target] = False
                    links.append((source, target, confirmed))
        table = np.array(links, np.intp).reshape(-1, 3)
        return Links(table[:, 0], table[:, 1], table[:, 2] > 0)

    def _find_candidates(
        self, interval: int, is_free: Sequence[NDArray[np.bool_]], max_distance: float
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        sources, targets = map(np.flatnonzero, is_free)
        distances, nearest = KDTree(self.centroids[interval + 1][targets]).query(
            self.centroids[interval][sources], CANDIDATE_COUNT, distance_upper_bound=max_distance
        )
        rows, ranks = np.isfinite(distances).nonzero()
        return sources[rows], targets[nearest[rows, ranks]]

    def _compute_costs(
        self, interval: int, sources: NDArray[np.intp], targets: NDArray[np.intp]
    ) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Return each pair's cost, and whether the frame before or after confirms it.

        Flicker pairs up unrelated fragments, so an unconfirmed pair of unlike objects costs inf.
        """
        first, second = self.objects[interval : interval + 2]
        start, end = self.times[interval : interval + 2]
        positions = self.centroids[interval][sources]
        shifts = self.centroids[interval + 1][targets] - positions
        size_changes = np.abs(np.log(first.sizes[sources] / second.sizes[targets]))
        classes = first.identities[sources], second.identities[targets]
        costs = DISTANCE_COST * np.hypot(*shifts.T) + SIZE_COST * size_changes
        is_confirmed = np.zeros(len(costs), bool)
        for frame in {interval - 1, interval + 2} & set(range(len(self.times))):
            time = self.times[frame]
            tolerance = MAX_ACCELERATION * (time - start) * (time - end) / 2 + self.voxel_size
            expected = positions + shifts * (time - start) / (end - start)
            expected = np.column_stack([expected, CLASS_OFFSET * classes[frame > interval]])
            errors, _ = self.trees[frame].query(expected, distance_upper_bound=tolerance)
            costs += errors.clip(max=tolerance)
            is_confirmed |= np.isfinite(errors)
        is_similar = np.equal(*classes) & (size_changes <= np.log(MAX_SIZE_RATIO))
        is_uncertain = (classes[0] == self.free) | (classes[1] == self.free)
        is_valid = np.where(is_uncertain, is_similar & is_confirmed, is_similar | is_confirmed)
        return np.where(is_valid, costs, np.inf), is_confirmed & is_valid
