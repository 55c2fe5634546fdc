"""Detecting unknown config keys."""

import difflib
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.registry import Registry
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from occ4d import registry
from occ4d.datasets.labels.instances import InstanceLabels
from occ4d.errors import Occ4dError
from occ4d.geometry.grid import Grid
from occ4d.structures import Layout


def get_parameters(module_class: Any) -> dict[str, inspect.Parameter] | None:
    """Return the constructor's parameters, with inherited ones, or None if they are unknown."""
    named: dict[str, inspect.Parameter] = {}
    for base in module_class.__mro__[:-1] if inspect.isclass(module_class) else ():
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            named = {
                p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
            } | named
            if all(p.kind != p.VAR_KEYWORD for p in parameters):
                return named
            if not base.__module__.startswith(("occ4d", "mmengine")):
                return None
    # Of the classes with an unconsumed `**kwargs`, only `CheckpointHook` is known to ignore it.
    return named if "max_keep_ckpts" in named else None


def _get_parameter_names(module_class: Any) -> set[str] | None:
    parameters = get_parameters(module_class)
    return None if parameters is None else set(parameters)


def _expand_stages(template: str, value: Any) -> dict[str, Any]:
    return {template.format(stage): value for stage in ("train", "val", "test")}


# What mmengine and occ4d read at the top level.
TOP_LEVEL = {
    *(_get_parameter_names(Runner) or set()) - {"cfg"},
    *("data_root", "demo", "custom_imports", "compile", "sync_bn", "model_wrapper_cfg"),
    *("find_unused_parameters", "activation_checkpointing", "efficient_conv_bn_eval"),
}
# The registry of the types under a key, and the keys that the runner takes out before building.
_REGISTRIES: dict[str, tuple[Registry, tuple[str, ...]]] = {
    "model": (registry.MODELS, ()),
    "dataset": (registry.DATASETS, ()),
    "datasets": (registry.DATASETS, ()),
    "pipeline": (registry.TRANSFORMS, ()),
    "sampler": (registry.DATA_SAMPLERS, ()),
    "optim_wrapper": (registry.OPTIM_WRAPPERS, ("constructor", "paramwise_cfg")),
    "optimizer": (registry.OPTIMIZERS, ()),
    "param_scheduler": (registry.PARAM_SCHEDULERS, ("convert_to_iter_based", "epoch_length")),
    "default_hooks": (registry.HOOKS, ("priority",)),
    "custom_hooks": (registry.HOOKS, ("priority",)),
    "log_processor": (registry.LOG_PROCESSORS, ()),
    "visualizer": (registry.VISUALIZERS, ()),
    "vis_backends": (registry.VISBACKENDS, ()),
    **_expand_stages("{}_cfg", (registry.LOOPS, ())),
    **_expand_stages("{}_evaluator", (registry.METRICS, ())),
}
_LOADER_KEYS = (
    *(_get_parameter_names(DataLoader) or ()),
    "num_batch_per_epoch",
    "disable_subprocess_warning",
)
# The keys of sections that have no type.
_UNTYPED_SECTION_KEYS: dict[str, Any] = {
    "layout": _get_parameter_names(Layout),
    "grid": _get_parameter_names(Grid),
    "labels": _get_parameter_names(InstanceLabels),
    "randomness": ("seed", "diff_rank_seed", "deterministic"),
    "auto_scale_lr": ("enable", "base_batch_size"),
    "env_cfg": ("cudnn_benchmark", "mp_cfg", "dist_cfg", "resource_limit"),
    "mp_cfg": ("mp_start_method", "opencv_num_threads"),
    "clip_grad": ("max_norm", "norm_type", "error_if_nonfinite", "foreach", "clip_value"),
    "paramwise_cfg": (
        *("custom_keys", "bypass_duplicate", "force_default_settings", "dcn_offset_lr_mult"),
        *("bias_lr_mult", "bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult"),
        "flat_decay_mult",
    ),
    **_expand_stages("{}_dataloader", _LOADER_KEYS),
}
_PER_PARAMETER_KEYS = {"lr_mult", "decay_mult", "lr", "weight_decay", "betas", "eps", "momentum"}
_METAINFO_KEYS = ("classes", "movable", "labelled", "palette", "grid", "frame_period", "lidar")
RUNNER_HOOKS = ("runtime_info", "timer", "sampler_seed", "logger", "param_scheduler", "checkpoint")


