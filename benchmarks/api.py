"""Forecasts and what-if forecasts through the Python API, interleaved in one run.

python benchmarks/api.py --data-root ROOT gast-vp gast
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from occ4d import Inferencer
from occ4d.apis.loading import build_model, build_windows
from occ4d.commands import meters
from occ4d.configuration.resolver import resolve_config

PATHS = [[(3.0 * t, 0.1 * k * t, 0.01 * k * t) for t in range(1, 7)] for k in range(8)]


def load(name: str, **settings: Any) -> Inferencer:
    """Load a config's model with random weights."""
    metadata = dict(format_version=1, model="{}")
    weights = build_model(resolve_config(name)).state_dict()
    with tempfile.TemporaryDirectory() as directory:
        torch.save(
            dict(meta=dict(occ4d=metadata), state_dict=weights), Path(directory, "random.pth")
        )
        return Inferencer(name, Path(directory, "random.pth"), **settings)


def call_uncached(method: Any, *arguments: Any, **window: Any) -> Any:
    """Call an inferencer's method after clearing its feature cache."""
    method.__self__.model.eval()
    return method(*arguments, **window)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+")
    parser.add_argument("--data-root", required=True)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    windows = build_windows(resolve_config("rigid-warp", data_root=args.data_root))
    inputs = windows[len(windows) // 2]["inputs"]
    poses = inputs["world_from_ego"].numpy()
    past = dict(occupancy=inputs["occupancy"], poses=poses[:4])
    jobs: dict[str, meters.Job] = {}
    for name in args.configs:
        tuned = load(name, precision=args.precision)
        plain = load(name, execution="plain")
        for path, model in dict(tuned=tuned, plain=plain).items():
            jobs[f"{name}, {path}"] = partial(
                call_uncached, model.forecast, **past, future_poses=poses[4:]
            )
        jobs[f"{name}, {len(PATHS)} what-if paths"] = partial(
            call_uncached, tuned.what_if, PATHS, **past
        )
    for job in jobs.values():
        job()
    times = meters.measure_median_ms(jobs, args.repeats)
    for name, ms in times.items():
        print(f"{name:<40}{ms:8.0f} ms{ms / next(iter(times.values())):7.2f} of the first")


if __name__ == "__main__":
    main()
