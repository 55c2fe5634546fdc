"""Adapting a nuScenes config to a user's recording.

A setting is adapted only if it still has its value from the shipped configs.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from mmengine.config import Config

from occ4d.configuration.accessors import get_metric_configs, iter_dataset_configs
from occ4d.configuration.keys import get_parameters
from occ4d.datasets.labels.instances import VEHICLES
from occ4d.datasets.readers.nuscenes import CAMERAS
from occ4d.datasets.readers.occ3d_classes import CLASSES
from occ4d.datasets.recordings.description import Description, is_recording_root, read_description
from occ4d.datasets.window_dataset import DEFAULT_ROOT
from occ4d.evaluation.protocols import PROTOCOLS, find_protocol
from occ4d.geometry.grid import Grid
from occ4d.registry import DATASETS, MODELS
from occ4d.tasks import INSTANCES

TYPES = dict(Occ3DDataset="RecordingDataset", NuScenesCameraDataset="RecordingCameraDataset")
SHIPPED_CROPS = {(1600, 896, 0.0), (704, 256, 0.0), (480, 96, 0.28)}  # columns, rows and `bottom`
CUSTOM_PROTOCOL_NAME = "own"
_IMAGE_STEP = 32  # pixels, of which an image's sides are multiples


def adapt_to_recording(config: Config) -> None:
    """If the data root contains a recording, apply its layout to the data sets and the model."""
    datasets = [
        dataset
        for dataset in iter_dataset_configs(config)
        if dataset.get("type") in TYPES
        and is_recording_root(dataset.get("data_root", DEFAULT_ROOT))
    ]
    if not datasets:
        return
    recording = read_description(datasets[0].get("data_root", DEFAULT_ROOT))
    layout, default_class = config.model.layout, DATASETS.get(datasets[0].type)
    if Grid(**layout.grid) == Grid(**default_class.METAINFO["grid"]):
        layout.grid = datasets[0].get("metainfo", {}).get("grid", asdict(recording.grid))
    parameters = get_parameters(default_class) or {}
    for dataset in datasets:
        dataset.update(type=TYPES[dataset.type], data_root=dataset.get("data_root", DEFAULT_ROOT))
        for key in ("history", "future"):
            if dataset.get(key, parameters[key].default) == parameters[key].default:
                dataset[key] = layout[key]
    if default_class.TASK is INSTANCES:
        _adapt_cameras(config.model, datasets, recording)
    else:
        _adapt_classes(config.model, datasets, recording)
        for stage in ("val", "test"):
            _select_protocol(config, stage)
    if hasattr(model_class := MODELS.get(config.model.type), "adapt_config"):
        model_class.adapt_config(config.model, default_class.METAINFO, recording.get_metainfo())


def _adapt_classes(model: Any, datasets: list[Any], recording: Description) -> None:
    if model.layout.num_classes == len(CLASSES):
        model.layout.num_classes = len(recording.classes)
    grid = recording.grid
    x, y = (math.isclose(grid.origin[axis], -grid.extent[axis] / 2) for axis in (0, 1))
    is_applicable = dict(RandomMirror=y, RandomTurn=x and y)  # they need a centred grid
    for dataset in datasets:
        dataset.pipeline = [
            step for step in dataset.pipeline if is_applicable.get(_get_type_name(step), True)
        ]


def _select_protocol(config: Config, stage: str) -> None:
    """Select the `strict` protocol, or a custom one if `history` or `future` differs from it.

    A custom protocol has up to three evenly spaced horizons. The other built-in protocols only
    serve comparisons with published results.
    """
    metrics = get_metric_configs(config, stage)
    for dataset, metric in zip(iter_dataset_configs(config, (stage,)), metrics, strict=False):
        if (dataset.type, _get_type_name(metric)) != ("RecordingDataset", "OccupancyMetric"):
            continue
        history, future, strict = dataset.history, dataset.future, PROTOCOLS["strict"]
        horizons = [[frame] for frame in sorted({math.ceil(future * n / 3) for n in (1, 2, 3)})]
        custom_protocol = dict(
            name=CUSTOM_PROTOCOL_NAME, history=history, future=future, horizons=horizons
        )
        matches_strict = (history, future) == (strict.history, strict.future)
        protocols = metric.protocols = metric.get("protocols") or [
            strict.name if matches_strict else custom_protocol
        ]
        names = [
            find_protocol(p).name
            for p in ([protocols] if isinstance(protocols, str) else protocols)
        ]
        hook = (config.get("default_hooks") or {}).get("checkpoint") or {}
        protocol, _, score = str(hook.get("save_best")).partition("/")
        if stage == "val" and protocol.startswith(strict.name) and protocol not in names:
            hook["save_best"] = f"{names[0]}/{score}"


def _adapt_cameras(model: Any, datasets: list[Any], recording: Description) -> None:
    """Apply the recording's cameras. Box labels, unlike semantic grids, work on any grid."""
    if tuple(model.layout.cameras) == CAMERAS:
        configured_cameras = datasets[0].get("cameras", CAMERAS)
        model.layout.cameras = list(
            recording.cameras if tuple(configured_cameras) == CAMERAS else configured_cameras
        )
    grid = Grid(**model.layout.grid)
    sizes = [
        camera.size for name, camera in recording.cameras.items() if name in model.layout.cameras
    ]
    for dataset in datasets:
        if tuple(dataset.get("cameras", CAMERAS)) == CAMERAS:
            dataset.cameras = model.layout.cameras
        if grid != recording.grid:
            dataset.metainfo = {"grid": asdict(grid), **dataset.get("metainfo", {})}
        if tuple(dataset.labels.get("classes", VEHICLES)) == VEHICLES:
            dataset.labels.classes = recording.objects
        if dataset.labels.get("source") == "occupancy":
            dataset.labels.update(source="boxes", filter="visible", shapes=None)
        for step in dataset.pipeline:
            if _get_type_name(step) == "LoadImages" and sizes:
                _disable_cropping(step, sizes)


def _disable_cropping(step: Any, sizes: list[tuple[int, int]]) -> None:
    """Replace a shipped crop, which is specific to nuScenes. Its width is the maximum width."""
    if (*np.ravel(step.size), step.get("bottom", 0.0)) not in SHIPPED_CROPS:
        return
    max_width, max_aspect_ratio = max(w for w, _ in sizes), max(h / w for w, h in sizes)
    columns = min(step.size[0], math.ceil(max_width / _IMAGE_STEP) * _IMAGE_STEP)
    if "extra_width" in step:
        step.extra_width = tuple(round(n * columns / step.size[0]) for n in step.extra_width)
    rows = math.ceil(round(columns * max_aspect_ratio) / _IMAGE_STEP) * _IMAGE_STEP
    step.update(size=(columns, rows), bottom=0.0)


def _get_type_name(module: Any) -> Any:
    return module.get("type") if isinstance(module, Mapping) else None
