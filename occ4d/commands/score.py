"""`occ4d score`: score the saved forecasts of any method."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.evaluator import Evaluator
from tqdm import tqdm

from occ4d.apis.loading import build_windows
from occ4d.commands.options import apply_scoring_options, parse_overrides, select_options
from occ4d.commands.test import assemble_result
from occ4d.configuration.accessors import get_metric_configs
from occ4d.configuration.keys import get_parameters
from occ4d.configuration.resolver import resolve_config
from occ4d.datasets.window_dataset import report_missing_files
from occ4d.errors import Occ4dError
from occ4d.evaluation.protocols import find_protocol
from occ4d.evaluation.semantic.metric import OccupancyMetric
from occ4d.fileio.files import write_json
from occ4d.fileio.forecasts import get_forecast_path
from occ4d.fileio.outputs import RESULT, check_output_file
from occ4d.models.data_preprocessor import OccupancyPreprocessor
from occ4d.provenance.manifests import get_recorded_inputs, get_scoring_overrides, read_manifest
from occ4d.provenance.record import Provenance
from occ4d.registry import DATASETS, METRICS
from occ4d.reporting.locations import locate_forecasts
from occ4d.reporting.tables import format_score_table
from occ4d.tasks import OCCUPANCY, detect_file_task


def run_command(args: Namespace) -> None:
    config = resolve_scoring_config(
        args.directory, args.config, parse_overrides(args), args.data_root, args.release
    )
    config = resolve_config(
        config, dataset_overrides=dict(test=select_options(args, "split", "scenes"))
    )
    manifest_overrides = select_options(args, "method", "input", "trajectory")
    result = score_forecasts(
        args.directory, apply_scoring_options(args, config), args.out, **manifest_overrides
    )
    print(f"\n{format_score_table({result['method']: result})}")


def resolve_scoring_config(
    directory: str | Path,
    config: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    data_root: str | Path | None = None,
    release: str | None = None,
) -> Config:
    """Return the config that scores `directory`. The other arguments are `resolve_config`'s.

    Without `config`, the test data and metrics are the manifest's, or else the task's defaults.
    """
    directory = Path(directory)
    if (first := next(directory.glob("*/[!.]*.npz"), None)) is None:
        raise Occ4dError(
            f"{directory} holds no <scene>/<token>.npz. Name the directory above the scenes."
        )
    recorded = {} if config else get_scoring_overrides(read_manifest(directory), directory)
    if recorded:  # each data set class has its own default root
        dataset_class = DATASETS.get(recorded["test_dataloader.dataset.type"])
        default_root = (get_parameters(dataset_class) or {})["data_root"].default
        if isinstance(default_root, str):
            recorded["test_dataloader.dataset.data_root"] = default_root
    source = config or detect_file_task(first).baseline
    return resolve_config(source, recorded | dict(options or {}), data_root, release)


def score_forecasts(
    directory: str | Path,
    config: Config | None = None,
    out: str | Path | None = None,
    **manifest_overrides: str,
) -> dict[str, Any]:
    """Score saved forecasts as `evaluate` scores a model.

    Args:
        config: from `resolve_scoring_config`.
        manifest_overrides: `method`, `input` and `trajectory`.
    """
    directory, config = Path(directory), config or resolve_scoring_config(directory)
    manifest = read_manifest(directory) | manifest_overrides
    if out is not None:
        check_output_file(Path(out), RESULT)
    evaluator = Evaluator([METRICS.build(metric) for metric in get_metric_configs(config)])
    dataset = build_windows(config, **_get_label_only_overrides(config))
    evaluator.dataset_meta = dataset.metainfo
    paths = _list_required_files(directory, dataset, evaluator.metrics)

    to_present, fields = OccupancyPreprocessor(), None
    for index, path in tqdm(paths.items(), "Scoring", unit="window", mininterval=1):
        batch = pseudo_collate([dataset[index]])
        (sample,) = (to_present(batch) if dataset.TASK is OCCUPANCY else batch)["data_samples"]
        forecast = dataset.TASK.read_forecast(path, dataset.layout).to_sample_fields()
        if (fields := fields or set(forecast)) != set(forecast):
            raise Occ4dError(
                f"{path} and {next(iter(paths.values()))} differ in their optional arrays. Save "
                "the same ones for every window."
            )
        sample.set_data(forecast)
        evaluator.process([sample])
    evaluator.evaluate(len(paths))

    run = Provenance.model_validate(manifest).dump_provenance()
    result = assemble_result(run, dataset, evaluator, len(paths))
    inputs = get_recorded_inputs(manifest, [scene.name for scene in dataset.scenes])
    result["data"] |= {key: value for key, value in inputs.items() if key in result["data"]}
    config_path = None if "metrics" in manifest else config.filename
    result["locations"] = locate_forecasts(directory, dataset, config_path)
    if out is not None:
        write_json(out, result)
    return result


def _get_label_only_overrides(config: Config) -> dict[str, Any]:
    """Return the overrides with which a data set reads labels, and no model inputs."""
    dataset = config.test_dataloader.dataset
    steps = [step for step in dataset.pipeline if step["type"] not in ("LoadImages", "LoadBoxes")]
    overrides: dict[str, Any] = dict(pipeline=steps)
    if "history_root" in dataset:
        overrides["history_root"] = None
    if protocols := get_metric_configs(config)[0].get("protocols"):
        overrides["future"] = find_protocol(
            protocols if isinstance(protocols, str) else protocols[0]
        ).future
    return overrides


def _list_required_files(directory: Path, dataset: Any, metrics: Sequence[Any]) -> dict[int, Path]:
    """Return the path of each window that a protocol scores. Raise if one is missing."""
    windows = {index: dataset.get_window(index) for index in range(len(dataset))}
    hint = "Forecast every window, or choose fewer with --scenes."
    if len(metrics) == 1 and isinstance(metrics[0], OccupancyMetric):
        windows = {
            i: window for i, window in windows.items() if metrics[0].get_protocol_names(window)
        }
        hint = "Forecast every window, or choose fewer with --protocols or --scenes."
    paths = {i: get_forecast_path(directory, w["scene"], w["token"]) for i, w in windows.items()}
    report_missing_files([str(path) for path in paths.values() if not path.is_file()], hint)
    return paths
