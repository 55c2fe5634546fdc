"""Scoring a model on a split."""

import hashlib
import json
import logging
from argparse import Namespace
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.evaluator import Evaluator

from occ4d import __version__
from occ4d.apis.loading import load_model
from occ4d.commands.options import apply_scoring_options, choose_checkpoint, resolve_command_config
from occ4d.configuration.accessors import get_image_crop, iter_dataset_configs
from occ4d.configuration.resolver import resolve_config
from occ4d.engine.checkpoints import parse_checkpoint_metadata, read_checkpoint
from occ4d.engine.hooks import SaveForecastsHook
from occ4d.engine.launch import build_runner
from occ4d.engine.progress import ProgressBarHook
from occ4d.errors import Occ4dError
from occ4d.fileio.files import write_json
from occ4d.fileio.outputs import RESULT, check_output_file
from occ4d.provenance.hashes import combine_hashes, hash_scenes
from occ4d.provenance.manifests import write_manifest
from occ4d.provenance.record import ContentHashes, Provenance
from occ4d.provenance.stored_config import get_config_name, restore_test_overrides
from occ4d.reporting.locations import locate_forecasts, locate_model
from occ4d.reporting.tables import RESULT_FORMAT_VERSION, format_score_table
from occ4d.tasks import OCCUPANCY


def run_command(args: Namespace) -> None:
    method = source = None
    if args.checkpoint is None and args.config.endswith(".pth"):
        args.checkpoint = args.config
        method, source = restore_test_config(args.checkpoint, args.work_dir)
    else:
        args.checkpoint = choose_checkpoint(args)
    config = apply_scoring_options(args, resolve_command_config(args, "test", source))
    results, is_sweep = {}, len(args.pose_noise or ()) > 1
    if is_sweep and (args.save_predictions or args.show_dir):
        raise Occ4dError(
            "A directory is for one level of --pose-noise. Give one level, or save no files."
        )
    paths: list[Path] = []
    for noise in args.pose_noise or [None]:
        variant = config if noise is None else resolve_config(config, {"model.pose_noise": noise})
        out = args.out and (
            args.out.with_stem(f"{args.out.stem}-{noise:g}") if is_sweep else args.out
        )
        directories = dict(save_predictions=args.save_predictions, show_dir=args.show_dir)
        result = evaluate(
            variant, args.checkpoint, out, method=method, on_write=paths.append, **directories
        )
        results[f"noise {noise:g}" if is_sweep else result["method"]] = result
    if is_main_process():
        print(f"\n{format_score_table(results)}\n\nResult: {', '.join(map(str, paths))}")


def restore_test_config(path: str, work_dir: str | None) -> tuple[str, Config]:
    """Return the name and the test config of a checkpoint, from its stored settings."""
    checkpoint = read_checkpoint(path)
    settings = parse_checkpoint_metadata(checkpoint, path)["model"]
    baseline, overrides = restore_test_overrides(checkpoint["meta"], settings, path)
    name = Path(get_config_name(checkpoint["meta"])).name or Path(path).stem
    return name, resolve_config(baseline, overrides, work_dir=work_dir or Path("work_dirs", name))


def evaluate(
    config: Config,
    checkpoint: str | Path | None = None,
    out: str | Path | None = None,
    save_predictions: str | Path | None = None,
    method: str | None = None,
    show_dir: str | Path | None = None,
    on_write: Callable[[Path], None] | None = None,
) -> dict[str, Any]:
    """Score the config's test split, and write the result to `out` or the run's log directory.

    Args:
        save_predictions: a directory for the forecasts, which `score_forecasts` can score again.
        method: the result's name; by default the config's.
        show_dir: a directory for each window's image.
        on_write: is called with the result's path.
    """
    # Raise config and checkpoint errors before the runner starts.
    load_model(config, checkpoint)
    if out is not None:
        check_output_file(Path(out), RESULT)
    overrides = dict(
        work_dir=str(Path(config.work_dir, "test")),  # apart from the training run's files
        load_from=checkpoint and str(checkpoint),
        resume=False,
        model_wrapper_cfg=dict(type="NoWrapper", _delete_=True),
    )
    runner = build_runner(config := resolve_config(config, overrides))
    runner.set_console_level(logging.WARNING)
    run, dataset = describe_run(config, runner.model, checkpoint), runner.test_dataloader.dataset
    run["method"] = method or run["method"]
    if save_predictions is not None:
        write_manifest(Path(save_predictions), run, dataset, config)
        runner.register_hook(SaveForecastsHook(save_predictions))
    if show_dir is not None:
        runner.register_hook(dict(type="VisualizationHook", show_dir=show_dir))
    runner.register_hook(ProgressBarHook(f"Testing {run['method']}"))
    runner.test()
    result = assemble_result(run, dataset, runner.test_evaluator, len(dataset))
    if is_main_process():
        result["locations"] = (
            locate_model(runner, checkpoint)
            if save_predictions is None
            else locate_forecasts(save_predictions, dataset)
        )
        write_json(path := Path(out or Path(runner.log_dir, "result.json")), result)
        if on_write is not None:
            on_write(path)
    return result


def assemble_result(
    run: dict[str, Any], dataset: Any, evaluator: Evaluator, window_count: int
) -> dict[str, Any]:
    """The content of a result file, once the evaluator has evaluated.

    Args:
        window_count: how many windows the metrics must have received for a complete result.
    """
    hashes = [combine_hashes(hash_scenes(dataset)) if is_main_process() else ContentHashes()]
    broadcast_object_list(hashes)
    data = dataset.describe() | hashes[0].model_dump()
    if any(getattr(m, "window_count", window_count) < window_count for m in evaluator.metrics):
        data.update(every_window=False, whole=False)
    result = dict(format_version=RESULT_FORMAT_VERSION, **run, data=data)
    result["versions"] = _get_versions()
    for metric in evaluator.metrics:
        result |= getattr(metric, "report", {})
    return result


def describe_run(config: Config, model: Any, checkpoint: str | Path | None) -> dict[str, Any]:
    """Return the provenance record of a result, a benchmark or saved forecasts."""
    weights: Any = checkpoint and dict(
        file=Path(checkpoint).name,
        sha256=hashlib.sha256(Path(checkpoint).read_bytes()).hexdigest(),
        training=read_checkpoint(checkpoint)["meta"]["occ4d"].get("training"),
    )
    from_cameras = any(data.get("history_root") for data in iter_dataset_configs(config, ("test",)))
    reads_map = model.TASK is OCCUPANCY and "raster_map" in model.get_input_names()
    record = Provenance(
        method=Path(config.filename).stem if config.filename else config.model.type,
        input=("camera-occupancy" if from_cameras else model.INPUT) + "-and-map" * reads_map,
        trajectory=model.trajectory,
        tuned_on_val=model.tuned_on_val,
        pose_noise=model.pose_noise,
        model=json.loads(json.dumps(config.model.to_dict(), default=str)),
        images=get_image_crop(config, "test"),
        checkpoint=weights,
        execution=model.execution,
        precision=model.precision,
        device=model.device.type,
    )
    return record.dump_provenance() | dict(versions=_get_versions())


def _get_versions() -> dict[str, str]:
    return dict(occ4d=__version__, torch=version("torch"), mmengine=version("mmengine"))
