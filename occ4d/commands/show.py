"""`occ4d show`: draw a file, or frames of a data root."""

import os
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate

from occ4d.apis.arguments import parse_path
from occ4d.apis.loading import build_windows, get_test_metainfo
from occ4d.apis.prediction import Prediction
from occ4d.commands.check import list_root_datasets
from occ4d.commands.forecast import index_scene_windows
from occ4d.commands.options import parse_overrides
from occ4d.configuration.accessors import get_test_task
from occ4d.configuration.resolver import resolve_config
from occ4d.datasets.labels.semantic import read_labels
from occ4d.datasets.recordings.description import is_recording_root
from occ4d.datasets.window_dataset import DEFAULT_ROOT
from occ4d.errors import Occ4dError
from occ4d.fileio.archives import open_archive, read_header
from occ4d.fileio.forecasts import HINT
from occ4d.geometry.grid import Grid
from occ4d.models.data_preprocessor import OccupancyPreprocessor
from occ4d.provenance.manifests import get_scoring_overrides, read_manifest
from occ4d.registry import DATASETS
from occ4d.structures import Layout, OccupancySample
from occ4d.tasks import INSTANCES, OCCUPANCY, detect_file_task
from occ4d.visualization.clips import Sample
from occ4d.visualization.visualizer import build_visualizer, check_suffix

Drawable = tuple[Sample, dict[str, Any], Config]  # with its data set's `metainfo`


@dataclass(frozen=True)
class Source:
    """Where labels come from: the arguments of `resolve_config`, a scene and its present frame."""

    config: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    data_root: str | Path | None = None
    release: str | None = None
    scene: str | None = None
    frame: int | None = None

    def load(self, default_config: str, recorded: Mapping[str, Any] | None = None) -> Config:
        options = dict(self.options) if self.config else {**(recorded or {}), **self.options}
        return resolve_config(self.config or default_config, options, self.data_root, self.release)


def run_command(args: Namespace) -> None:
    source = Source(
        args.config, parse_overrides(args), args.data_root, args.release, args.scene, args.frame
    )
    names = ("view", "size", "columns", "azimuth", "elevation", "zoom")
    show(
        args.file,
        args.out,
        source,
        **{n: vars(args)[n] for n in names if vars(args)[n] is not None},
    )
    print(f"Wrote {args.out}.")


def show(file: Path | None, out: Path, source: Source, **style: Any) -> None:
    """Draw a file of labels, a saved forecast, or without a `file` the source's scene or frame.

    Args:
        style: arguments of `ForecastVisualizer`.
    """
    check_suffix(out)
    sample, meta, config = _load_scene(source) if file is None else _load_file(file, source)
    style.setdefault("view", (config.get("visualizer") or {}).get("view", "3d"))
    build_visualizer(config, meta, **style).add_datasample(out.stem, None, sample, out_file=out)


def _load_file(path: Path, source: Source) -> Drawable:
    with open_archive(path, "Name an .npz file of labels, or a saved forecast.") as archive:
        has_meta, is_single_frame = "meta" in archive, detect_file_task(path) is OCCUPANCY
        if "semantics" in archive:
            with archive.members.open("semantics.npy") as member:
                is_single_frame = len(read_header(member)[0]) != 4
    if has_meta:
        return _load_prediction(Prediction.load(path), source)
    return (
        _load_labels(path, source)
        if is_single_frame
        else _load_forecast(_normalize_path(path), source)
    )


def _normalize_path(path: Path) -> Path:
    """Make `path` absolute and remove `..`, without resolving symbolic links."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _load_labels(path: Path, source: Source) -> Drawable:
    recording = next(filter(is_recording_root, _normalize_path(path).parents[3:4]), None)
    config = resolve_config(
        source.config or OCCUPANCY.baseline, source.options, source.data_root or recording
    )
    meta, layout = _describe_test_data(config)
    if get_test_task(config) is not OCCUPANCY:
        raise Occ4dError(f"{source.config} has no semantic grids. Name a config such as gast.")
    labels = read_labels(
        str(path), layout, DATASETS.get(config.test_dataloader.dataset.type).LABELS
    )
    return OccupancySample(gt_past=labels[None]), meta, config


def _load_forecast(path: Path, source: Source) -> Drawable:
    """The directory's manifest identifies the data set, and `path` the window."""
    directory, task = path.parent.parent, detect_file_task(path)
    manifest = read_manifest(directory)
    config = source.load(task.baseline, get_scoring_overrides(manifest, directory))
    meta, layout = _describe_test_data(config)
    sample = task.sample_type()
    if source.data_root is not None:
        sample, _ = _load_ground_truth(
            config, source.scene or path.parent.name, source.frame, path.stem
        )
    forecast = task.read_forecast(path, layout)
    if forecast.present_from_future is not None:  # a file has no yaw, so face along the path
        positions = forecast.present_from_future[:, :2, 3].numpy()
        x, y = np.gradient(np.vstack([(0, 0), positions]), axis=0)[1:].T
        yaw = np.where(np.hypot(x, y) > layout.grid.voxel_size, np.arctan2(y, x), 0)
        poses = parse_path("waypoints", np.c_[positions, yaw], len(yaw))
        forecast = replace(forecast, present_from_future=torch.from_numpy(poses))
    with open_archive(path, HINT) as archive:
        if forecast.instances is not None and "voxels" in archive and "ids" in archive:
            ids = archive.read("ids", (len(forecast.instances),))  # which select the colours
            forecast = replace(forecast, instances=replace(forecast.instances, ids=ids))
    sample.set_data(forecast.to_sample_fields())
    return sample, meta | dict(trajectory=manifest["trajectory"]), config


