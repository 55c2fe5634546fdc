"""Baseline occupancy forecasters without weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from occ4d.errors import Occ4dError
from occ4d.geometry.poses import repeat_last_step
from occ4d.geometry.warp import warp_voxels
from occ4d.models.execution import in_full_precision
from occ4d.models.forecaster import OccupancyForecaster
from occ4d.models.movable import adapt_movable_labels, check_movable_labels
from occ4d.registry import MODELS
from occ4d.structures import Forecast, Observation
from occ4d.tracking.motion import confirm_motion, count_periods, draw_objects, estimate_velocities
from occ4d.tracking.tracks import Tracker


@MODELS.register_module()
class CopyLast(OccupancyForecaster):
    """Repeat the present frame. It reads no future pose, so its trajectory counts as predicted."""

    KEEPS_UNKNOWN = True

    def __init__(self, trajectory: str = "predicted", **common: Any) -> None:
        super().__init__(trajectory=trajectory, **common)

    def forecast(self, observation: Observation) -> Forecast:
        return Forecast(observation.occupancy[:, -1:].expand(-1, self.layout.future, -1, -1, -1))


@MODELS.register_module()
class RigidWarp(OccupancyForecaster):
    """Treat the present frame as a static world, and warp it by the future ego poses.

    Space that comes into range is free. A predicted trajectory repeats the last step.
    """

    KEEPS_UNKNOWN = IGNORES_PATH = True

    def forecast(self, observation: Observation) -> Forecast:
        poses, predicted = observation.present_from_future, None
        if poses is None:
            poses = predicted = repeat_last_step(observation.present_from_past, self.layout.future)
        future = [self.warp_window(observation, index, path) for index, path in enumerate(poses)]
        return Forecast(torch.stack(future), present_from_future=predicted)

    def warp_window(self, observation: Observation, index: int, path: Tensor) -> Tensor:
        """Return the (F, X, Y, Z) labels of the batch's window `index` along (F, 4, 4) poses."""
        return self.warp_frame(observation.occupancy[index, -1], path)

    def warp_frame(self, labels: Tensor, path: Tensor) -> Tensor:
        grid, free = self.layout.grid, self.layout.free
        return torch.stack([warp_voxels(labels, pose, grid, outside=free) for pose in path])


@MODELS.register_module()
class TrackedWarp(RigidWarp):
    """`RigidWarp`, with each tracked object moved at its present velocity.

    Args:
        movable: the labels of objects.
        max_distance: the longest step between two frames that tracking searches, in metres.
        margin: voxels by which a moving object grows, since its position is known no better.
    """

    adapt_config = staticmethod(adapt_movable_labels)

    def __init__(
        self,
        movable: Sequence[int] = (),
        max_distance: float = 10.0,
        margin: float = 0.33,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        check_movable_labels(movable, self.layout)
        if not 0 <= margin < 0.5:
            raise Occ4dError(f"model.margin is {margin}. Use a value from 0 to below 0.5.")
        self.movable, self.max_distance, self.margin = movable, max_distance, margin

    def get_input_names(self) -> set[str]:
        return super().get_input_names() | {"times"}

    @in_full_precision
    def warp_window(self, observation: Observation, index: int, path: Tensor) -> Tensor:
        frames, grid, history = observation.occupancy[index], self.layout.grid, self.layout.history
        if not self.movable or history == 1:
            return self.warp_frame(frames[-1], path)
        assert observation.times is not None
        periods = count_periods(observation.times[index], history)
        ages, poses = -periods[: history - 1].flip(0), observation.present_from_past[index]
        tracker = Tracker(frames[-1], grid, self.movable, self.max_distance)
        objects, earlier = tracker.objects, (frames[:-1].flip(0), poses[:-1].flip(0))
        velocities = estimate_velocities(objects, *tracker.track_history(*earlier, ages), ages)
        is_confirmed = confirm_motion(objects, *earlier, grid, self.layout.free)
        velocities = F.pad(velocities * is_confirmed[:, None], (0, 1))
        is_moving = velocities.any(1)
        background = frames[-1].clone()
        background[objects.voxels[is_moving[objects.voxel_owners]].unbind(1)] = self.layout.free
        future = zip(self.warp_frame(background, path), periods[history:], path, strict=True)
        return torch.stack(
            [
                draw_objects(
                    labels,
                    frames[-1],
                    objects,
                    is_moving,
                    time * velocities,
                    pose,
                    grid,
                    self.margin,
                )
                for labels, time, pose in future
            ]
        )
