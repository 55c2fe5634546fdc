"""ROS's tree of coordinate frames, in which each frame has a pose in its parent."""

from array import array
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.lidar.trajectories import sample_poses
from occ4d.datasets.readers.nuscenes_index import to_pose_matrices
from occ4d.errors import Occ4dError


class TransformTree:
    def __init__(self) -> None:
        self.parents: dict[str, str] = {}
        self.static_frames: set[str] = set()
        # By child frame: rows of time, x, y, z, qw, qx, qy, qz. A long bag has millions.
        self.rows: dict[str, array] = defaultdict(partial(array, "d"))

    def add(self, parent: str, child: str, time: float | None, shift: Any, rotation: Any) -> None:
        """Add the pose of `child` at `time` seconds, or at all times if that is None."""
        parent, child = parent.lstrip("/"), child.lstrip("/")  # ROS 1 may have the slash
        if self.parents.setdefault(child, parent) == parent:
            quaternion = rotation.w, rotation.x, rotation.y, rotation.z
            self.rows[child].extend((time or 0.0, shift.x, shift.y, shift.z, *quaternion))
            if time is None:
                self.static_frames.add(child)

    def find_world_frame(self, frame: str) -> str | None:
        """Return the fixed frame in which `frame` moves, or None if it never moves.

        That is `odom` if it is an ancestor, since poses in `map` jump when they are corrected.
        """
        chain = self._list_ancestors(frame)
        moving = [n for n, child in enumerate(chain[:-1]) if not self._is_constant(child)]
        if not moving:
            return None
        return next((name for name in chain[moving[0] + 1 :] if name.endswith("odom")), chain[-1])

    def look_up(self, target: str, frame: str, times: NDArray, source: str) -> NDArray[np.float64]:
        """Return (N, 4, 4) `target_from_frame` at `times`, as `sample_poses` does."""
        chains = self._list_ancestors(target), self._list_ancestors(frame)
        if (common := next((name for name in chains[1] if name in chains[0]), None)) is None:
            raise Occ4dError(
                f"{source} does not connect the scans' frame {frame!r} to {target!r}. Record "
                "/tf_static, give the LiDAR's poses with --poses, or estimate them with --odometry."
            )
        common_from = [np.tile(np.eye(4), (len(times), 1, 1)) for _ in chains]
        for side, chain in enumerate(chains):
            for child in chain[: chain.index(common)]:
                common_from[side] = self._sample(child, times, source) @ common_from[side]
        return np.linalg.inv(common_from[0]) @ common_from[1]

    def _list_ancestors(self, frame: str) -> list[str]:
        """Return `frame` and its ancestors, the root last."""
        chain = [frame.lstrip("/")]
        while (parent := self.parents.get(chain[-1])) is not None and parent not in chain:
            chain.append(parent)
        return chain

    def _get_rows(self, child: str) -> NDArray[np.float64]:
        return np.frombuffer(self.rows[child]).reshape(-1, 8)

    def _is_constant(self, child: str) -> bool:
        """ROS 1 often repeats a static transform on /tf."""
        return child in self.static_frames or not np.ptp(self._get_rows(child)[:, 1:], axis=0).any()

    def _sample(self, child: str, times: NDArray, source: str) -> NDArray[np.float64]:
        rows = self._get_rows(child)
        is_valid = np.isfinite(rows).all(1) & (abs(np.linalg.norm(rows[:, 4:], axis=1) - 1) < 0.01)
        if not is_valid.any():
            raise Occ4dError(f"{source} has no finite pose with a unit quaternion. Use --odometry.")
        rows = rows[is_valid]  # an estimator may publish others until it has started
        if self._is_constant(child):
            return to_pose_matrices(rows[-1, 1:])
        rows = rows[np.unique(rows[:, 0], return_index=True)[1]]
        return sample_poses(rows[:, 0], to_pose_matrices(rows[:, 1:]), times, source)
