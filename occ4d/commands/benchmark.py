"""Size, speed and memory of a model, plain against tuned."""

import copy
from argparse import Namespace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.logging import MMLogger
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope
from torch.utils.data._utils.pin_memory import pin_memory

from occ4d.apis.loading import build_model, load_model, load_windows
from occ4d.commands import meters
from occ4d.commands.examples import compute_agreement, open_example_data
from occ4d.commands.options import apply_training_options, has_data_root, resolve_command_config
from occ4d.commands.test import describe_run
from occ4d.configuration.accessors import iter_dataset_configs
from occ4d.configuration.resolver import build_plain_optimiser_config
from occ4d.errors import Occ4dError
from occ4d.fileio.files import write_json
from occ4d.fileio.outputs import BENCHMARK, check_output_file
from occ4d.models.execution import PRECISIONS
from occ4d.models.forecaster import Forecaster
from occ4d.structures import Forecast

GPU_WARM_UPS = 3  # for cuDNN's search, and to record graphs


def run_command(args: Namespace) -> None:
    if args.out:
        check_output_file(args.out, BENCHMARK)
    if args.amp and not args.train:
        raise Occ4dError("--amp is for --train. Set model.precision for forecasts.")
    config = apply_training_options(args, resolve_command_config(args))
    result = benchmark(config, args.checkpoint, args.repeats, has_data_root(args), args.train)
    print(format_summary(result))
    if args.out:
        write_json(args.out, result)


