"""Augmentations of a training window of semantic grids that keep its geometry consistent."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from occ4d.datasets.transforms.occupancy import POSE_KEYS, Record
from occ4d.errors import Occ4dError
from occ4d.registry import TRANSFORMS


@TRANSFORMS.register_module()
class RandomHorizons:
    """Keep random future frames, for a model that forecasts any horizon. It must precede loading.

    Args:
        halving: seconds ahead at which a frame is half as likely as the first.
        consecutive: this many first frames are kept as well, so that objects can be tracked.
    """

    def __init__(self, frames: int = 2, halving: float = 3.0, consecutive: int = 0) -> None:
        self.frames, self.halving, self.consecutive = frames, halving, consecutive

    def __call__(self, record: Record) -> Record:
        history, times = record["layout"].history, record["times"]
        is_new_frame = np.diff(times[history - 1 :]) > 0  # padding repeats a drive's last frame
        weights = (is_new_frame + 1e-6) / (1 + (times[history:] / self.halving) ** 4)
        first = min(self.consecutive, len(weights))
        weights, future_steps = weights[first:], np.arange(first)
        if count := min(self.frames, len(weights)):
            drawn = record["rng"].choice(
                len(weights), count, replace=False, p=weights / weights.sum()
            )
            future_steps = np.append(future_steps, first + np.sort(drawn))
        kept = [*range(history), *(history + future_steps)]
        return record | dict(
            layout=replace(record["layout"], future=len(future_steps)),
            label_paths=[record["label_paths"][frame] for frame in kept],
            world_from_ego=record["world_from_ego"][kept],
            times=times[kept],
            commands=record["commands"][future_steps],
        )


@TRANSFORMS.register_module()
class RandomFrameRate:
    """Scale the times by a log-uniform factor, as if the frames came faster or slower."""

    def __init__(self, factors: Sequence[float] = (0.2, 1.25), probability: float = 0.25) -> None:
        self.factors, self.probability = factors, probability

    def __call__(self, record: Record) -> Record:
        if record["rng"].random() >= self.probability:
            return record
        return record | dict(
            times=record["times"] * np.exp(record["rng"].uniform(*np.log(self.factors)))
        )


@TRANSFORMS.register_module()
class RandomTurn:
    """Rotate all grids and ego frames about z by a multiple of 90° (180° on an oblong grid).

    The sample is marked `turned`, since its vehicle no longer faces along x.
    """

    def __init__(self, probability: float = 0.25) -> None:
        self.probability = probability

    def __call__(self, record: Record) -> Record:
        grid, rng = record["layout"].grid, record["rng"]
        if not all(math.isclose(grid.origin[axis], -grid.extent[axis] / 2) for axis in (0, 1)):
            raise Occ4dError("RandomTurn needs a centred grid. Remove it from the pipeline.")
        if rng.random() >= self.probability:
            return record
        quarters = int(rng.integers(1, 4)) if grid.shape[0] == grid.shape[1] else 2
        turned_from_ego = np.eye(4)
        turned_from_ego[:2, :2] = np.linalg.matrix_power([[0, -1], [1, 0]], quarters)
        grids = [key for key in ("occupancy", "history", "observed") if key in record]
        return record | dict(
            {key: np.ascontiguousarray(np.rot90(record[key], quarters, (1, 2))) for key in grids},
            **{key: record[key] @ turned_from_ego.T for key in POSE_KEYS if key in record},
            turned=True,
        )


@TRANSFORMS.register_module()
class RandomPoseNoise:
    """Add Gaussian errors in x, y and yaw to all poses but the present one.

    Args:
        max_deviation: a window's deviation is uniform up to this, in metres and degrees.
    """

    def __init__(self, max_deviation: float = 0.5, probability: float = 0.2) -> None:
        self.max_deviation, self.probability = max_deviation, probability

    def __call__(self, record: Record) -> Record:
        rng, poses = record["rng"], record["world_from_ego"]
        if rng.random() >= self.probability:
            return record
        noise = rng.normal(scale=rng.uniform(0, self.max_deviation), size=(len(poses), 3))
        noise[record["layout"].history - 1] = 0
        errors = np.tile(np.eye(4), (len(poses), 1, 1))
        errors[:, :2, 3] = noise[:, :2]
        errors[:, :3, :3] = Rotation.from_euler("z", noise[:, 2:], degrees=True).as_matrix()
        return record | dict(world_from_ego=poses @ errors)
