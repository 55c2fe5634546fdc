"""A model's settings as JSON, so that a checkpoint describes its model without any code."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from occ4d.configuration.catalogue import import_projects
from occ4d.configuration.keys import get_parameters
from occ4d.errors import Occ4dError
from occ4d.provenance.settings import MODEL, Effect, select_settings
from occ4d.registry import MODELS
from occ4d.tasks import OCCUPANCY

# Never restored from a checkpoint. The first two could specify a file or a URL to load.
_UNRESTORED_KEYS = (
    *("init_cfg", "data_preprocessor", "pose_noise"),
    *select_settings(MODEL, Effect.EXECUTION | Effect.SCORES),
)


def add_defaults(config: Any) -> Any:
    """Return `config` as JSON values, with the default arguments of each registered module."""
    if isinstance(config, list | tuple):
        return [add_defaults(item) for item in config]
    if not isinstance(config, Mapping):
        return config.__name__ if isinstance(config, type) else config
    settings = {key: add_defaults(value) for key, value in config.items()}
    if module := "type" in settings and MODELS.get(settings["type"]):
        for name, default in _get_defaults(module).items():
            settings.setdefault(name, default)
    return settings


def restore_model_config(settings: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Return the `model` config of a checkpoint's stored settings."""
    import_projects()
    config = convert_to_config(dict(settings), source)
    model_class = MODELS.get(config["type"])
    for key in getattr(model_class, "RETIRED_SETTINGS", ()):
        config.pop(key, None)
    if getattr(model_class, "TASK", None) is not OCCUPANCY:
        config.pop("trajectory", None)  # stored for every model, but no argument of this one
    return config


def convert_to_config(settings: Any, source: object) -> Any:
    """Convert stored settings to a config. They may specify only registered types."""
    if isinstance(settings, list):
        return [convert_to_config(item, source) for item in settings]
    if not isinstance(settings, dict):
        return settings
    defaults: dict[str, Any] = {}
    if "type" in settings or "_scope_" in settings:
        # Not `MODELS.get`, which imports any module that a dotted name specifies.
        module = MODELS.module_dict.get(str(settings.get("type")))
        if module is None or "_scope_" in settings:
            raise Occ4dError(
                f"{source} names the type {settings.get('type')!r:.80}, which is not registered in "
                "occ4d. Import the package that has it, or give the config too."
            )
        defaults = _get_defaults(module)  # omitted, as a parent module may override them
    return {
        key: convert_to_config(value, source)
        for key, value in settings.items()
        if key not in _UNRESTORED_KEYS and (key not in defaults or defaults[key] != value)
    }


def iter_differences(stored: Any, current: Any, path: str, ignored_keys: set[str]) -> Iterator[str]:
    """Describe each common setting whose values differ, except `ignored_keys` (names or paths).

    An argument that one side omits, such as one added since, counts as having its default.
    """
    if isinstance(stored, dict) and isinstance(current, dict):
        if "type" in current and stored.get("type") == current["type"]:
            defaults = _select_defaults(get_parameters(MODELS.get(current["type"])) or {})
            stored, current = defaults | stored, defaults | current
        for key in sorted(stored.keys() & current.keys(), key=lambda key: (key != "type", key)):
            names = {key, f"{path}.{key}".removeprefix("model.")}
            if ignored_keys.isdisjoint(names) and not key.startswith("loss_"):
                yield from iter_differences(
                    stored[key], current[key], f"{path}.{key}", ignored_keys
                )
    elif stored != current:
        stored_value, current_value = (
            v.get("type", v) if isinstance(v, dict) else v for v in (stored, current)
        )
        yield f"{path} is {stored_value} in the checkpoint, but {current_value} in the config"


def _get_defaults(module: Any) -> dict[str, Any]:
    return _select_defaults(inspect.signature(module).parameters)


def _select_defaults(parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    return {
        name: add_defaults(parameter.default)
        for name, parameter in parameters.items()
        if isinstance(parameter.default, bool | int | float | str | tuple | None)
    }
