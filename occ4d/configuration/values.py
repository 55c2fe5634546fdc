"""Checking the type and range of a config's values before any module receives them."""

import inspect
import logging
import math
from collections import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from numbers import Integral, Real
from operator import or_
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from mmengine.config import Config

from occ4d.configuration.keys import RUNNER_HOOKS, get_parameters, iter_sections
from occ4d.errors import Occ4dError


@dataclass(frozen=True)
class Rule:
    """`description` completes the sentence "Set it to ..."."""

    description: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: "Rule") -> "Rule":
        description = f"{self.description}, or {other.description}"
        return Rule(description, lambda value: self.accepts(value) or other.accepts(value))


def _build_range_rule(number_type: type, low: float, high: float = math.inf) -> Rule:
    noun = "an integer" if number_type is Integral else "a number"
    bounds = f"from {low} to {high:,}" if high < math.inf else f"of at least {low}"
    return Rule(
        f"{noun} {bounds}" if low > -math.inf else noun,
        lambda value: (
            isinstance(value, number_type) and type(value) is not bool and low <= value <= high  # type: ignore[operator]
        ),
    )


def _build_list_rule(item: Rule, length: int | None = None) -> Rule:
    return Rule(
        f"a list of {f'{length} ' if length else ''}items, each {item.description}",
        lambda value: (
            isinstance(value, list | tuple)
            and length in (None, len(value))
            and all(map(item.accepts, value))
        ),
    )


