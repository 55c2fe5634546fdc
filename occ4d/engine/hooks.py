"""Hooks that check and report on a run."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from occ4d.configuration.accessors import (
    DATASET_KEYS,
    get_datasets_accepting_key,
    iter_dataset_configs,
)
from occ4d.datasets.window_dataset import DEFAULT_ROOT
from occ4d.engine.launch import get_model
from occ4d.engine.workers import apply_start_method, configure_workers
from occ4d.errors import Occ4dError
from occ4d.fileio.forecasts import save_forecast
from occ4d.models.forecaster import Forecaster
from occ4d.models.layers import DeformableLayer
from occ4d.ops.sampling import get_kernel_name
from occ4d.registry import HOOKS


def check_layout(model: Forecaster, dataset: Any) -> None:
    """Raise unless a model and a data set agree on the grid, the classes and the frames."""
    for field in fields(model.layout) if hasattr(dataset, "layout") else ():
        model_value = getattr(model.layout, field.name)
        dataset_value = getattr(dataset.layout, field.name)
        if model_value != dataset_value and not (field.name == "future" and model.ANY_HORIZON):
            raise Occ4dError(
                f"model.layout.{field.name} is {model_value}, but the data set's is "
                f"{dataset_value}. Set both."
            )


@HOOKS.register_module()
class SetupCheckHook(Hook):
    """Checks the model and its data under any runner, and logs once how the model will run."""

    has_trained_weights = False

    def before_run(self, runner: Runner) -> None:
        lacks_data_root = any(
            "data_root" not in dataset for dataset in iter_dataset_configs(runner.cfg)
        )
        if lacks_data_root and runner.cfg.get("data_root", DEFAULT_ROOT) != DEFAULT_ROOT:
            raise Occ4dError(
                "mmengine doesn't pass the top-level data_root on. Load the config with "
                "occ4d.configuration.resolver.resolve_config, or set each "
                "<stage>_dataloader.dataset.data_root."
            )
        for key in DATASET_KEYS:
            if key in runner.cfg and get_datasets_accepting_key(runner.cfg, key):
                raise Occ4dError(
                    f"mmengine doesn't pass the top-level {key} on. Load the config with "
                    f"occ4d.configuration.resolver.resolve_config, or set {key} in each data set."
                )
        apply_start_method(runner.cfg)
        self.model = get_model(runner)
        self.model.awaits_checkpoint = runner._load_from is not None
        if self.model.has_weights:
            runner.logger.info(
                f"Execution is {self.model.execution}, and forecasts are in {self.model.precision}."
            )
        if any(isinstance(module, DeformableLayer) for module in self.model.modules()):
            kernel = get_kernel_name(self.model.device, self.model.tuned)
            runner.logger.info(f"Here deformable attention uses the {kernel} kernel.")

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self.has_trained_weights = True

    def before_train(self, runner: Runner) -> None:
        self.has_trained_weights = True
        check_layout(self.model, runner.train_dataloader.dataset)
        if runner.val_loop is not None:
            check_layout(self.model, runner.val_dataloader.dataset)

    def before_val(self, runner: Runner) -> None:
        configure_workers(runner.val_dataloader)
        self.model.stream_count = max(1, runner.val_dataloader.num_workers)

    def before_test(self, runner: Runner) -> None:
        configure_workers(runner.test_dataloader)
        self.model.stream_count = max(1, runner.test_dataloader.num_workers)
        if self.model.has_weights and not self.has_trained_weights:
            raise Occ4dError("The model's weights are random. Set load_from to a checkpoint.")
        check_layout(self.model, runner.test_dataloader.dataset)


@HOOKS.register_module()
class SaveForecastsHook(Hook):
    """Writes each test window's forecast into `output_directory`, from the rank that made it."""

    def __init__(self, output_directory: str | Path) -> None:
        self.output_directory = output_directory

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Any
    ) -> None:
        for sample in outputs:
            save_forecast(self.output_directory, sample, get_model(runner).layout.grid)
