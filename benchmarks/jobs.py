"""Time every user job at a base size and at ten times that size, by command and in Python.

The base size is one scene of 20 frames, or 10 training steps. For the index it is a tenth of
nuScenes trainval. Python calls are made in one process, after a first call that isn't timed.
"""

import contextlib
import io
import os
import shutil
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from large_root import write_large_root

from occ4d.apis.loading import build_windows
from occ4d.commands.forecast import forecast_scene
from occ4d.commands.meters import measure_seconds
from occ4d.commands.score import resolve_scoring_config, score_forecasts
from occ4d.commands.test import evaluate
from occ4d.commands.train import train
from occ4d.configuration.resolver import resolve_config
from occ4d.datasets.checks.labels import check_labels
from occ4d.engine.allocator import keep_freed_memory
from occ4d.engine.saving import find_last_checkpoint
from occ4d.reporting.leaderboard import write_leaderboard
from occ4d.synthetic import write_world

SIZES = (1, 10)
FRAMES, STEPS, TRAINVAL_FRAMES = 20, 10, 34_149


@dataclass(frozen=True)
class Job:
    """A job as a command and as a Python call. Each takes a new output directory."""

    name: str
    command: Callable[[Path], list[Any]]
    call: Callable[[Path], Any]


def iter_jobs(work_directory: Path, size: int) -> Iterator[Job]:
    """Yield the jobs of one size, each after the jobs that write its inputs."""
    world, shape = (
        work_directory / f"world-{size}",
        dict(train_scenes=1, val_scenes=size, frames=FRAMES),
    )
    sizes = [f"--{key.replace('_', '-')}={value}" for key, value in shape.items()]
    root = ["--data-root", world]

    def build_config(name: str, out: Path, **options: Any) -> Any:
        return resolve_config(name, options | dict(log_level="ERROR"), world, work_dir=out)

    def write_demo_world(out: Path) -> None:
        write_world(out, **shape)  # type: ignore[arg-type]
        if not world.exists():
            out.rename(world)

    yield Job("synth", lambda out: ["synth", out, *sizes], write_demo_world)
    yield Job(
        "labels",
        lambda out: ["labels", "lightrocc", *root],
        lambda out: check_labels(build_windows(build_config("lightrocc", out), pipeline=[])),
    )
    for model in ("gast-tiny-row6", "lightrocc-tiny-soft"):
        yield from iter_model_jobs(model, work_directory, size, root, build_config)
    yield Job(
        "test rigid-warp",
        lambda out: ["test", "rigid-warp", *root, "--work-dir", out],
        lambda out: evaluate(
            build_config("rigid-warp", out), out=work_directory / f"results-{size}/warp.json"
        ),
    )
    yield Job(
        "leaderboard",
        lambda out: ["leaderboard", work_directory / f"results-{size}", "--out", out / "page.html"],
        lambda out: write_leaderboard([work_directory / f"results-{size}"], out / "page.html"),
    )


def iter_model_jobs(
    model: str, work_directory: Path, size: int, root: list, build_config: Callable
) -> Iterator[Job]:
    name, saved = model.partition("-")[0], work_directory / f"saved-{model}-{size}"
    schedule, checkpoint = {"train_cfg.max_iters": STEPS * size}, work_directory / f"{model}.pth"
    overrides = ["--cfg-options", *(f"{key}={value}" for key, value in schedule.items())]

    def run_training(out: Path) -> None:
        train(build_config(model, out, **schedule))
        if not checkpoint.exists():
            shutil.copy(str(find_last_checkpoint(out)), checkpoint)

    def draw(out: Path) -> None:
        forecast_scene(build_config(model, out), checkpoint, "demo-val-0000", out, frame)

    frame = 5 if size == 1 else None  # one window, or the scene's 11 to 14
    scene = ["--scene", "demo-val-0000", *([] if frame is None else ["--frame", frame])]
    yield Job(
        f"train {name}",
        lambda out: ["train", model, *root, "--work-dir", out, *overrides],
        run_training,
    )
    yield Job(
        f"test {name}",
        lambda out: [
            "test",
            model,
            checkpoint,
            *root,
            "--work-dir",
            out,
            "--save-predictions",
            out,
        ],
        lambda out: evaluate(build_config(model, out), checkpoint, save_predictions=saved),
    )
    yield Job(
        f"score {name}",
        lambda out: ["score", saved, *root],
        lambda out: score_forecasts(saved, resolve_scoring_config(saved, data_root=root[1])),
    )
    yield Job(
        f"draw {name}",
        lambda out: ["forecast", model, checkpoint, *root, *scene, "--out", out],
        draw,
    )


