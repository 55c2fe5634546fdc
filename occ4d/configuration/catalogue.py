"""The names of the shipped configs, and the valid values of `input` and `trajectory`."""

import difflib
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import yaml

from occ4d.errors import Occ4dError

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
CONFIG_ROOT = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"

STATED_CHOICES = dict(
    input=(
        *("occupancy", "occupancy-and-map", "camera-occupancy", "camera-occupancy-and-map"),
        *("cameras", "true-boxes", "unknown"),
    ),
    trajectory=("true", "predicted", "command", "unknown"),
)


def list_shipped_configs() -> dict[str, Path]:
    """Return each shipped config's path by its `Alias` in `metafile.yml`, or else its `Name`."""
    return {name: CONFIG_ROOT.parent / model["Config"] for name, model in _read_metafiles().items()}


def find_shipped_weights(name: str | Path) -> Path | None:
    """Return the checkpoint that ships with the config `name`, if there is one."""
    config = find_config(name).resolve()
    for model in _read_metafiles().values():
        if "Weights" in model and (CONFIG_ROOT.parent / model["Config"]).resolve() == config:
            return CONFIG_ROOT.parent / model["Weights"]
    return None


def _read_metafiles() -> dict[str, dict[str, str]]:
    return {
        model.get("Alias", model["Name"]): model
        for metafile in sorted(CONFIG_ROOT.glob("*/metafile.yml"))
        for model in yaml.safe_load(metafile.read_bytes())["Models"]
    }


def find_config(name: str | Path) -> Path:
    """Resolve a path, an alias or a shipped config's full name to a file."""
    if Path(name).is_file():
        return Path(name)
    configs = list_shipped_configs()
    configs |= {path.stem: path for path in configs.values()}
    if str(name) not in configs:
        close_matches = difflib.get_close_matches(str(name), configs, n=1)
        suggestion = f" Did you mean {close_matches[0]}?" if close_matches else ""
        raise Occ4dError(f"There is no config {name}.{suggestion} `occ4d list` shows the names.")
    return configs[str(name)]


def config_path(name: str) -> str:
    """Return a shipped config's path for `_base_`, given its name or its path in `configs/`.

    mmengine evaluates that list before any import, so a config uses
    `_base_ = [__import__("occ4d").config_path("gast")]`.
    """
    return str(
        CONFIG_ROOT / name if (CONFIG_ROOT / name).is_file() else find_config(_get_name(name))
    )


def import_projects() -> None:
    """Register the modules of the core and of every shipped project."""
    projects = [f"occ4d_{path.parent.name}" for path in CONFIG_ROOT.glob("*/metafile.yml")]
    for package in filter(find_spec, ["occ4d.plugin", *projects]):
        import_module(package)


def _get_name(name: str) -> str:
    """A file name identifies a shipped config, whichever directory it is in."""
    return Path(name).stem if name.endswith(".py") else name