def benchmark(
    config: Config,
    checkpoint: str | Path | None = None,
    repeats: int = 5,
    use_test_split: bool = False,
    train: bool = False,
) -> dict[str, Any]:
    """Time one window from host arrays to host labels: medians of interleaved runs after warm-up.

    Args:
        checkpoint: without one the weights are random, and `agreement` means little.
        use_test_split: take the window from the config's test split, not from the demo world.
        train: also measure a training step, a third as often.
    """
    if train and not config.get("train_cfg"):
        raise Occ4dError(f"{config.model.type} has no training step. Leave --train out.")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = config.get("env_cfg", {}).get("cudnn_benchmark", False)
    tuned = load_model(config, checkpoint) if checkpoint else build_model(config)
    if not checkpoint:
        tuned.prepare_untrained_benchmark()
    tuned.set_execution("tuned")
    plain = copy.deepcopy(tuned)
    plain.set_execution("plain")
    window, batch = load_batches(config, tuned, use_test_split, train)
    result = dict(
        **describe_run(config, tuned, checkpoint),
        hardware=meters.describe_hardware(tuned.device),
        threads=torch.get_num_threads(),
        parameters=sum(parameter.numel() for parameter in tuned.parameters()),
    )
    result |= _measure_forecasts(plain, tuned, window["inputs"], repeats)
    return result | (
        _measure_training(config, plain, tuned, batch, -(-repeats // 3)) if train else {}
    )


def format_summary(result: dict[str, Any]) -> str:
    ms, gmac = result["ms"], dict(plain=result["gmac_plain"], tuned=result["gmac"])
    lines = [f"{result['method']}: {result['parameters']:,} parameters, on {result['hardware']}"]
    for name, milliseconds in ms.items():
        operations = f"{gmac[name]:.1f} GMAC" if name in gmac else ""
        line = f"{name:<7}{operations:>12}{milliseconds:10.1f} ms"
        if peak_fraction := result["share_of_peak"].get(name):
            line += f"  {result['precision']}, {peak_fraction:.0%} of the peak rate"
        lines.append(line + f", {ms['plain'] / milliseconds:.2f}x as fast" * (name != "plain"))
    lines.append(
        f"Tuned agrees with plain on {result['agreement']:.3%} of occupied voxels"
        f"{'' if result['checkpoint'] else ' (without a checkpoint)'}."
    )
    if ms := result.get("train_ms"):
        peak = result["train_peak_mb"]
        lines.append(f"A training step at batch {result['train_batch']}:")
        lines += [f"{n:<7}{peak[n]:9.0f} MB{ms[n]:10.1f} ms" for n in ("plain", "tuned")]
        lines[-1] += f", {ms['plain'] / ms['tuned']:.2f}x as fast"
    return "\n".join(lines)


def _measure_forecasts(
    plain: Forecaster, tuned: Forecaster, inputs: dict, repeats: int
) -> dict[str, Any]:
    frames, serial = inputs.get("images", inputs.get("occupancy", [None]))[0], count(1)

    def run(model: Forecaster, new: slice = slice(0)) -> Any:
        if frames is not None:  # a serial number in a corner makes these frames new to a stream
            frames[new].flatten(1)[:, :16] = next(serial) >> torch.arange(16) & 1
        (sample,) = model.test_step(dict(inputs=inputs, data_samples=None))
        forecast: Any = Forecast.from_sample(sample)
        return forecast.future.cpu() if forecast.instances is None else forecast.instances.masks

    jobs: dict[str, meters.Job] = dict(
        plain=partial(run, plain),
        tuned=partial(run, tuned, slice(None)),
        stream=partial(run, tuned, slice(-1, None)),
    )
    plain_macs, _ = meters.count_macs(plain, run)
    compiled, tuned.compiled = tuned.compiled, False  # counting needs each operator to be called
    macs, _ = meters.count_macs(tuned, partial(run, new=slice(None)))
    executed = {name: meters.count_executed_macs(jobs[name]) for name in ("tuned", "stream")}
    tuned.compiled = compiled
    _warm_up(jobs, tuned)
    ms = meters.measure_median_ms(jobs, repeats)
    peak = meters.measure_peak_mac_rate(tuned.device, PRECISIONS[tuned.precision])
    return dict(
        gmac=macs / 1e9,
        gmac_plain=plain_macs / 1e9,
        ms=ms,
        agreement=compute_agreement(run(plain), run(tuned), tuned.layout.free),
        peak_gmac_per_second=peak / 1e9,
        share_of_peak={
            name: 1000 * mac_count / ms[name] / peak for name, mac_count in executed.items()
        },
    )


def _measure_training(
    config: Config, plain: Forecaster, tuned: Forecaster, batch: dict, repeats: int
) -> dict[str, Any]:
    def create_job(model: Forecaster, settings: Any) -> meters.Job:
        model = copy.deepcopy(model.train())
        with DefaultScope.overwrite_default_scope(config.default_scope):
            wrapper = build_optim_wrapper(model, settings)

        def run_step() -> None:
            samples = [sample.clone() for sample in batch["data_samples"]]  # still on the host
            model.train_step(batch | dict(data_samples=samples), wrapper)

        return run_step

    MMLogger.get_instance("benchmark", log_level="ERROR")  # it would list every parameter's rate
    settings = config.optim_wrapper
    jobs = dict(
        tuned=create_job(tuned, settings),
        plain=create_job(plain, build_plain_optimiser_config(settings)),
    )
    for run_step in jobs.values():
        run_step()
    _warm_up(jobs, tuned)
    return dict(
        train_batch=len(batch["data_samples"]),
        train_ms=meters.measure_median_ms(jobs, repeats),
        train_peak_mb={
            name: meters.measure_peak_mb(run_step, tuned.device) for name, run_step in jobs.items()
        },
    )


def _warm_up(jobs: dict[str, meters.Job], tuned: Forecaster) -> None:
    """For jobs that have run once, which is enough for eager code on a CPU."""
    for job in [*jobs.values()] * GPU_WARM_UPS * (tuned.compiled or tuned.device.type == "cuda"):
        job()


def load_batches(
    config: Config, model: Forecaster, use_test_split: bool, train: bool
) -> tuple[dict, dict]:
    """Return a batch of one test window and, with `train`, a training batch of the same split."""
    with open_example_data(config, model, use_test_split) as source:
        windows, batch = load_windows(config, model, **source), {}
        middle = len(windows) // 2
        window = pseudo_collate([windows[middle]])
        if train:
            (dataset, *_) = iter_dataset_configs(config, ("train",))
            windows = load_windows(config, model, **source, pipeline=dataset.pipeline)
            indices = (middle + np.arange(config.train_dataloader.batch_size)) % len(windows)
            batch = pseudo_collate([windows[index] for index in indices.tolist()])
    if model.device.type == "cuda":  # as a data loader returns them
        window, batch = pin_memory(window), pin_memory(batch)
    return window, batch
