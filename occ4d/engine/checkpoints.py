"""The checkpoint format: mmengine's, restricted to tensors and built-in types.

`checkpoint["meta"]["occ4d"]` contains the format version, the training record, and the settings of
the model and its training data as JSON.
"""

import json
import pickle
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.logging import HistoryBuffer
from mmengine.runner import Runner

from occ4d import __version__
from occ4d.configuration.accessors import get_image_crop, iter_dataset_configs
from occ4d.engine.launch import get_model
from occ4d.engine.saving import find_last_checkpoint
from occ4d.engine.training_record import build_training_record, hash_training_content
from occ4d.errors import Occ4dError
from occ4d.models.forecaster import Forecaster
from occ4d.provenance.model_settings import add_defaults, iter_differences
from occ4d.provenance.record import Training
from occ4d.provenance.settings import MODEL
from occ4d.registry import HOOKS

FORMAT_VERSION = 1

# Settings that may change between training and testing, as may any whose name starts `loss_`.
_IGNORED_SETTINGS = {*MODEL, "data_preprocessor"}


@HOOKS.register_module()
class CheckpointFormatHook(Hook):
    """Keeps checkpoints readable by the weights-only loader, and rejects incompatible ones."""

    priority = "LOWEST"  # after any hook that adds to a checkpoint

    def __init__(self) -> None:
        self.hashes = Training()
        self.loaded_checkpoint: dict[str, Any] | None = None

    def before_train(self, runner: Runner) -> None:
        self.hashes = hash_training_content(runner, self.loaded_checkpoint)
        self.loaded_checkpoint = None

    def before_run(self, runner: Runner) -> None:
        # mmengine also fetches URLs, and reports a rejected file with a traceback.
        if path := runner._load_from or (runner._resume and find_last_checkpoint(runner.work_dir)):
            read_checkpoint(path)
            runner._load_from = path

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        training = build_training_record(runner, self.hashes, checkpoint["meta"]["iter"])
        checkpoint["meta"]["occ4d"] = build_metadata(get_model(runner), runner.cfg, training)
        checkpoint.update(
            {k: _convert_to_builtins(v) for k, v in checkpoint.items() if k != "state_dict"}
        )

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        # Fine-tuning may change a setting on purpose; testing and resuming may not.
        training = not isinstance(runner._train_loop, dict | None)
        config = None if training and not runner._resume else runner.cfg
        name = runner._load_from or "The checkpoint"
        reinitialised_keys = set()
        if config is None:
            reinitialised_keys = _drop_task_specific_weights(checkpoint, name, runner)
            _add_new_stages(checkpoint, runner)
        stage = "train" if training else "test"
        check_compatibility(checkpoint, name, get_model(runner), config, stage, reinitialised_keys)
        if training:
            self.loaded_checkpoint = dict(checkpoint)
        checkpoint["meta"].pop("config", None)  # on resuming, mmengine would run it as Python
        scalars = checkpoint.get("message_hub", {}).get("log_scalars", {})
        scalars.update({key: HistoryBuffer(*history) for key, history in scalars.items()})