def _build_choice_rule(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


_NONE = Rule("None", lambda value: value is None)
_BOOLEAN = Rule("True or False", lambda value: isinstance(value, int) and value in (0, 1))
_TEXT = Rule("a string", lambda value: isinstance(value, str))
_DICT = Rule("a dict", lambda value: isinstance(value, Mapping))
_OBJECT = Rule(_DICT.description, lambda value: not isinstance(value, str | Real | list | None))
_DICTS = Rule("a list of dicts", _build_list_rule(_OBJECT).accepts)
_TYPE_NAME = Rule("the name of a registered type", lambda v: isinstance(v, str) or callable(v))
_NUMBER = _build_range_rule(Real, -math.inf)
_COUNT = _build_range_rule(Integral, 0)
_POSITIVE_COUNT = _build_range_rule(Integral, 1)
_SIZE = _build_range_rule(Integral, 1, 2**16)  # the bound stops an allocation that cannot succeed
_POSITIVE_NUMBER = Rule("a positive number", lambda value: _NUMBER.accepts(value) and value > 0)
_STEP_COUNT = Rule(  # 1e4 is a float
    _POSITIVE_COUNT.description, lambda value: _POSITIVE_NUMBER.accepts(value) and value % 1 == 0
)
_FRAME_COUNT = _build_range_rule(Integral, 1, 1000)
_BUILTIN_PACKAGES = ("occ4d", "mmengine", "torch")
_SIZE_NAMES = ("channels", "hidden", "heads", "points", "width", "embedding_width", "stride")
_STAGES = ("train", "val", "test")

_TOP_LEVEL_RULES = {
    **{f"{stage}_{key}": _DICT | _NONE for stage in _STAGES for key in ("cfg", "dataloader")},
    **dict.fromkeys(("val_evaluator", "test_evaluator", "param_scheduler"), _DICTS | _DICT | _NONE),
    "custom_hooks": _DICTS | _NONE,
    "visualizer": _DICT | _NONE,
    "default_scope": _TEXT,
    "log_level": _build_choice_rule(*logging.getLevelNamesMapping()) | _COUNT,
    **dict.fromkeys(("optim_wrapper", "default_hooks", "log_processor"), _DICT | _NONE),
    **dict.fromkeys(("model", "randomness", "env_cfg", "auto_scale_lr"), _DICT),
    **dict.fromkeys(("load_from", "work_dir"), Rule("a path", lambda v: not isinstance(v, Real))),
    "resume": Rule("True or False, and name the checkpoint in load_from", _BOOLEAN.accepts),
}
# By the end of a key's path, or else by its name. A default of None is accepted too.
_KEY_RULES = {
    **dict.fromkeys(("layout", "grid", "dataset", "sampler", "optimizer"), _DICT),
    **dict.fromkeys(("mp_cfg", "dist_cfg"), _DICT),
    "mp_start_method": _build_choice_rule("forkserver", "spawn", "fork") | _NONE,
    **dict.fromkeys(("history", "future"), _FRAME_COUNT),
    "layout.num_classes": _build_range_rule(Integral, 2, 255),  # uint8, and 255 is unknown
    "layout.cameras": _build_list_rule(_TEXT),
    "grid.shape": _build_list_rule(_SIZE, 3),
    "grid.origin": _build_list_rule(_NUMBER, 3),
    **dict.fromkeys(("grid.voxel_size", "base_batch_size", "start_factor"), _POSITIVE_NUMBER),
    **dict.fromkeys(("batch_size", "accumulative_counts"), _SIZE),
    **dict.fromkeys(("max_epochs", "max_iters", "val_interval"), _STEP_COUNT),
    **dict.fromkeys(
        ("logger.interval", "window_size", "step_size", "window_stride"), _POSITIVE_COUNT
    ),
    "encoder.widths": _build_list_rule(_SIZE),
    "num_workers": _build_range_rule(Integral, 0, 1024),
    "opencv_num_threads": _COUNT,
    "randomness.seed": _build_range_rule(Integral, 0, 2**32 - 1) | _NONE,
    **dict.fromkeys(("lr", "weight_decay", "max_norm"), _build_range_rule(Real, 0)),
    "dropout": _build_range_rule(Real, 0, 1),
    "clip_grad": _DICT | _NONE,
    "init_cfg": _DICT | _DICTS,
    **dict.fromkeys(("dataset.pipeline", "vis_backends"), _DICTS),
    "protocols": Rule("a list of protocols", lambda value: not isinstance(value, Real)),
    **dict.fromkeys(("persistent_workers", "pin_memory", "drop_last", "enable"), _BOOLEAN),
    **dict.fromkeys(("deterministic", "diff_rank_seed", "cudnn_benchmark", "by_epoch"), _BOOLEAN),
}
_REQUIRED_KEYS = {
    "layout": ("grid", "num_classes", "history", "future"),
    "grid": ("shape", "voxel_size", "origin"),
    **{f"{stage}_dataloader": ("dataset", "sampler") for stage in _STAGES},
}


def check_values(config: Config) -> None:
    """Raise for the first value of a wrong type or out of range, and name its key."""
    for key in sorted(_TOP_LEVEL_RULES.keys() & config.keys()):
        _check_value(key, config[key], _TOP_LEVEL_RULES[key])
    for path, section, module_class, known_keys in iter_sections(config):
        parameters = get_parameters(module_class) or {}
        section_name = path.rpartition(".")[2]
        for key in _REQUIRED_KEYS.get(section_name, ()):
            if key not in section:
                raise Occ4dError(f"{path} has no {key}. Set {path}.{key}.")
        for key, value in section.items():
            parameter = parameters.get(key)
            if value is None and parameter and parameter.default is None:
                continue
            rule = _infer_rule(parameter, module_class) if parameter else None
            # In a user's module, a name such as `width` may have another meaning.
            is_builtin = module_class is None or _get_package(module_class) in _BUILTIN_PACKAGES
            if is_builtin and (known_keys or section_name in ("train_cfg", "metainfo")):
                rule = _KEY_RULES.get(f"{section_name}.{key}") or _KEY_RULES.get(key) or rule
            if key == "type":
                rule = _TYPE_NAME
            elif path == "default_hooks":
                rule = _DICT | _NONE if key in RUNNER_HOOKS else _DICT
            if rule:
                _check_value(f"{path}.{key}", value, rule)


def _get_package(module_class: type) -> str:
    """A project's package, such as `occ4d_gast`, counts as `occ4d`."""
    return module_class.__module__.partition(".")[0].partition("_")[0]


def _check_value(path: str, value: Any, rule: Rule) -> None:
    if not rule.accepts(value):
        raise Occ4dError(f"{path} is {value!r:.80}. Set it to {rule.description}.")


def _infer_rule(parameter: inspect.Parameter, module_class: type) -> Rule | None:
    declaring_class = next(
        base
        for base in module_class.__mro__
        if "__init__" in vars(base)
        and parameter.name in inspect.signature(vars(base)["__init__"]).parameters
    )
    if _get_package(declaring_class) == "occ4d":
        if parameter.annotation is int and parameter.name in _SIZE_NAMES:
            return _SIZE
        return _build_annotation_rule(parameter.annotation)
    # Other libraries' annotations are often too narrow: OneCycleLR's float may be a list.
    if isinstance(parameter.default, bool):
        return _BOOLEAN
    if isinstance(parameter.default, Real) and parameter.annotation in (int, float):
        return Rule("a number", lambda value: not isinstance(value, str | None))
    return None


def _build_annotation_rule(annotation: Any) -> Rule | None:
    """Return None for a type that has no rule, such as `str`: modules name their own choices."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    rules = [_build_annotation_rule(argument) for argument in arguments if argument is not ...]
    known_rules = [rule for rule in rules if rule]
    if (origin or annotation) in (dict, abc.Mapping):
        return _DICT
    if origin is None:
        return {bool: _BOOLEAN, int: _COUNT, float: _NUMBER, NoneType: _NONE}.get(annotation)
    if len(known_rules) < len(rules):
        return None
    if origin is UnionType:
        return reduce(or_, known_rules)
    if origin in (tuple, list, abc.Sequence) and len({*arguments} - {...}) == 1:
        item = _build_range_rule(Integral, -math.inf) if int in arguments else known_rules[0]
        has_length = origin is tuple and ... not in arguments
        return _build_list_rule(item, len(arguments) if has_length else None)
    return None
