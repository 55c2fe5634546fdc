"""The `manifest.json` of a forecast directory: the forecasts' source and scoring settings."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from pydantic import ValidationError

from occ4d.configuration.accessors import get_metric_configs
from occ4d.configuration.catalogue import STATED_CHOICES
from occ4d.errors import Occ4dError
from occ4d.fileio.files import read_json, write_json
from occ4d.fileio.outputs import MANIFEST, check_replaceable
from occ4d.provenance.hashes import combine_hashes, hash_scenes
from occ4d.provenance.record import ContentHashes, Provenance, flatten_settings
from occ4d.provenance.settings import DATASET, Effect, select_settings
from occ4d.provenance.stored_config import is_plain_dataset, is_plain_metric

FORECAST_FORMAT_VERSION = 1

_FORECAST_KEYS = select_settings(DATASET, Effect.FORECASTS)
_SUBSET_KEYS = select_settings(DATASET, Effect.SUBSET)
_WINDOW_KEYS = select_settings(DATASET, Effect.WINDOWS | Effect.SUBSET)


def write_manifest(
    output_directory: Path, run: Mapping[str, Any], dataset: Any, config: Config, **changes: Any
) -> None:
    """Write the manifest, unless that would mislabel or overwrite other files.

    Args:
        run: from `describe_run`.
        changes: to the arguments of the config's test data set, which built `dataset`.
    """
    data, settings = dataset.describe(), config.test_dataloader.dataset.to_dict() | changes
    input_keys = ("synthetic", "missing_cameras", *["labels"] * (run["input"] == "true-boxes"))
    inputs = dict(
        **{key: data[key] for key in input_keys if key in data},
        dataset={key: settings[key] for key in _FORECAST_KEYS if key in settings},
    )
    manifest = dict(
        format_version=FORECAST_FORMAT_VERSION,
        **run,
        **inputs,
        windows={key: settings[key] for key in _WINDOW_KEYS if key in settings},
        metrics=[metric.to_dict() for metric in get_metric_configs(config)],
        inputs_hashes={name: hashes.inputs_hash for name, hashes in hash_scenes(dataset)},
    )
    manifest = json.loads(json.dumps(manifest, default=str))
    path = output_directory / "manifest.json"
    check_replaceable(path, MANIFEST, "directory")
    if any(output_directory.glob("*/*.npz")) or any(output_directory.glob("*/*/*.npz")):
        stored = read_manifest(output_directory)
        if difference := _find_difference(stored, manifest, inputs):
            raise Occ4dError(
                f"{output_directory} contains forecasts of another model, setting or input: "
                f"{difference}. Choose another directory."
            )
        manifest["windows"] = _merge_windows(stored.get("windows"), manifest["windows"])
        manifest["inputs_hashes"] = stored["inputs_hashes"] | manifest["inputs_hashes"]
    write_json(path, manifest)


def _find_difference(
    stored: Mapping[str, Any], current: Mapping[str, Any], input_keys: Iterable[str]
) -> str | None:
    """Return the first reason why two manifests cannot describe one directory."""
    if not isinstance(stored.get("inputs_hashes"), dict):
        return "its manifest does not record their input data"
    first, second = (
        Provenance(**manifest).get_forecast_source()
        | flatten_settings({key: manifest.get(key) for key in input_keys})
        for manifest in (stored, current)
    )
    for key in sorted(first | second):
        if first.get(key) != second.get(key):
            return f"{key} is {first.get(key)!s:.40} in it, but {second.get(key)!s:.40} now"
    for scene, digest in current["inputs_hashes"].items():
        if stored["inputs_hashes"].get(scene, digest) != digest:
            return f"scene {scene} had other input data"
    return None


def _merge_windows(stored: Any, current: dict[str, Any]) -> dict[str, Any]:
    """Return the window settings that cover both runs that wrote to a directory."""
    if not isinstance(stored, dict):
        return current
    if stored.get("split") != current.get("split"):
        return current if current.get("split") else stored  # `forecast` names no split
    windows = {k: v for k, v in current.items() if k not in _SUBSET_KEYS or stored.get(k) == v}
    if stored.get("scenes") and current.get("scenes"):
        windows["scenes"] = sorted({*np.ravel(stored["scenes"]), *np.ravel(current["scenes"])})
    return windows


def read_manifest(directory: Path) -> dict[str, Any]:
    """Read the manifest, if any. `method`, `input` and `trajectory` default to `unknown`."""
    path = directory / "manifest.json"
    manifest = read_json(path, parse_constant=lambda _: None) if path.exists() else {}
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format_version", 1), int):
        raise Occ4dError(f"{path} is not a manifest. See docs/reference/files.md.")
    if manifest.get("format_version", 1) > FORECAST_FORMAT_VERSION:
        raise Occ4dError(f"{path} was written by a newer occ4d. Upgrade to read it.")
    if not (isinstance(manifest.get("versions"), dict) and "occ4d" in manifest["versions"]):
        # In a third-party manifest, the other keys may have different meanings.
        manifest = {key: manifest[key] for key in ("method", *STATED_CHOICES) if key in manifest}
    manifest["method"] = str(manifest.get("method") or "unknown")
    for key, choices in STATED_CHOICES.items():
        manifest[key] = str(manifest.get(key, "unknown")).lower()  # JSON's `true` too
        if manifest[key] not in choices:
            raise Occ4dError(f"{path} has {key} {manifest[key]!r}. Use {', '.join(choices)}.")
    try:
        Provenance(**manifest)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise Occ4dError(f"{path} has an invalid {key}. Save the forecasts again.") from None
    return manifest


def get_recorded_inputs(manifest: Mapping[str, Any], scenes: Iterable[str]) -> dict[str, Any]:
    """Return the entries of a result's `data` that describe the model's input."""
    dataset, hashes = manifest.get("dataset"), manifest.get("inputs_hashes")
    inputs = dataset if isinstance(dataset, dict) else {}
    if "missing_cameras" in manifest:
        inputs = inputs | dict(missing_cameras=manifest["missing_cameras"])
    inputs = {k: inputs[k] for k in ("history_root", "cameras", "missing_cameras") if k in inputs}
    hashes = hashes if isinstance(hashes, dict) else {}
    recorded = [(s, ContentHashes(inputs_hash=str(hashes[s]))) for s in scenes if s in hashes]
    return inputs | dict(inputs_hash=combine_hashes(recorded).inputs_hash)


def get_scoring_overrides(manifest: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Return the config overrides that reproduce the scoring of the run that saved the forecasts.

    A manifest is data, so it may name only known arguments and types that are already registered.
    """
    if "metrics" not in manifest:
        return {}
    try:
        dataset, metrics = manifest["dataset"] | manifest["windows"], list(manifest["metrics"])
        is_known = is_plain_dataset(dataset) and dataset.keys() <= {*_FORECAST_KEYS, *_WINDOW_KEYS}
        is_known &= all(map(is_plain_metric, metrics))
    except (KeyError, TypeError, AttributeError):
        is_known = False
    if not (is_known and metrics):
        raise Occ4dError(
            f"{directory / 'manifest.json'} names a data set or metric that occ4d lacks. Give the "
            "config that has them with --config."
        )
    options = {f"test_dataloader.dataset.{key}": value for key, value in dataset.items()}
    return options | dict(test_evaluator=metrics[0] if len(metrics) == 1 else metrics)
