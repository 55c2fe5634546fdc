"""Training."""

from argparse import Namespace

from mmengine.config import Config
from mmengine.runner import Runner

from occ4d.commands.options import apply_training_options, resolve_command_config
from occ4d.configuration.resolver import resolve_config
from occ4d.engine.checkpoints import read_checkpoint
from occ4d.engine.launch import build_runner
from occ4d.engine.saving import check_checkpoint_directory, find_last_checkpoint
from occ4d.errors import Occ4dError


def run_command(args: Namespace) -> None:
    config = apply_training_options(args, resolve_command_config(args, "train"))
    # With nothing to resume, a job that always passes --resume starts as its config specifies.
    if start := find_last_checkpoint(config.work_dir) if args.resume == "auto" else args.resume:
        config = resolve_config(config, dict(resume=True, load_from=start))
    train(config)


def train(config: Config) -> Runner:
    """Run a config's schedule, validating and saving checkpoints into its `work_dir`."""
    if config.get("train_cfg") is None:
        raise Occ4dError(
            f"{config.model.type} has no schedule to train by. Score it with `occ4d test`."
        )
    if config.get("model_wrapper_cfg", {}).get("type") == "NoWrapper":  # a test run's saved config
        raise Occ4dError(f"{config.filename} was saved by a test. Train from the original config.")
    if config.get("resume") and not config.get("load_from"):
        start = find_last_checkpoint(config.work_dir)
        config = resolve_config(config, dict(resume=start is not None, load_from=start))
    # Before the runner saves its config over the earlier run's.
    check_checkpoint_directory(config.work_dir, config.load_from if config.get("resume") else None)
    if config.get("load_from"):
        saved = read_checkpoint(config.load_from)
        if config.get("resume") and "optimizer" not in saved:
            raise Occ4dError(
                f"{config.load_from} has no optimiser state. Resume from an epoch_ or iter_ file."
            )
    runner = build_runner(config)
    runner.train()
    return runner
