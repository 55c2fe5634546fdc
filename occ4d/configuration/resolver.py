"""From a file and overrides to a final config. No other module edits a config."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import get_world_size

from occ4d.configuration.accessors import (
    DATASET_KEYS,
    get_datasets_accepting_key,
    get_loader_configs,
    get_metric_configs,
    iter_dataset_configs,
)
from occ4d.configuration.catalogue import find_config, import_projects
from occ4d.configuration.files import read_config_file
from occ4d.configuration.keys import check_keys, check_overrides
from occ4d.configuration.recordings import adapt_to_recording
from occ4d.configuration.values import check_values
from occ4d.errors import Occ4dError
from occ4d.registry import MODELS
from occ4d.tasks import STAGES

Overrides = Mapping[str, Any]


def resolve_config(
    source: str | Path | Config,
    overrides: Overrides | None = None,
    data_root: str | Path | None = None,
    release: str | None = None,
    work_dir: str | Path | None = None,
    *,
    dataset_overrides: Mapping[str, Overrides] | None = None,
    metric_overrides: Overrides | None = None,
) -> Config:
    """Return a new, validated config, and import the modules that it registers.

    Args:
        source: a path, a name from `occ4d list`, or a config of which to derive a variant.
        overrides: by dotted key, as in `--cfg-options`.
        data_root, release: of every data set. One without a root takes the top-level `data_root`.
        work_dir: by default the config's, or else `work_dirs/<config name>`.
        dataset_overrides: for each stage, arguments that replace those of its data sets.
        metric_overrides: arguments that replace those of the test's first metric.
    """
    overrides = overrides or {}
    config = (
        copy.deepcopy(source)
        if isinstance(source, Config)
        else read_config_file(find_config(source))
    )
    _apply_overrides(config, overrides)
    if missing_keys := [key for key in ("default_scope", "model") if key not in config]:
        raise Occ4dError(
            f"Config {source} does not define {' or '.join(missing_keys)}. Set `_base_` to a "
            "config from `occ4d list`."
        )
    if isinstance(config.model, Mapping) and MODELS.get(str(config.model.get("type"))) is None:
        import_projects()
    check_values(config)  # the steps below rely on the types
    check_overrides(
        config, overrides, [key for key in DATASET_KEYS if get_datasets_accepting_key(config, key)]
    )

    _resolve_datasets(config, data_root or overrides.get("data_root"), release)
    adapt_to_recording(config)
    for stage, arguments in (dataset_overrides or {}).items():
        for dataset in iter_dataset_configs(config, (stage,)):
            for key, value in copy.deepcopy(dict(arguments)).items():
                dataset[key] = value
    if metric_overrides:
        get_metric_configs(config)[0].update(metric_overrides)
    _resolve_runtime(config)
    name = Path(config.filename or "config").stem
    config.work_dir = str(work_dir or config.get("work_dir") or Path("work_dirs", name))
    check_values(config)
    check_keys(config)
    return config


def resolve_runner_config(config: Config) -> Config:
    """Return the variant of `config` for this machine's device and process group."""
    overrides: dict[str, Any] = {}
    if config.get("launcher", "none") != "none" and not torch.cuda.is_available():
        if config.get("sync_bn") and get_world_size() > 1:
            raise Occ4dError("PyTorch synchronises BatchNorm on GPUs only. Leave --sync_bn out.")
        finds_unused = config.get("find_unused_parameters", False)
        wrapper = dict(
            device_ids=None, forward_sync_buffers=False, find_unused_parameters=finds_unused
        )
        overrides.update(sync_bn=None, model_wrapper_cfg=config.get("model_wrapper_cfg", wrapper))
    for stage in STAGES:
        for loader in get_loader_configs(config, (stage,)):
            settings = dict(pin_memory=loader.get("pin_memory", torch.cuda.is_available()))
            if loader.sampler.type == "ContiguousSampler":
                workers, batch_size = loader.get("num_workers", 0), loader.get("batch_size", 1)
                settings["sampler"] = dict(workers=workers, batch_size=batch_size)
            overrides[f"{stage}_dataloader"] = settings
    return resolve_config(config, overrides)


def _apply_overrides(config: Config, options: Mapping[str, Any]) -> None:
    try:
        config.merge_from_dict(copy.deepcopy(dict(options)))
    except (KeyError, TypeError, AttributeError) as error:
        reason = str(error.args[0]).partition(". ")[0]
        raise Occ4dError(
            f"Can't apply {', '.join(options):.150} to the config: {reason:.150}. Give each value "
            "a key that ends in a name, as in param_scheduler.0.end=10."
        ) from None


def build_plain_optimiser_config(wrapper: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `optim_wrapper` config without mixed precision or a fused optimiser."""
    plain = dict(wrapper, optimizer={k: v for k, v in wrapper["optimizer"].items() if k != "fused"})
    if plain.get("type") == "AmpOptimWrapper":
        plain = {k: v for k, v in plain.items() if k not in ("loss_scale", "dtype", "use_fsdp")}
        plain["type"] = "OptimWrapper"
    return plain


def _resolve_datasets(config: Config, data_root: str | Path | None, release: str | None) -> None:
    """Pass the top-level keys on to the data sets that accept them."""
    if data_root is not None:
        config.data_root = str(data_root)
    for dataset in iter_dataset_configs(config):
        if data_root is not None or ("data_root" in config and "data_root" not in dataset):
            dataset.data_root = config.data_root
        if release is not None:
            dataset.release = release
    for key in DATASET_KEYS:
        if key in config and (datasets := get_datasets_accepting_key(config, key)):
            value = config.pop(key)
            if key == "labels" and not isinstance(value, Mapping):
                raise Occ4dError(f"labels is {value!r}. Set its keys, as in labels.source={value}.")
            if key == "history_root":  # a training set that has none keeps the true history
                datasets = [dataset for dataset in datasets if dataset.get(key)] or datasets
            for dataset in datasets:
                dataset[key] = {**dataset.get(key, {}), **value} if key == "labels" else value


def _resolve_runtime(config: Config) -> None:
    for loader in get_loader_configs(config):
        if not loader.get("num_workers"):
            loader.pop("persistent_workers", None)
    if config.model.get("execution") == "plain" and config.get("optim_wrapper"):
        config.optim_wrapper = build_plain_optimiser_config(config.optim_wrapper)
    # For a loop without a type, mmengine would build its default class.
    if (loop := config.get("train_cfg")) and "type" not in loop:
        loop.type = f"{'Epoch' if loop.pop('by_epoch', True) else 'Iter'}BasedTrainLoop"
    for key, name in ("val_cfg", "ValLoop"), ("test_cfg", "TestLoop"):
        if config.get(key) is not None:
            config[key].setdefault("type", name)