def build_metadata(
    model: Forecaster, config: Config, training: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a checkpoint's `meta["occ4d"]`."""
    return dict(
        format_version=FORMAT_VERSION,
        version=__version__,
        model=json.dumps(_get_model_settings(model, config.model)),
        data=json.dumps(_get_data_settings(config, "train")),
        training=training,
    )


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    if Path(path).is_dir():
        raise Occ4dError(
            f"{path} is a directory. Specify one of the .pth files that training wrote."
        )
    if not Path(path).is_file():
        raise Occ4dError(
            f"The checkpoint {path} does not exist. Training writes them to its work dir."
        )
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise Occ4dError(
            f"{path} contains more than tensors and plain values, so loading it could run code. "
            "Use a checkpoint that occ4d wrote, or a file of the tensors alone."
        ) from None
    except (RuntimeError, OSError, EOFError):
        raise Occ4dError(f"{path} is truncated or is not a checkpoint. Copy it again.") from None


def parse_checkpoint_metadata(checkpoint: Any, name: str | Path) -> dict[str, Any]:
    """Return the checkpoint's `meta["occ4d"]`, with its JSON parsed and the weights' shapes."""
    try:
        metadata = checkpoint["meta"]["occ4d"]
        if metadata["format_version"] > FORMAT_VERSION:
            raise Occ4dError(
                f"{name} was written by occ4d {metadata['version']}. Upgrade to read it."
            )
        parsed = {key: dict(json.loads(metadata.get(key, "{}"))) for key in ("model", "data")}
        return metadata | parsed | dict(shapes=_get_shapes(checkpoint["state_dict"]))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        raise Occ4dError(
            f"{name} was not written by occ4d. Train one with `occ4d train`, or convert a "
            "published file with `occ4d convert-weights`."
        ) from None


def get_checkpoint_classes(checkpoint: Any) -> list[str]:
    return list(checkpoint["meta"].get("dataset_meta", {}).get("classes", ()))


def check_compatibility(
    checkpoint: Any,
    name: str | Path,
    model: Forecaster,
    config: Config | None,
    stage: str = "test",
    reinitialised_keys: Collection[str] = (),
) -> None:
    """Raise if the settings differ, or any weight's shape outside `reinitialised_keys`."""
    metadata = parse_checkpoint_metadata(checkpoint, name)
    problems: list[str] = []
    if config is not None:
        problems += _find_setting_differences(metadata, model, config)
        data = metadata["data"], _get_data_settings(config, stage)
        problems += iter_differences(*data, f"{stage}_dataloader", {"bbox_aware", "occupancy_root"})
    stored_shapes, model_shapes = metadata["shapes"], _get_shapes(model.state_dict())
    problems += [
        f"weight {key} is {stored_shapes.get(key, 'absent')} in the checkpoint, but "
        f"{model_shapes.get(key, 'absent')} in the config"
        for key in sorted(stored_shapes | model_shapes)
        if stored_shapes.get(key) != model_shapes.get(key) and key not in reinitialised_keys
    ]
    if problems:
        raise Occ4dError(
            f"{name} is a checkpoint of another config: {problems[0]}. "
            "Use the config that trained it, or give the checkpoint alone."
        )


def _drop_task_specific_weights(checkpoint: Any, name: str | Path, runner: Runner) -> set[str]:
    """Remove the weights that depend on changed classes, grid or cameras. Return their keys."""
    metadata, model = parse_checkpoint_metadata(checkpoint, name), get_model(runner)
    layout = add_defaults(runner.cfg.model.layout)
    changes = list(iter_differences(metadata["model"].get("layout"), layout, "layout", set()))
    for key in set(model.DATA_SETTINGS) - {"layout", "trajectory"}:
        values = metadata["model"].get(key), add_defaults(runner.cfg.model.get(key))
        changes += iter_differences(*values, key, set())
    stored_classes = get_checkpoint_classes(checkpoint)
    current_classes = list(
        getattr(runner.train_dataloader.dataset, "metainfo", {}).get("classes", stored_classes)
    )
    class_weight_prefixes = (
        model.CLASS_WEIGHTS if stored_classes and stored_classes != current_classes else ()
    )
    reinitialised_keys = {
        key for key in metadata["shapes"] if key.startswith(class_weight_prefixes)
    }
    if changes and not _find_setting_differences(metadata, model, runner.cfg, *model.DATA_SETTINGS):
        model_shapes = _get_shapes(model.state_dict())
        reinitialised_keys |= {
            k
            for k in model_shapes | metadata["shapes"]
            if metadata["shapes"].get(k) != model_shapes.get(k)
        }
    if reinitialised_keys:
        runner.logger.warning(
            f"{name} was trained on another task: "
            f"{'; '.join(changes or ['the classes differ'])}. Of its "
            f"{len(metadata['shapes'])} tensors, these are reinitialised: "
            f"{', '.join(sorted(reinitialised_keys))}."
        )
    for key in reinitialised_keys:
        checkpoint["state_dict"].pop(key, None)
    return reinitialised_keys


def _add_new_stages(checkpoint: Any, runner: Runner) -> None:
    """Give `checkpoint` the initial weights of each stage that its own config lacked."""
    settings = json.loads(checkpoint["meta"]["occ4d"]["model"])
    for name, stage in get_model(runner).named_children():
        if settings.get(name) is None and runner.cfg.model.get(name):
            runner.logger.warning(f"The checkpoint has no model.{name}, so that stage starts anew.")
            checkpoint["state_dict"].update(stage.state_dict(prefix=f"{name}."))


def _find_setting_differences(
    metadata: dict, model: Forecaster, config: Config, *ignored: str
) -> list[str]:
    ignored_keys = {*_IGNORED_SETTINGS, *model.FREE_SETTINGS, *model.TEST_SETTINGS, *ignored}
    return list(
        iter_differences(
            metadata["model"], _get_model_settings(model, config.model), "model", ignored_keys
        )
    )


def _get_shapes(weights: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in weights.items()}


def _get_model_settings(model: Any, config: Mapping[str, Any]) -> dict[str, Any]:
    return add_defaults({**config, "trajectory": model.trajectory})


def _get_data_settings(config: Config, stage: str) -> dict[str, Any]:
    """Return the data settings that must match: the image crop, and for training the labels."""
    labels = [
        data.labels for data in iter_dataset_configs(config, ("train",)) if data.get("labels")
    ]
    settings = (
        dict(images=get_image_crop(config, stage)) if config.get(f"{stage}_dataloader") else {}
    )
    return settings | (dict(labels=add_defaults(labels[0])) if labels and stage == "train" else {})


def _convert_to_builtins(value: Any) -> Any:
    if isinstance(value, HistoryBuffer):
        return [history.tolist() for history in value.data]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _convert_to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_convert_to_builtins, value))
    return value
