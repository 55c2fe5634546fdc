"""Forecasting a running drive, one frame at a time."""

from copy import copy
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from occ4d.apis import arguments
from occ4d.apis.frames import Frame, check_names
from occ4d.apis.prediction import Prediction
from occ4d.datasets.lidar.log import Scan
from occ4d.datasets.lidar.mounting import Mounting
from occ4d.datasets.lidar.voxeliser import Voxeliser
from occ4d.datasets.readers.occ3d_classes import CLASSES
from occ4d.errors import ArgumentError
from occ4d.geometry.poses import interpolate_poses
from occ4d.geometry.warp import warp_voxels
from occ4d.structures import UNKNOWN_LABEL
from occ4d.structures.raster_map import RasterMap
from occ4d.tasks import OCCUPANCY

if TYPE_CHECKING:
    from occ4d.apis.inferencer import Inferencer

MAX_GAP = 90  # seconds; frames at 10 Hz that are timed in milliseconds lie further apart
GATE = 3.0  # metres from a track's forecast
GATE_PER_METRE = 0.08  # since a camera's error grows with range


class Stream:
    """Call it with each new frame. Frames may come faster than the model's rate, or not at all."""

    def __init__(self, inferencer: "Inferencer") -> None:
        self.inferencer, model = inferencer, inferencer.model
        self.reads_times = model.TASK is OCCUPANCY and "times" in model.get_input_names()
        self.reset()

    def reset(self) -> None:
        """Discard the buffered frames and the tracks."""
        self.frames: list[Frame] = []
        self.tracker = Tracker()

    def __call__(
        self,
        *,
        time: float,
        pose: Any,
        future_poses: Any = None,
        horizons: Any = None,
        commands: Any = None,
        frame: str = "ego",
        raster_map: RasterMap | None = None,
        **sensors: Any,
    ) -> Prediction:
        """As `Inferencer.forecast`, for one frame. A call that raises changes nothing."""
        inferencer, now = self.inferencer, self._parse_time(time)
        check_names(inferencer.model.INPUT, sensors)
        present = inferencer.read_frame(now, arguments.parse_poses("pose", pose, ()), sensors)
        history = inferencer.layout.history
        oldest_time = now - (history + 0.5) * inferencer.period
        frames = [*(f for f in self.frames if f.time > oldest_time), present]
        inferencer.model.stream_count = (
            -(-len(frames) // history) * 2
        )  # so that each frame is encoded once
        earlier = [f for f in frames if f.time < now - (history - 0.5) * inferencer.period]
        previous_time = now - history * inferencer.period
        previous = min(earlier, key=lambda f: abs(f.time - previous_time), default=None)
        prediction = inferencer.predict(
            self._select_window(frames),
            future_poses,
            horizons,
            commands,
            frame,
            raster_map,
            previous,
        )
        self.frames = frames
        return self.tracker(prediction, now) if inferencer.model.INPUT == "cameras" else prediction

    def _parse_time(self, time: Any) -> float:
        now = float(arguments.parse_array("time", time, ()))
        if self.frames and now <= self.frames[-1].time:
            raise ArgumentError(
                f"`time` is {now}, but the last frame's was {self.frames[-1].time}. Call reset() "
                "for a new drive."
            )
        if self.frames and now - self.frames[-1].time > MAX_GAP:
            raise ArgumentError(
                f"`time` has jumped by {now - self.frames[-1].time:g}. Give seconds, or call "
                "reset() for a new drive."
            )
        return now

    def _select_window(self, frames: list[Frame]) -> list[Frame]:
        """The frame nearest to each of the times that the model expects."""
        inferencer, times = self.inferencer, np.array([frame.time for frame in frames])
        window = []
        for expected_time in (
            times[-1] - inferencer.period * np.arange(inferencer.layout.history)[::-1]
        ):
            frame = frames[np.abs(times - expected_time).argmin()]
            dropped = (
                expected_time > times[0] and abs(frame.time - expected_time) > inferencer.period / 2
            )
            window.append(
                self._interpolate_frame(frames, frame, expected_time) if dropped else frame
            )
        if self.reads_times:  # it takes uneven steps, and repeats only at the start
            distinct = list({frame.time: frame for frame in window}.values())
            window = distinct[:1] * (len(window) - len(distinct)) + distinct
        return window

    def _interpolate_frame(self, frames: list[Frame], nearest: Frame, time: float) -> Frame:
        """A dropped frame: its nearest one, seen from where the vehicle then was."""
        if "occupancy" not in nearest.arrays or self.reads_times:
            return nearest
        known = np.array([f.time for f in frames]), np.stack([f.world_from_ego for f in frames])
        (pose,), layout = interpolate_poses(*known, np.array([time])), self.inferencer.layout
        nearest_from_ego = torch.from_numpy(np.linalg.inv(nearest.world_from_ego) @ pose).float()
        labels = torch.from_numpy(nearest.arrays["occupancy"])
        warped = warp_voxels(labels, nearest_from_ego, layout.grid, UNKNOWN_LABEL)
        return Frame(time, pose, dict(occupancy=warped.numpy()))


class ScanStream(Stream):
    """A stream of LiDAR scans, which it voxelises as `occ4d import` does."""

    def __init__(self, inferencer: "Inferencer", mounting: Mounting) -> None:
        if not isinstance(mounting, Mounting):
            raise ArgumentError(f"`mounting` is {mounting!r:.60}. Give an occ4d.Mounting.")
        if inferencer.model.INPUT != "occupancy" or tuple(inferencer.meta["classes"]) != CLASSES:
            raise ArgumentError("`mounting` needs a model of semantic grids with Occ3D's classes.")
        self.mounting = mounting
        super().__init__(inferencer)

    def reset(self) -> None:
        """Discard the buffered scans and frames."""
        super().reset()
        self.voxeliser = Voxeliser(self.inferencer.layout.grid, self.mounting)

    def __call__(
        self,
        *,
        time: float,
        pose: Any,
        points: Any = None,
        point_labels: Any = None,
        future_poses: Any = None,
        **options: Any,
    ) -> Prediction:
        """Forecast from one more scan. A call that raises changes nothing.

        Args:
            pose, future_poses: (4, 4) and (F, 4, 4) `world_from_sensor`.
            points: (P, 3) metres in the sensor's frame. Further columns are ignored.
            point_labels: (P,) indices of the model's classes, and 255 for a point without one.
            options: `horizons`, `commands`, `frame` and `raster_map`, as in `Inferencer.forecast`.
        """
        if "occupancy" in options:
            raise ArgumentError("`occupancy` is no input of a stream of scans. Give `points`.")
        now, pose = self._parse_time(time), arguments.parse_poses("pose", pose, ())
        points = arguments.parse_points("points", points)
        if point_labels is not None:
            point_labels = arguments.parse_point_labels(
                "point_labels", point_labels, len(points), self.inferencer.layout
            )
        if future_poses is not None:
            future_poses = arguments.parse_poses("future_poses", future_poses, (None,))
            future_poses = self.mounting.to_ego_poses(future_poses)
        voxeliser = copy(self.voxeliser)
        frame = voxeliser(Scan(now, pose, points, point_labels))
        options.update(occupancy=frame.labels, future_poses=future_poses)
        prediction = super().__call__(time=now, pose=frame.world_from_ego, **options)
        self.voxeliser = voxeliser
        return prediction


class Tracker:
    """Assigns each instance the id of the track whose last forecast matches it, or a new id."""

    def __init__(self) -> None:
        self.tracks: dict[int, tuple[NDArray, NDArray]] = {}  # (T,) times, and (T, 3) in the world
        self.new_ids = count()

    def __call__(self, prediction: Prediction, now: float) -> Prediction:
        instances, pose = prediction.instances, prediction.world_from_present
        assert instances is not None
        paths = instances.centres @ pose[:3, :3].T + pose[:3, 3]
        active_tracks = {
            id_: track for id_, track in self.tracks.items() if now <= track[0][-1] + 1e-3
        }
        expected = [
            [np.interp(now, times, axis) for axis in path.T]
            for times, path in active_tracks.values()
        ]
        distances = np.linalg.norm(paths[:, None, 0] - np.reshape(expected, (-1, 3)), axis=-1)
        gates = GATE + GATE_PER_METRE * np.linalg.norm(instances.centres[:, 0], axis=-1)
        costs = np.minimum(distances / gates[:, None], 1)
        pairs = zip(*linear_sum_assignment(costs), strict=True)
        matched_ids = {
            instance: list(active_tracks)[track]
            for instance, track in pairs
            if costs[instance, track] < 1
        }
        ids = [
            matched_ids[n] if n in matched_ids else next(self.new_ids)
            for n in range(len(instances))
        ]
        self.tracks = active_tracks | {
            i: (now + prediction.times, p) for i, p in zip(ids, paths, strict=True)
        }
        return replace(prediction, instances=replace(instances, ids=np.array(ids, np.int64)))
