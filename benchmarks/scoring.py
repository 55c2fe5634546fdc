"""The cost of scoring a window under all protocols, on one core, and its memory over many windows.

The windows of a split are forecast once by rigid-warp, and then scored again and again as if they
were those of further scenes.
"""

import statistics
import tempfile
import time
import tracemalloc
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from mmengine.dataset import pseudo_collate

from occ4d.apis.loading import build_model, build_windows
from occ4d.commands.score import resolve_scoring_config, score_forecasts
from occ4d.configuration.resolver import resolve_config
from occ4d.engine.allocator import keep_freed_memory
from occ4d.evaluation.semantic.metric import OccupancyMetric
from occ4d.fileio.forecasts import save_forecast


def measure_seconds(run: Callable[[], Any], repeats: int = 3) -> float:
    run()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    config = resolve_config("rigid-warp", {"model.trajectory": "predicted"}, args.data_root)
    model, split = build_model(config), build_windows(config)
    scene = split.scenes[0].name
    dataset = build_windows(config, scenes=[scene])
    samples = [model.test_step(pseudo_collate([dataset[i]]))[0] for i in range(len(dataset))]

    def build_metric(windows: int, **options: Any) -> OccupancyMetric:
        metric = OccupancyMetric(**options)
        metric.dataset_meta = dataset.metainfo
        for window in range(windows):
            repeat_index, index = divmod(window, len(samples))
            metric.process(None, [samples[index].to_dict() | dict(scene=str(repeat_index))])
        return metric

    def report(name: str, run: Callable[[], Any], windows: int) -> None:
        print(f"{name:<58}{1000 * measure_seconds(run) / windows:8.1f} ms a window", flush=True)

    def count_with_bincount() -> None:
        for sample in samples:
            pairs = (sample.gt_future.int() * 18 + sample.pred_future).flatten(1)
            for frame in pairs:
                frame.bincount(minlength=18**2)

    report("Counts alone with torch.bincount, for comparison", count_with_bincount, len(samples))
    for windows in (100, 1000):
        run = partial(lambda count: build_metric(count).evaluate(count), windows)
        report(f"All protocols with their intervals, {windows} windows", run, windows)
    report("With RayIoU", lambda: build_metric(len(samples), ray_iou=True), len(samples))
    with tempfile.TemporaryDirectory() as directory:
        for sample in samples:
            save_forecast(directory, sample, dataset.layout.grid)
        options = {"test_dataloader.dataset.scenes": [scene]}
        scoring = resolve_scoring_config(directory, None, options, args.data_root)
        run = partial(score_forecasts, directory, scoring)
        report(f"From files, labels and forecasts, {len(samples)} windows", run, len(samples))
    for windows in (100, 1000):
        tracemalloc.start()
        metric = build_metric(windows)
        kept = tracemalloc.get_traced_memory()[0]
        metric.evaluate(windows)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{windows:>5} windows: {kept / 1e6:.2f} MB kept, {peak / 1e6:.1f} MB at the peak")


if __name__ == "__main__":
    main()