def _load_prediction(prediction: Prediction, source: Source) -> Drawable:
    sample, meta = prediction.as_sample(), dict(prediction.meta)
    config = source.load(prediction.task.baseline)
    if source.data_root is not None:
        if source.scene is None or source.frame is None:
            raise Occ4dError("This file doesn't name its window. Give --scene and --frame too.")
        truth, data_meta = _load_ground_truth(config, source.scene, source.frame)
        if Grid(**data_meta["grid"]) != prediction.grid or len(data_meta["classes"]) != len(
            meta["classes"]
        ):
            raise Occ4dError(
                "The forecast has another grid or other classes than the data. Name its own "
                "--data-root, or its --config."
            )
        sample.set_data(dict(truth.items()))
        meta |= {key: data_meta[key] for key in ("history", "frame_period")}
    return sample, meta, config


def _load_scene(source: Source) -> Drawable:
    """Load a scene or one frame of semantic grids or, if there are none, a window's instances."""
    if source.scene is None:
        raise Occ4dError(
            "There is nothing to draw. Name an .npz file, or a --scene of --data-root."
        )
    default_config = None
    if source.config is None:
        root = Path(source.data_root or DEFAULT_ROOT).expanduser()
        dataset_types = {dataset["type"] for dataset in list_root_datasets(root, source.release)}
        default_config = (
            "gast-waymo-2hz" if "Occ3DWaymoDataset" in dataset_types else INSTANCES.baseline
        )
        default_config = (
            OCCUPANCY.baseline
            if dataset_types & {"Occ3DDataset", "RecordingDataset"}
            else default_config
        )
    config = source.load(str(default_config))
    if get_test_task(config) is INSTANCES:
        return *_load_ground_truth(config, source.scene, source.frame), config

    overrides = dict(history=1, with_future=False, window_stride=1, indices=None, mask=None)
    overrides |= dict(
        history_root=None
    )  # only labels are drawn, and predictions may cover val alone
    dataset = build_windows(config, split=None, scenes=[source.scene], **overrides)
    (scene,), first = dataset.scenes, source.frame or 0
    if not 0 <= first < len(dataset):
        raise Occ4dError(f"{scene.name} has no frame {first}. Use --frame 0 to {len(dataset) - 1}.")
    paths = scene.label_paths[first : len(dataset) if source.frame is None else first + 1]
    labels = np.stack([read_labels(path, dataset.layout, dataset.LABELS) for path in paths])
    future_frames = slice(
        first + 1, None if source.frame is None else first + 1 + dataset.layout.future
    )
    sample = OccupancySample(
        gt_past=labels[:1],
        gt_future=labels[1:],
        gt_poses=np.linalg.inv(scene.world_from_ego[first]) @ scene.world_from_ego[future_frames],
        gt_times=scene.times[future_frames] - scene.times[first],
    )
    return sample, dataset.metainfo, config


def _load_ground_truth(
    config: Config, scene: str, frame: int | None, token: str | None = None
) -> tuple[Sample, dict[str, Any]]:
    """The labels of the window at `frame`, or else of that with `token`, or else of the first."""
    task = get_test_task(config)
    inputs = dict(history_root=None) if task is OCCUPANCY else {}
    windows = index_scene_windows(config, scene, pipeline=list(task.label_pipeline), **inputs)
    if frame is None and token is not None:
        frames = {
            dataset.get_window(index)["token"]: present
            for present, (dataset, index) in windows.items()
        }
        if (frame := frames.get(token)) is None:
            raise Occ4dError(f"{scene} has no window at {token}. Name it by --scene and --frame.")
    if (frame := min(windows) if frame is None else frame) not in windows:
        raise Occ4dError(
            f"{scene} has no window at frame {frame}. Use --frame {min(windows)} to {max(windows)}."
        )
    dataset, index = windows[frame]
    batch = pseudo_collate([dataset[index]])
    (sample,) = (OccupancyPreprocessor()(batch) if task is OCCUPANCY else batch)["data_samples"]
    return sample, dataset.metainfo


def _describe_test_data(config: Config) -> tuple[dict[str, Any], Layout]:
    """The `metainfo` and layout of a config's test data."""
    dataset = config.test_dataloader.dataset
    meta = get_test_metainfo(config) | {key: dataset[key] for key in ("history", "future")}
    shape = {key: meta[key] for key in ("grid", "history", "future")}
    return meta, Layout.from_config(dict(shape, num_classes=len(meta["classes"])))
