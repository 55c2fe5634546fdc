"""Poses for a log that has none, from small_gicp's registration of each scan to a local map."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.lidar.log import Cloud
from occ4d.errors import Occ4dError

MIN_RANGE = 2.5  # metres; nearer points may be the vehicle's, and would hold the pose in place
COARSE_RESOLUTION, FINE_RESOLUTION, MAP_RESOLUTION = 0.5, 0.3, 1.0  # metres
MIN_POINT_COUNT, MIN_INLIER_FRACTION = 100, 0.3
MAX_GUESS_ERROR = 2.0  # metres by which a step may differ from its guess
MAX_SPEED = 35.0  # m/s up to which the first step is searched, along each of ±x and ±y
HINT = "Another LiDAR odometry tool, such as KISS-ICP, can write a TUM or KITTI file for --poses."


def estimate_poses(clouds: Iterable[Cloud], times: NDArray, name: str) -> NDArray[np.float64]:
    """Return the (N, 4, 4) poses of the N `clouds` in the first one's frame."""
    try:
        import small_gicp
    except ImportError:
        raise Occ4dError(
            f"{name} has no poses, and estimating them needs `pip install small-gicp`. {HINT}"
        ) from None
    local_map, poses = small_gicp.GaussianVoxelMap(MAP_RESOLUTION), [np.eye(4)]
    local_map.set_lru(horizon=20, clear_cycle=10)
    previous: Any = None
    for frame, (source, points, _) in enumerate(clouds):
        points = points[np.linalg.norm(points, axis=1) > MIN_RANGE].astype(float)
        # Rings on the ground match best without any motion, so the coarse step leaves them out.
        upper_points = points[points[:, 2].argsort(stable=True)[int(0.6 * len(points)) :]]
        if len(upper_points) < MIN_POINT_COUNT:
            raise Occ4dError(f"{source} (frame {frame}) has too few points for odometry. {HINT}")
        upper, tree = small_gicp.preprocess_points(upper_points, COARSE_RESOLUTION)
        scan = small_gicp.preprocess_points(points, FINE_RESOLUTION)[0]
        if frame:
            align = partial(small_gicp.align, previous[0], upper, previous[1])
            steps = [
                align(guess, max_correspondence_distance=MAX_GUESS_ERROR).T_target_source
                for guess in _propose_steps(poses, times)
            ]
            refined = [align(step, max_correspondence_distance=COARSE_RESOLUTION) for step in steps]
            step = max(refined, key=lambda result: result.num_inliers).T_target_source
            result = small_gicp.align(local_map, scan, poses[-1] @ step)
            if result.num_inliers < MIN_INLIER_FRACTION * scan.size():
                raise Occ4dError(f"Odometry lost the poses at {source} (frame {frame}). {HINT}")
            poses.append(result.T_target_source.copy())
        local_map.insert(scan, poses[-1])
        previous = upper, tree
    return np.array(poses)


def _propose_steps(poses: list[NDArray], times: NDArray) -> list[NDArray]:
    """Return (4, 4) guesses of the next step: the last one again, or at first many."""
    if len(poses) > 1:
        return [np.linalg.inv(poses[-2]) @ poses[-1]]
    lengths = np.arange(MAX_GUESS_ERROR, MAX_SPEED * min(times[1] - times[0], 1), MAX_GUESS_ERROR)
    guesses = np.tile(np.eye(4), (1 + 4 * len(lengths), 1, 1))
    guesses[1:, :2, 3] = np.kron(lengths[:, None], [(1, 0), (-1, 0), (0, 1), (0, -1)])
    return list(guesses)