def check_overrides(config: Config, keys: Iterable[str], top_level: Collection[str]) -> None:
    """Raise for unknown override keys at the top level or in `metainfo`, which files may extend."""
    for key in keys:
        top, *parts = key.split(".")
        if top not in (known := {*TOP_LEVEL, *top_level}):
            matching_paths = [
                path
                for path in _list_key_paths(config)
                if f".{path}".endswith(f".{key}") and path != key
            ]
            raise _build_unknown_key_error(
                top, known, suggested_path=min(matching_paths, key=len, default=None)
            )
        if "metainfo" in parts[:-1]:
            index = parts.index("metainfo") + 1
            if parts[index] not in _METAINFO_KEYS:
                raise _build_unknown_key_error(".".join([top, *parts[: index + 1]]), _METAINFO_KEYS)


def check_keys(config: Config) -> None:
    """Raise for the first key that its module does not accept."""
    for path, section, _, known_keys in iter_sections(config):
        for key in section:
            if known_keys and key not in (*known_keys, "type", "_scope_", "_delete_"):
                raise _build_unknown_key_error(f"{path}.{key}", known_keys)
    hooks = config.get("default_hooks") or {}
    for name, hook in hooks.items():
        if isinstance(hook, Mapping) and "type" not in hook:
            typed = [other for other in hooks if "type" in (hooks[other] or ())]
            raise _build_unknown_key_error(
                f"default_hooks.{name}", {*RUNNER_HOOKS, *typed} - {name}
            )


class Section(NamedTuple):
    """A dict in a config, with the class that it builds and its valid keys, if they are known."""

    path: str
    content: Mapping[str, Any]
    module_class: Any
    known_keys: Collection[str] | None


def iter_sections(config: Config) -> Iterator[Section]:
    """Yield each dict that mmengine or occ4d reads, before the dicts inside it."""
    for key in sorted(config.keys() & TOP_LEVEL):
        yield from _iter_nested_sections(config[key], key, None)


def _iter_nested_sections(
    section: Any, path: str, types: tuple[Registry, tuple[str, ...]] | None
) -> Iterator[Section]:
    name = path.rpartition(".")[2]
    if not path.startswith(("model.", "default_hooks.")):
        types = _REGISTRIES.get(name, types)
    if isinstance(section, list | tuple):
        for index, item in enumerate(section):
            yield from _iter_nested_sections(item, f"{path}.{index}", types)
    elif isinstance(section, Mapping):
        module_class, known = None, _UNTYPED_SECTION_KEYS.get(name)
        if path.endswith(".custom_keys"):
            for key, options in section.items():
                if isinstance(options, Mapping):
                    yield Section(f"{path}.{key}", options, None, _PER_PARAMETER_KEYS)
            return
        if types and isinstance(section.get("type"), str) and name != "clip_grad":
            module_class = _find_registered_class(types[0], section["type"])
            parameter_names = _get_parameter_names(module_class)
            known = parameter_names and {*parameter_names, *types[1]}
            if parameter_names is None or "constructor" in section:
                return  # a third-party module's nested keys cannot be validated
        yield Section(path, section, module_class, known)
        for key, value in section.items():
            yield from _iter_nested_sections(value, f"{path}.{key}", types)


def _find_registered_class(module_registry: Registry | None, name: str) -> Any:
    """Unlike `Registry.get`, this imports nothing."""
    return (
        None
        if module_registry is None
        else module_registry.module_dict.get(name)
        or _find_registered_class(module_registry.parent, name)
    )


def _list_key_paths(section: Any, prefix: str = "") -> list[str]:
    values_by_path = {f"{prefix}{key}": value for key, value in section.items()}
    nested = (
        _list_key_paths(value, f"{path}.")
        for path, value in values_by_path.items()
        if isinstance(value, Mapping)
    )
    return [*values_by_path, *(path for paths in nested for path in paths)]


def _build_unknown_key_error(
    path: str, known: Collection[str], suggested_path: str | None = None
) -> Occ4dError:
    section, dot, key = path.rpartition(".")
    close_matches = [f"{section}{dot}{name}" for name in difflib.get_close_matches(key, known, n=1)]
    suggestion = suggested_path or next(iter(close_matches), None)
    hint = (
        f"Did you mean {suggestion}?"
        if suggestion
        else f"Use one of {', '.join(sorted(known)):.200}."
    )
    return Occ4dError(f"Unknown config key {path}. {hint}")