def measure_loading_rate(root: Path, name: str, windows: int, **options: Any) -> float:
    """Return the number of shuffled training windows that one thread loads per second."""
    config = resolve_config(name, options, root)
    pipeline = config.train_dataloader.dataset.pipeline
    dataset, threads = (
        build_windows(config, pipeline=pipeline, test_mode=False),
        torch.get_num_threads(),
    )
    order = np.random.default_rng(0).integers(len(dataset), size=windows).tolist()
    torch.set_num_threads(1)
    dataset[0]
    rate = windows / measure_seconds(lambda: [dataset[index] and None for index in order])
    torch.set_num_threads(threads)
    return rate


def measure_indexing(work_directory: Path, size: int) -> Iterator[tuple[str, float]]:
    root = work_directory / f"large-{size}"
    write_large_root(work_directory / "world-1", root, TRAINVAL_FRAMES * size // SIZES[-1])
    readers = dict(
        nuScenes=partial(resolve_config, "lightrocc-tiny", data_root=root),
        Occ3D=partial(resolve_config, "gast", data_root=root),
    )
    for name, reader in readers.items():
        job = partial(build_windows, reader(), split=None, test_mode=False)
        yield from ((f"index {name}, {state}", measure_seconds(job)) for state in ("new", "cached"))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "--samples", type=Path, help="real roots, occ3d/ and nuscenes/, to load too"
    )
    args = parser.parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as directory:
        work_directory = Path(directory)
        os.environ["OCC4D_CACHE"] = str(work_directory / "cache")
        output_directories = (work_directory / f"out-{number}" for number in count())

        def run_command(*arguments: Any) -> float:
            line = [sys.executable, "-m", "occ4d", *map(str, arguments)]
            return measure_seconds(partial(subprocess.run, line, check=True, capture_output=True))

        def call(job: Any) -> float:
            with (
                contextlib.redirect_stdout(io.StringIO()),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                return measure_seconds(partial(job.call, next(output_directories)))

        print(f"--help {min(run_command('--help') for _ in range(3)):.2f} s")
        print(f"{'seconds':<28}{'size':>5}{'command':>9}{'Python':>9}")
        for size in SIZES:
            for job in iter_jobs(work_directory, size):
                in_python = [call(job) for _ in range(2 if size == 1 else 1)][-1]
                by_command = run_command(*job.command(next(output_directories)))
                print(f"{job.name:<28}{size:>5}{by_command:9.2f}{in_python:9.2f}", flush=True)
            for name, duration in measure_indexing(work_directory, size):
                print(f"{name:<28}{size:>5}{'':>9}{duration:9.2f}", flush=True)

        loads: list[tuple[Path, str, dict]] = [
            (work_directory / "world-10", n, {}) for n in ("gast", "lightrocc-704")
        ]
        if args.samples:
            real = {"labels.source": "lidar", "test_dataloader.dataset.split": "mini_val"}
            loads += [
                (args.samples / "occ3d", "gast", {}),
                (args.samples / "nuscenes", "lightrocc-704", real),
            ]
        for root, name, options in loads:
            rate = measure_loading_rate(root, name, 100 if name == "gast" else 20, **options)
            print(f"load {name} from {root.name}: {rate:.1f} windows a second", flush=True)


if __name__ == "__main__":
    main()
