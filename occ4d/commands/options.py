"""Translating command-line options into the arguments of the config resolver."""

import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config, DictAction

from occ4d.configuration.accessors import get_test_task
from occ4d.configuration.catalogue import find_shipped_weights
from occ4d.configuration.resolver import resolve_config
from occ4d.engine.allocator import keep_freed_memory
from occ4d.errors import Occ4dError
from occ4d.models.execution import choose_precision
from occ4d.ops import mmcv_op
from occ4d.tasks import OCCUPANCY


def parse_overrides(args: Namespace) -> dict[str, Any]:
    """Return `--cfg-options` by dotted key."""
    parsed = Namespace()
    DictAction([], "options")(None, parsed, args.cfg_options)
    return parsed.options


def has_data_root(args: Namespace) -> bool:
    return args.data_root is not None or "data_root" in parse_overrides(args)


def choose_checkpoint(args: Namespace) -> str | Path | None:
    """Return the checkpoint that the user gave, or else the one that ships with the config."""
    if args.checkpoint is None and (weights := find_shipped_weights(args.config)):
        print(
            f"Using {weights.name}, which occ4d ships, trained on synthetic data.", file=sys.stderr
        )
        return weights
    return args.checkpoint


def select_options(args: Namespace, *names: str) -> dict[str, Any]:
    """Return those of the named options that were given."""
    return {name: vars(args)[name] for name in names if vars(args).get(name)}


def resolve_command_config(
    args: Namespace, stage: str | None = None, source: str | Config | None = None
) -> Config:
    """Resolve `args.config`, or `source`, with the options that all commands share.

    Args:
        stage: that `--split` and `--scenes` apply to, for a command that starts a runner.
    """
    overrides, dataset_overrides = parse_overrides(args), {}
    if stage is not None:
        keep_freed_memory()
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
        overrides["launcher"] = args.launcher
        dataset_overrides[stage] = select_options(args, "split", "scenes")
    locations = args.data_root, args.release, vars(args).get("work_dir")
    return resolve_config(
        source or args.config, overrides, *locations, dataset_overrides=dataset_overrides
    )


def apply_training_options(args: Namespace, config: Config) -> Config:
    """Return the variant of `config` with `--auto-scale-lr`, `--sync_bn` and `--amp`."""
    overrides: dict[str, Any] = {}
    if vars(args).get("auto_scale_lr"):
        overrides["auto_scale_lr.enable"] = True
    if vars(args).get("sync_bn", "none") != "none":
        if args.sync_bn == "mmcv" and not mmcv_op.EXTENSION:
            raise Occ4dError("--sync_bn mmcv needs mmcv's CUDA ops. Use torch, or run `make ops`.")
        overrides["sync_bn"] = args.sync_bn
    if args.amp:
        if not torch.cuda.is_available():
            raise Occ4dError("--amp needs a CUDA GPU. Leave it out to train on the CPU.")
        if config.model.get("execution") == "plain":
            raise Occ4dError("model.execution=plain is fp32. Leave it out, or leave --amp out.")
        dtype = (
            "bfloat16" if choose_precision("auto", torch.device("cuda")) == "bf16" else "float16"
        )
        overrides["optim_wrapper"] = dict(type="AmpOptimWrapper", dtype=dtype)
    return resolve_config(config, overrides) if overrides else config


def apply_scoring_options(args: Namespace, config: Config) -> Config:
    """Return the variant of `config` with the options of `test` and `score` for semantic grids."""
    options = select_options(args, "protocols", "ray_iou", "mask", "reconstruction", "calibration")
    if options and (task := get_test_task(config)) is not OCCUPANCY:
        raise Occ4dError(
            f"--{min(options).replace('_', '-')} is for {OCCUPANCY.name}, and these are "
            f"{task.name}. Leave it out."
        )
    keys = dict(reconstruction="model.reconstruct", calibration="model.probabilities", mask="mask")
    overrides = {keys[name]: value for name, value in options.items() if name in keys}
    metric_overrides = select_options(args, "protocols", "ray_iou")
    return (
        resolve_config(config, overrides, metric_overrides=metric_overrides) if options else config
    )
