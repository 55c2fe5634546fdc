"""Models and data sets outside a runner."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.registry import DefaultScope

from occ4d.configuration.accessors import get_dataset_task, get_image_crop, iter_dataset_configs
from occ4d.configuration.resolver import resolve_config
from occ4d.datasets.recordings.description import is_recording_root, read_description
from occ4d.datasets.window_dataset import WindowDataset
from occ4d.engine.checkpoints import (
    check_compatibility,
    get_checkpoint_classes,
    parse_checkpoint_metadata,
    read_checkpoint,
)
from occ4d.engine.hooks import check_layout
from occ4d.errors import Occ4dError
from occ4d.models.forecaster import Forecaster
from occ4d.provenance.model_settings import add_defaults, restore_model_config
from occ4d.registry import DATASETS, MODELS
from occ4d.tasks import INSTANCES


def build_model(config: Config) -> Forecaster:
    """The config's model with random weights, on the best device and ready to forecast."""
    with DefaultScope.overwrite_default_scope(config.default_scope):
        return MODELS.build(config.model).to(get_device()).eval()


def load_model(config: Config, checkpoint: str | Path | None) -> Forecaster:
    """The config's model with the checkpoint's weights. Only a baseline needs none."""
    model = build_model(config)
    if checkpoint is not None:
        saved = read_checkpoint(checkpoint)
        check_compatibility(saved, checkpoint, model, config)
        _check_classes(saved, checkpoint, config)
        model.load_state_dict(saved["state_dict"])
    elif model.has_weights:
        raise Occ4dError(
            f"{config.model.type} has weights, so it needs a checkpoint. Give one after the "
            "config; `occ4d train` makes them."
        )
    return model


def _check_classes(saved: dict[str, Any], name: str | Path, config: Config) -> None:
    """A recording with as many classes fits the weights, whatever its labels mean."""
    if not next(iter_dataset_configs(config, ("test",))).type.startswith("Recording"):
        return
    for trained_name, recording_name in zip(
        get_checkpoint_classes(saved), get_test_metainfo(config)["classes"], strict=False
    ):
        if trained_name != recording_name:
            raise Occ4dError(
                f"{name} learnt the class {trained_name!r:.80} where this recording has "
                f"{recording_name!r:.80}. List the classes in the checkpoint's order, or fine-tune "
                "it with load_from."
            )


def get_test_metainfo(config: Config) -> dict[str, Any]:
    """The `metainfo` of a config's test data. Only a recording's needs its root."""
    dataset = next(iter_dataset_configs(config, ("test",)))
    meta = dict(DATASETS.get(dataset.type).METAINFO)
    if dataset.type.startswith("Recording"):
        if not is_recording_root(dataset.data_root):
            raise Occ4dError("This forecast is of a recording. Name that with --data-root.")
        recording_meta = read_description(dataset.data_root).get_metainfo()
        meta |= recording_meta | (
            dict(classes=meta["classes"], ego_frame=True)
            if get_dataset_task(dataset) is INSTANCES
            else {}
        )
    meta |= dataset.get("metainfo", {})
    return meta | (dict(frame_period=1 / dataset.rate) if "rate" in dataset else {})


def load_model_with_metainfo(
    name: str | Path | None,
    checkpoint: str | Path | None,
    settings: Mapping[str, Any],
    data_root: str | Path | None = None,
) -> tuple[Forecaster, dict[str, Any], dict[str, Any] | None]:
    """Return a model, its data's `metainfo` and its image crop, from a config or checkpoint.

    Args:
        settings: overrides of the model's, with dotted keys.
        data_root: a recording, whose grid, classes and rig the config then follows.
    """
    options = {f"model.{key}": value for key, value in settings.items()}
    if name is not None:
        config = resolve_config(name, options, data_root)
        model, crop = load_model(config, checkpoint), get_image_crop(config, "test")
        meta = get_test_metainfo(config)
        if len(meta["classes"]) != model.layout.num_classes:
            raise Occ4dError("The model's classes have no names. Give a recording as `data_root`.")
    else:
        assert checkpoint is not None
        saved = read_checkpoint(checkpoint)
        stamp, meta = (
            parse_checkpoint_metadata(saved, checkpoint),
            saved["meta"].get("dataset_meta"),
        )
        config = Config(
            dict(default_scope="occ4d", model=restore_model_config(stamp["model"], checkpoint))
        )
        config = resolve_config(config, options)
        model, crop = build_model(config), stamp["data"].get("images")
        check_compatibility(saved, checkpoint, model, config)
        model.load_state_dict(saved["state_dict"])
        if not meta:
            raise Occ4dError(f"{checkpoint} doesn't name its classes. Give the config too.")
    layout = model.layout
    shape = dict(grid=asdict(layout.grid), history=layout.history, future=layout.future)
    return model, add_defaults({**meta, **shape, "cameras": layout.cameras}), crop


def build_windows(config: Config, **overrides: Any) -> Any:
    """The config's test data set, with `overrides` to its arguments."""
    if overrides:
        config = resolve_config(config, dataset_overrides=dict(test=overrides))
    with DefaultScope.overwrite_default_scope(config.default_scope):
        return DATASETS.build(config.test_dataloader.dataset)


def load_windows(config: Config, model: Forecaster, **overrides: Any) -> WindowDataset:
    """As `build_windows`, and checked against the model."""
    dataset = build_windows(config, **overrides)
    check_layout(model, dataset)
    return dataset
