"""Hashes that identify equivalent training and test configs."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import get_world_size

from occ4d.configuration.accessors import get_loader_configs, iter_dataset_configs
from occ4d.provenance.hashes import hash_values
from occ4d.provenance.settings import CONFIG, LOADER, Effect, select_settings
from occ4d.registry import MODELS

# Stored hashes contain the package that a model was in when they were computed.
_HASHED_PACKAGE_NAMES = dict(occ4d_gastvp="occ4d_gast")


def hash_training_config(config: Config) -> str:
    """Hash the settings that affect the weights, except the seed and the data root."""
    settings = _select_training_settings(_normalise_settings(config, lambda root: None))
    training_settings = {key: value for key, value in settings.items() if key not in CONFIG}
    return hash_values([training_settings, get_world_size()])


def hash_run(config: Config, testing: bool = False) -> str:
    """Hash all settings that determine a run's weights, or with `testing` its scores."""
    settings = _normalise_settings(config, lambda root: str(Path(root).expanduser().resolve()))
    world_size = get_world_size() if config.get("train_cfg") else None  # scales the batch size
    return hash_values([settings if testing else _select_training_settings(settings), world_size])


def _normalise_settings(config: Config, normalise_root: Callable[[str], Any]) -> dict[str, Any]:
    config = Config(config.to_dict())  # a deep copy
    for dataset in iter_dataset_configs(config):
        dataset.data_root = normalise_root(dataset.get("data_root", ""))
    for loader in get_loader_configs(config):
        for key in LOADER:
            loader.pop(key, None)
    if imports := config.get("custom_imports"):
        imports["imports"] = [_HASHED_PACKAGE_NAMES.get(name, name) for name in imports["imports"]]
    ignored = select_settings(CONFIG, Effect.DRIVER)
    return {key: value for key, value in config.to_dict().items() if key not in ignored}


def _select_training_settings(settings: dict[str, Any]) -> dict[str, Any]:
    for path in getattr(MODELS.get(settings["model"]["type"]), "TEST_SETTINGS", ()):
        *modules, key = path.split(".")
        reduce(lambda section, name: section.get(name) or {}, modules, settings["model"]).pop(
            key, None
        )
    return {key: value for key, value in settings.items() if not key.startswith(("val_", "test_"))}
