"""The whole product in a few minutes: generate, train, score and draw."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from occ4d.commands.forecast import forecast_scene
from occ4d.commands.options import parse_overrides
from occ4d.commands.test import evaluate
from occ4d.commands.train import train
from occ4d.configuration.resolver import resolve_config
from occ4d.datasets.labels.instances import SPARSE_SOURCES
from occ4d.engine.allocator import keep_freed_memory
from occ4d.engine.saving import find_last_checkpoint
from occ4d.fileio.outputs import MANIFEST
from occ4d.provenance.settings import DATASET, Effect, select_settings
from occ4d.reporting.tables import format_score_table
from occ4d.synthetic import write_world

_CAPTIONS = {
    ".png": "Picture:",
    ".gif": "Animation:",
    ".jpg": "Cameras:",
    "-queries.jpg": "Queries:",
}


def run_command(args: Namespace) -> None:
    keep_freed_memory()
    print(run_demo(args.method, args.work_dir, parse_overrides(args)))


def run_demo(method: str, out: Path, options: dict | None = None) -> str:
    """Follow the `demo` key of the config `<method>-demo`, and return the closing report.

    An interrupted demo resumes from its last checkpoint.
    """
    world, run = out / "world", out / method

    name = f"{method}-demo"
    config = resolve_config(name, options, world, work_dir=run / name)
    hooks = [
        *config.get("custom_hooks", []),
        dict(type="ProgressBarHook", label=f"Training {name}"),
    ]
    config = resolve_config(config, dict(log_level="WARNING", custom_hooks=hooks, resume=True))
    plan, world_settings = config.demo, dict(config.demo.world)
    if config.train_dataloader.dataset.get("labels", {}).get("source") in SPARSE_SOURCES:
        world_settings["parts"] = [*plan.world.parts, "lidar"]
    write_world(world, **world_settings)
    train(config)
    checkpoint = find_last_checkpoint(config.work_dir)

    results = {}
    for baseline in plan.baselines:
        scoring = resolve_config(
            baseline, get_window_overrides(config), world, work_dir=run / baseline
        )
        results[baseline] = evaluate(scoring, out=run / f"{baseline}.json")
    scoring = resolve_config(name, options, world, work_dir=run / name)
    results[name] = evaluate(scoring, checkpoint, out=run / f"{name}.json")
    forecast_directory = Path(config.work_dir, "forecast")
    _remove_forecasts(forecast_directory)
    (saved,) = forecast_scene(config, checkpoint, plan.scene, forecast_directory, plan.frame)
    image_paths = sorted(path for path in saved.parent.glob(f"{saved.stem}*") if path != saved)
    files = "".join(f"\n{_CAPTIONS[p.name.removeprefix(saved.stem)]:<11}{p}" for p in image_paths)
    return f"\n{format_score_table(results)}\n\nResults:   {run}{files}"


def _remove_forecasts(directory: Path) -> None:
    """Remove an earlier demo's forecast arrays, which may be of another checkpoint."""
    if (manifest := directory / "manifest.json").is_file() and MANIFEST.matches(manifest):
        for image in directory.glob("*/*.gif"):
            image.with_suffix(".npz").unlink(missing_ok=True)


def get_window_overrides(config: Config) -> dict[str, Any]:
    """Return the overrides with which a baseline is tested on this config's windows and labels."""
    dataset = config.test_dataloader.dataset
    keys = select_settings(DATASET, Effect.WINDOWS | Effect.SUBSET)
    return {f"test_dataloader.dataset.{key}": dataset[key] for key in keys if key in dataset}
