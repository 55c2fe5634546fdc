"""Forecasts of plain arrays, with no data set, labels or runner. See docs/reference/api.md."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from numpy.typing import NDArray

from occ4d.apis import arguments
from occ4d.apis.frames import Frame, build_window_inputs, read_frame, split_window
from occ4d.apis.loading import load_model_with_metainfo
from occ4d.apis.prediction import History, Prediction
from occ4d.apis.streams import ScanStream, Stream
from occ4d.configuration.catalogue import find_shipped_weights, list_shipped_configs
from occ4d.datasets.lidar.mounting import Mounting
from occ4d.datasets.readers.scenes import GAP_PERIODS
from occ4d.datasets.transforms.cameras import LoadImages
from occ4d.datasets.transforms.occupancy import MAP_KEYS
from occ4d.errors import ArgumentError
from occ4d.geometry.poses import extrapolate_previous_pose
from occ4d.structures import COMMANDS, STRAIGHT, Forecast, Observation
from occ4d.structures.raster_map import RasterMap
from occ4d.tasks import INSTANCES, OCCUPANCY


class Inferencer:
    """A model that is ready to forecast.

    Args:
        model: a config's name or path, or else a checkpoint's path.
        weights: a checkpoint. It is enough by itself. `gast-vp-tiny` ships with one.
        device: by default the best one.
        data_root: a recording, whose grid, classes and rig a config then follows.
        settings: of the model, such as `probabilities=False` or `precision="fp32"`.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        weights: str | Path | None = None,
        device: str | torch.device | None = None,
        data_root: str | Path | None = None,
        **settings: Any,
    ) -> None:
        if weights is None and str(model).endswith(".pth"):
            model, weights = None, model
        if model is None and weights is None:
            raise ArgumentError("`model` and `weights` are both missing. Give either, or both.")
        if weights is None and model is not None:
            weights = find_shipped_weights(model)
        self.model, self.meta, crop = load_model_with_metainfo(model, weights, settings, data_root)
        if self.model.TASK is OCCUPANCY:  # the queries read them
            self.model.probabilities = settings.get("probabilities", True)
        if device is not None:
            self.model.to(device)
        self.layout, self.period = self.model.layout, self.meta["frame_period"]
        self.crop = LoadImages(**crop) if crop else None

    @staticmethod
    def list_models() -> list[str]:
        return list(list_shipped_configs())

    def __call__(
        self,
        inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        return_vis: bool = False,
        return_datasamples: bool = False,
        out_dir: str | Path = "",
    ) -> dict[str, list[Any]]:
        """OpenMMLab's form: the arguments of `forecast` for one window or for each of several.

        Returns `predictions` and `visualization`, a list each. `out_dir` gets `preds/<n>.npz` and
        `vis/<n>.png`.
        """
        windows = [inputs] if isinstance(inputs, Mapping) else inputs
        results: dict[str, list[Any]] = dict(predictions=[], visualization=[])
        for index, window in enumerate(windows):
            prediction = self.forecast(**window)
            results["predictions"].append(
                prediction.as_sample() if return_datasamples else prediction
            )
            if out_dir:
                prediction.save(Path(out_dir, "preds", f"{index}.npz"))
            if out_dir or return_vis:
                image = prediction.draw(out_dir and Path(out_dir, "vis", f"{index}.png"))
                results["visualization"] += [image] * return_vis
        return results

    def forecast(
        self,
        *,
        poses: Any = None,
        times: Any = None,
        future_poses: Any = None,
        horizons: Any = None,
        commands: Any = None,
        frame: str = "ego",
        raster_map: RasterMap | None = None,
        **sensors: Any,
    ) -> Prediction:
        """Forecast one window of H frames, the oldest first.

        Args:
            poses: (H, 4, 4) `world_from_ego`.
            times: (H,) in seconds; by default at the model's frame rate.
            future_poses: (F, 4, 4) `world_from_ego`; without them the model predicts its path.
            horizons: (F,) seconds ahead, for a model that takes any.
            commands: (F,) for a model that predicts its path from driving commands.
            frame: `ego` gives each grid around the ego's future pose. `present` gives all around
                its present pose, as one forecast for any number of candidate paths.
            raster_map: for a model that reads one.
            sensors: `occupancy`; or `images`, `intrinsics` and `ego_from_camera`; or `boxes`.
        """
        frames = self._read_frames(poses, times, sensors)
        return self.predict(frames, future_poses, horizons, commands, frame, raster_map)

    def what_if(
        self,
        paths: Any,
        *,
        poses: Any = None,
        times: Any = None,
        horizons: Any = None,
        raster_map: RasterMap | None = None,
        **sensors: Any,
    ) -> list[Prediction]:
        """A forecast for each candidate path, from one encoding of the past.

        A model of instances returns the same forecast for every path.

        Args:
            paths: (K, F, 4, 4) poses, or (K, F, 3) rows of x, y and yaw, in the present frame.
        """
        frames, seconds = self._read_frames(poses, times, sensors), self._parse_horizons(horizons)
        if arguments.count_axes(paths) not in (3, 4) or not len(paths):
            raise ArgumentError(f"`paths` needs the shape (any, {len(seconds)}, 3), or 4, 4 for 3.")
        candidates = np.stack([arguments.parse_path("paths", path, len(seconds)) for path in paths])
        if self.model.TASK is INSTANCES:
            return [self.predict(frames)] * len(candidates)
        if not self.model.FOLLOWS_PATH:
            raise ArgumentError("`paths` have no effect: this model forecasts along its own path.")
        observation = self._build_observation(
            frames, frames[-1].world_from_ego @ candidates[0], seconds, None, raster_map
        )
        with torch.no_grad(), self.model.autocast():
            forecasts = self.model.forecast_paths(
                observation, observation.present_from_past.new_tensor(candidates)
            )
            pairs = zip(forecasts, candidates, strict=True)
            return [
                self._build_prediction(forecast, frames, seconds, path) for forecast, path in pairs
            ]

    def stream(self, mounting: Mounting | None = None) -> Stream:
        """Start a drive. With a LiDAR's `mounting`, the stream takes raw scans as `points`."""
        return Stream(self) if mounting is None else ScanStream(self, mounting)

    def read_frame(self, time: float, pose: NDArray, sensors: Mapping[str, Any]) -> Frame:
        return read_frame(time, pose, sensors, self.layout, self.crop)

    def predict(
        self,
        frames: list[Frame],
        future_poses: Any = None,
        horizons: Any = None,
        commands: Any = None,
        frame: str = "ego",
        raster_map: RasterMap | None = None,
        previous: Frame | None = None,
    ) -> Prediction:
        """As `forecast`, of frames that have been read. `previous` is the frame before them."""
        seconds = self._parse_horizons(horizons)
        if frame != "ego":
            self._check_present_frame(frame, future_poses)
            future_poses = np.tile(frames[-1].world_from_ego, (len(seconds), 1, 1))
        if future_poses is not None:
            future_poses = arguments.parse_poses("future_poses", future_poses, (len(seconds),))
        if self.model.TASK is INSTANCES:
            (sample,) = self.model.test_step(_collate_window(build_window_inputs(frames)))
            times, still = np.append(0, seconds), np.tile(np.eye(4), (1 + len(seconds), 1, 1))
            present = frames[-1].world_from_ego
            forecast = Forecast.from_sample(sample)
            return Prediction.from_forecast(forecast, self.meta, times, still, present)
        if future_poses is None and not self.model.predicts_path:
            raise ArgumentError("`future_poses` is missing, and this model can't predict its path.")
        observation = self._build_observation(
            frames, future_poses, seconds, commands, raster_map, previous
        )
        with torch.no_grad(), self.model.autocast():
            forecast = self.model.forecast(observation)
        if future_poses is not None and self.model.FOLLOWS_PATH:
            path = np.linalg.inv(frames[-1].world_from_ego) @ future_poses
        elif forecast.present_from_future is not None:
            path = forecast.present_from_future[0].double().numpy(force=True)
        else:  # a model that knows nothing of motion stands still
            path = np.tile(np.eye(4), (len(seconds), 1, 1))
        return self._build_prediction(forecast, frames, seconds, path)

    def _read_frames(self, poses: Any, times: Any, sensors: Mapping[str, Any]) -> list[Frame]:
        history = self.layout.history
        frame_sensors = split_window(self.model.INPUT, sensors, history)
        poses = arguments.parse_poses("poses", poses, (history,))
        times = arguments.parse_times(
            "times", self.period * np.arange(history) if times is None else times, history
        )
        steps = np.diff(times) / self.period
        max_ratio = 20 if self.model.ANY_HORIZON else GAP_PERIODS
        if ((steps > max_ratio) | (steps < 1 / max_ratio)).any():
            raise ArgumentError(
                f"`times` are {np.diff(times).round(3)} s apart, but the model's frames are "
                f"{self.period:g} s. Give seconds; `stream()` picks frames from any rate."
            )
        return list(map(self.read_frame, times, poses, frame_sensors))

    def _check_present_frame(self, frame: Any, future_poses: Any) -> None:
        if frame != "present":
            raise ArgumentError(f"`frame` is {frame!r:.40}. Use 'ego' or 'present'.")
        if future_poses is not None:
            raise ArgumentError(
                "`future_poses` have no effect with frame='present'. Leave them out."
            )
        if self.model.TASK is OCCUPANCY and not self.model.IGNORES_PATH:
            raise ArgumentError(
                "`frame` is 'present', but this model's forecast depends on the ego's path. Use "
                "what_if, or GAST-VP, tracked-warp or rigid-warp."
            )

    def _parse_horizons(self, horizons: Any) -> NDArray[np.float64]:
        if horizons is None:
            return self.period * np.arange(1, self.layout.future + 1)
        if not self.model.ANY_HORIZON:
            raise ArgumentError(
                "`horizons` are fixed in this model. Leave them out, or use GAST-VP."
            )
        seconds = arguments.parse_times("horizons", horizons, None)
        if seconds[0] <= 0:
            raise ArgumentError(f"`horizons` starts at {seconds[0]:g} s. Give times after 0.")
        return seconds

    def _build_observation(
        self,
        frames: list[Frame],
        future_poses: NDArray | None,
        seconds: NDArray,
        commands: Any,
        raster_map: RasterMap | None,
        previous: Frame | None = None,
    ) -> Observation:
        inputs = build_window_inputs(frames)
        inputs["world_from_previous"] = torch.tensor(
            previous.world_from_ego
            if previous
            else extrapolate_previous_pose(inputs["world_from_ego"].numpy())
        )
        times = np.append([frame.time - frames[-1].time for frame in frames], seconds)
        inputs["times"] = torch.from_numpy(times).float()
        if future_poses is not None:
            inputs["world_from_ego"] = torch.cat(
                [inputs["world_from_ego"], torch.tensor(future_poses)]
            )
        if "raster_map" in self.model.get_input_names():
            if not isinstance(raster_map, RasterMap):
                raise ArgumentError(
                    "`raster_map` must be an occ4d.RasterMap: this model reads one."
                )
            crop = map(torch.from_numpy, raster_map.crop(frames[-1].world_from_ego))
            inputs |= zip(MAP_KEYS, crop, strict=True)
        elif raster_map is not None:
            raise ArgumentError("`raster_map` is not read by this model. Leave it out.")
        if "commands" in self.model.get_input_names():
            if commands is None and future_poses is not None:
                commands = [STRAIGHT] * len(seconds)  # they only steer the path that isn't used
            chosen = arguments.parse_array("commands", commands, (len(seconds),), "iu")
            if not np.isin(chosen, COMMANDS).all():
                raise ArgumentError("`commands` must each be 0 (right), 1 (left) or 2 (straight).")
            inputs["commands"] = torch.from_numpy(chosen.astype(np.int64))
        elif commands is not None:
            raise ArgumentError("`commands` are not read by this model. Leave them out.")
        inputs = self.model.data_preprocessor(_collate_window(inputs))["inputs"]
        path = None if future_poses is None else inputs["present_from_future"]
        observation = self.model.build_observation(self.model.graph_inputs(inputs))
        return replace(observation, present_from_future=path)

    def _build_prediction(
        self, forecast: Forecast, frames: list[Frame], seconds: NDArray, path: NDArray
    ) -> Prediction:
        present = frames[-1]
        history = History(
            np.array([frame.time - present.time for frame in frames]),
            np.linalg.inv(present.world_from_ego) @ [frame.world_from_ego for frame in frames],
            np.stack([frame.arrays["occupancy"] for frame in frames]),
        )
        return Prediction.from_forecast(
            forecast[0], self.meta, seconds, path, present.world_from_ego, history
        )


def _collate_window(inputs: dict[str, torch.Tensor]) -> dict[str, Any]:
    return dict(inputs=pseudo_collate([inputs]), data_samples=None)
