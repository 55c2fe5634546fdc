"""Validation and test loops that load every window. They replace mmengine's in the scope occ4d."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from mmengine import runner as mmengine
from xxhash import xxh3_64_intdigest

from occ4d.configuration.accessors import iter_dataset_configs
from occ4d.engine.launch import get_model
from occ4d.evaluation.window_metric import WindowMetric, get_window_id
from occ4d.registry import LOOPS

LOSS_WINDOW_COUNT = 200  # on about this many windows at most, a validation computes the loss


def keep_last_batch(dataloader: Any) -> Any:
    """Return a loader's config without `drop_last`, which would leave windows unscored."""
    if not isinstance(dataloader, Mapping):
        return dataloader
    dataloader = {key: value for key, value in dataloader.items() if key != "drop_last"}
    if isinstance(sampler := dataloader.get("batch_sampler"), Mapping) and "drop_last" in sampler:
        dataloader["batch_sampler"] = dict(sampler, drop_last=False)
    return dataloader


@LOOPS.register_module()
class TestLoop(mmengine.TestLoop):
    def __init__(self, runner: Any, dataloader: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(runner, keep_last_batch(dataloader), *arguments, **options)


@LOOPS.register_module()
class ValLoop(mmengine.ValLoop):
    """Also logs the training loss, as `loss`, of a model that has weights."""

    def __init__(self, runner: Any, dataloader: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(runner, keep_last_batch(dataloader), *arguments, **options)
        stride = math.ceil(len(self.dataloader.dataset) / LOSS_WINDOW_COUNT)
        self.loss_metric = LossMetric(runner, stride)

    def run_iter(self, idx: int, data_batch: Any) -> None:
        super().run_iter(idx, data_batch)
        if not getattr(get_model(self.runner), "has_weights", False):
            return
        windows = [
            dict(sample.metainfo, data_batch=_select_window(data_batch, index))
            for index, sample in enumerate(data_batch["data_samples"])
        ]
        self.loss_metric.process(data_batch, windows)

    def run(self) -> dict[str, float]:
        # mmengine's loop has no step between evaluating and passing the metrics to the hooks.
        self.runner.call_hook("before_val")
        self.runner.call_hook("before_val_epoch")
        self.runner.model.eval()
        for index, data_batch in enumerate(self.dataloader):
            self.run_iter(index, data_batch)
        size = len(self.dataloader.dataset)
        metrics = self.evaluator.evaluate(size) | self.loss_metric.evaluate(size)
        self.runner.call_hook("after_val_epoch", metrics=metrics)
        self.runner.call_hook("after_val")
        return metrics


class LossMetric(WindowMetric):
    """The mean loss of about one window in `stride`, each at batch size 1 and seeded by its id.

    The result then depends on neither the batch size nor the processes, and compares across
    validations.
    """

    def __init__(self, runner: Any, stride: int) -> None:
        super().__init__()
        self.runner, self.stride, self.is_enabled = runner, stride, True
        # A mask that is only for scoring is not part of the loss.
        self.applies_masks = any(
            data.get("mask") for data in iter_dataset_configs(runner.cfg, ("train",))
        )

    @torch.no_grad()
    def count_window(self, sample: Mapping[str, Any]) -> float | None:
        seed = xxh3_64_intdigest(repr((get_window_id(sample) or ())[1:]).encode())
        if seed % self.stride or not self.is_enabled:
            return None
        model = get_model(self.runner)
        batch = sample["data_batch"]
        if not self.applies_masks:
            for key in {"gt_observed", "gt_past_observed"} & set(batch["data_samples"][0].keys()):
                batch["data_samples"][0].pop(key)
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            torch.manual_seed(seed)
            try:
                losses = model(**model.data_preprocessor(batch, True), mode="loss")
            except (AttributeError, LookupError, RuntimeError, ValueError) as error:
                # A user's loss may need what only the training pipeline loads.
                self.runner.logger.warning(f"No validation loss is logged: {error!r:.200}")
                self.is_enabled = False
                return None
        return float(model.parse_losses(losses)[0])

    def compute_metrics(self, results: Iterable[float]) -> dict[str, float]:
        losses = list(results)
        return dict(loss=sum(losses) / len(losses)) if losses else {}


def _select_window(data_batch: Mapping[str, Any], index: int) -> dict[str, Any]:
    rows = slice(index, index + 1)
    inputs = {key: values[rows] for key, values in data_batch["inputs"].items()}
    return dict(inputs=inputs, data_samples=[data_batch["data_samples"][index].new()])
