"""Training and testing many configs, each over several seeds."""

import gc
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import barrier, is_main_process
from mmengine.registry import DefaultScope

from occ4d.apis.loading import build_model, load_windows
from occ4d.commands.options import apply_training_options, resolve_command_config
from occ4d.commands.test import evaluate
from occ4d.commands.train import train
from occ4d.configuration.accessors import get_metric_configs
from occ4d.configuration.resolver import resolve_config
from occ4d.engine.launch import init_distributed
from occ4d.engine.saving import find_last_checkpoint, list_checkpoints
from occ4d.errors import Occ4dError
from occ4d.evaluation.protocols import find_protocol
from occ4d.fileio.files import read_json, write_json
from occ4d.fileio.outputs import RUN_RECORD, check_replaceable
from occ4d.provenance.config_hashes import hash_run
from occ4d.provenance.hashes import combine_hashes, hash_scenes, hash_values
from occ4d.registry import DATASETS, METRICS
from occ4d.reporting.tables import format_seed_table

_data_hashes: dict[str, str] = {}  # by a data set's settings, during one call of `ablate`


def run_command(args: Namespace) -> None:
    if args.protocol not in (None, "lightrocc", "cam4docc"):
        find_protocol(args.protocol)
    key, *values = args.vary or [None, None]
    if not values:
        raise Occ4dError("--vary takes a key and its values, as in --vary model.channels 32 64.")
    if key == "data_root" and args.data_root:
        raise Occ4dError("--data-root would undo --vary data_root. Leave it out.")
    configs = {}
    for path, value in product(args.configs, values):
        varied = [f"{key}={value}"] if key else []
        name = ",".join([Path(path).stem, *varied]).replace("/", "_")
        if name in configs:
            raise Occ4dError(f"Two configs are called {name}. List each once, or rename one.")
        variant_args = Namespace(**vars(args) | dict(cfg_options=[*args.cfg_options, *varied]))
        config = resolve_command_config(variant_args, "test", path)
        configs[name] = apply_training_options(args, config) if config.get("train_cfg") else config
    results = ablate(configs, args.seeds, args.work_dir or "work_dirs/ablation")
    if is_main_process():
        print(f"\n{format_seed_table(results, args.protocol)}")


def ablate(
    configs: Mapping[str, Config], seeds: Sequence[int] | None, work_dir: str | Path
) -> dict[str, list[dict[str, Any]]]:
    """Return each config's results by seed, from `work_dir/<name>/seed_<seed>`. A baseline has one.

    Finished runs are skipped and interrupted ones resumed. Configs that differ only in how they
    are tested share their training. A result gains `minutes` of training.

    Args:
        seeds: by default, each config's own.
    """
    init_distributed(next(iter(configs.values())))
    _reject_duplicate_configs(configs)
    _data_hashes.clear()
    runs: dict[tuple[str, int | None], Config] = {}
    for name, config in configs.items():
        unique_seeds = dict.fromkeys(seeds or [config.get("randomness", {}).get("seed", 0)])
        for seed in unique_seeds if config.get("train_cfg") else [None]:
            run_directory = Path(work_dir, name, "" if seed is None else f"seed_{seed}")
            overrides = {} if seed is None else {"randomness.seed": seed}
            runs[name, seed] = resolve_config(config, overrides, work_dir=run_directory)
        finished = [_is_finished(run) for (run_name, _), run in runs.items() if run_name == name]
        if not all(finished):
            _validate_test_setup(config)

    results: dict[str, list[dict[str, Any]]] = {name: [] for name in configs}
    for (name, _), run in runs.items():
        results[name].append(_complete_run(run, name, Path(work_dir)))
        gc.collect()  # a runner's reference cycles keep its model and its workers alive
    return results


def _reject_duplicate_configs(configs: Mapping[str, Config]) -> None:
    names: dict[str, str] = {}
    for name, config in configs.items():
        if (first_name := names.setdefault(hash_run(config, testing=True), name)) != name:
            raise Occ4dError(f"{first_name} and {name} come to the same settings. Leave one out.")


