"""`assess_paths` on a data root's windows, and how often it flags the path that was driven.

python benchmarks/queries.py --data-root ROOT [MODEL_OR_CHECKPOINT]
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from occ4d import Inferencer, Prediction
from occ4d.apis.loading import build_windows
from occ4d.commands import meters
from occ4d.configuration.resolver import resolve_config

PATH_COUNTS = (1, 1000, 10_000)
TIMED_WINDOW_COUNT = 8


def draw_arcs(count: int, times: NDArray) -> NDArray:
    """Return (count, T, 3) paths at up to 12 m/s and 0.3 rad/s."""
    speeds, yaw_rates = np.random.default_rng(0).uniform((0, -0.3), (12, 0.3), (count, 1, 2)).T
    yaws = yaw_rates.T * times
    chords = speeds.T * times * np.sinc(yaws / 2 / np.pi)
    return np.dstack([chords * np.cos(yaws / 2), chords * np.sin(yaws / 2), yaws])


def assess_copy(prediction: Prediction, paths: NDArray) -> None:
    """Assess `paths` on a copy of `prediction`, which like a new forecast has no cached scene."""
    replace(prediction).assess_paths(paths)


def forecast_and_assess(model: Inferencer, past: dict, paths: NDArray) -> None:
    model.forecast(**past, frame="present").assess_paths(paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="rigid-warp")
    parser.add_argument("--data-root", required=True)
    args = parser.parse_args()

    model = Inferencer(args.model)
    windows = build_windows(resolve_config("rigid-warp", data_root=args.data_root), split=None)
    timed_indices = np.linspace(0, len(windows) - 1, TIMED_WINDOW_COUNT).astype(int)
    timings, flagged_counts = [], dict(forecast=0, labels=0)
    for index in range(len(windows)):
        window = windows[index]
        occupancy, poses = window["inputs"]["occupancy"], window["inputs"]["world_from_ego"]
        forecast = model.forecast(occupancy=occupancy, poses=poses[:4], future_poses=poses[4:])
        labels = window["data_samples"].gt_future.numpy()
        flagged_counts["forecast"] += forecast.collides(forecast.poses)
        exact = replace(forecast, semantics=labels, probabilities=None)
        flagged_counts["labels"] += exact.collides(forecast.poses)
        if index in timed_indices:
            jobs: dict[str, meters.Job] = {}
            for count in PATH_COUNTS:
                paths = draw_arcs(count, forecast.times)
                jobs[f"{count:,} paths, first query"] = partial(assess_copy, forecast, paths)
                jobs[f"{count:,} paths, further query"] = partial(forecast.assess_paths, paths)
            if model.model.IGNORES_PATH:
                past = dict(occupancy=occupancy, poses=poses[:4])
                paths = draw_arcs(1000, forecast.times)
                jobs["1,000 paths, with the forecast"] = partial(
                    forecast_and_assess, model, past, paths
                )
            timings.append(meters.measure_median_ms(jobs, 3))
    for name in timings[0]:
        values = [timing[name] for timing in timings]
        print(f"{name:<32}median {np.median(values):7.1f} ms, slowest window {max(values):7.1f} ms")
    for name, count in flagged_counts.items():
        print(f"The driven path is flagged in {count} of {len(windows)} windows, on the {name}.")


if __name__ == "__main__":
    main()