def _validate_test_setup(config: Config) -> None:
    """Build the test's data set and metrics, so that a config error is raised before training."""
    dataset = load_windows(config, build_model(config))
    for metric in get_metric_configs(config):
        METRICS.build(metric).dataset_meta = dataset.metainfo


def _is_finished(config: Config) -> bool:
    record = _read_record(config)
    tested = record.get("testing") == hash_run(config, testing=True)
    tested = tested and _matches_data(record, config, "test")
    return tested and Path(config.work_dir, "result.json").exists()


def _complete_run(config: Config, name: str, work_dir: Path) -> dict[str, Any]:
    out, record = Path(config.work_dir, "result.json"), _read_record(config)
    if not _is_finished(config):
        checkpoint = None
        if config.get("train_cfg"):
            trained = _find_equivalent_training(config, work_dir) or _train(config)
            checkpoint = find_last_checkpoint(trained)
            record["minutes"] = read_json(trained / "run.json")["minutes"]
        record = _read_record(config) | dict(minutes=record.get("minutes"))
        _write_record(config, record | dict(testing=None))
        evaluate(config, checkpoint, out, method=name)
        _write_record(
            config,
            record
            | dict(testing=hash_run(config, testing=True), test_data=_hash_data(config, "test")),
        )
    return read_json(out) | dict(minutes=record.get("minutes"))


def _train(config: Config) -> Path:
    record = dict(training=hash_run(config), train_data=_hash_data(config, "train"), trained=False)
    _write_record(config, record)
    start = time.perf_counter()
    if resumed := find_last_checkpoint(config.work_dir):
        config = resolve_config(config, dict(resume=True, load_from=resumed))
    train(config)
    if find_last_checkpoint(config.work_dir) is None:
        raise Occ4dError(f"{config.work_dir} got no checkpoint. Keep default_hooks.checkpoint.")
    minutes = None if resumed else (time.perf_counter() - start) / 60
    _write_record(config, record | dict(trained=True, minutes=minutes))
    return Path(config.work_dir)


def _find_equivalent_training(config: Config, work_dir: Path) -> Path | None:
    for path in [Path(config.work_dir, "run.json"), *sorted(work_dir.glob("*/*/run.json"))]:
        record = read_json(path) if path.exists() else {}
        if record.get("trained") and _matches_training(record, config):
            if Path(find_last_checkpoint(path.parent) or "").is_file():
                return path.parent
            if path.parent == Path(config.work_dir):
                raise Occ4dError(
                    f"{path.parent} has lost its checkpoint. Remove it to train again."
                )
    return None


def _read_record(config: Config) -> dict[str, Any]:
    """Return a run's `run.json`. Raise if its checkpoints were trained with other settings."""
    path = Path(config.work_dir, "run.json")
    check_replaceable(path, RUN_RECORD, "--work-dir")
    record = read_json(path) if path.exists() else {}
    if list_checkpoints(path.parent) and not _matches_training(record, config):
        raise Occ4dError(
            f"{path.parent} was trained with other settings, data or processes. Remove it, or "
            "choose another --work-dir."
        )
    return record


def _matches_training(record: Mapping[str, Any], config: Config) -> bool:
    return record.get("training") == hash_run(config) and _matches_data(record, config, "train")


def _matches_data(record: Mapping[str, Any], config: Config, stage: str) -> bool:
    """A record without a hash of the stage's data matches any."""
    stored = record.get(f"{stage}_data")
    return stored is None or stored == _hash_data(config, stage)


def _hash_data(config: Config, stage: str) -> str:
    settings = config[f"{stage}_dataloader"].dataset
    if (key := repr(settings)) not in _data_hashes:
        with DefaultScope.overwrite_default_scope(config.default_scope):
            hashes = combine_hashes(hash_scenes(DATASETS.build(settings)))
        _data_hashes[key] = hash_values(hashes.model_dump())
    return _data_hashes[key]


def _write_record(config: Config, record: dict[str, Any]) -> None:
    barrier()  # every rank must have read the previous record
    if is_main_process():
        write_json(Path(config.work_dir, "run.json"), record)
    barrier()
