"""A model and hooks with which a complete training run takes a fraction of a second."""

from pathlib import Path

import torch
from mmengine.hooks import Hook
from torch import nn

import tests.support.data_errors  # noqa: F401
from occ4d.commands.train import train
from occ4d.configuration.resolver import resolve_config
from occ4d.models.forecaster import OccupancyForecaster
from occ4d.registry import HOOKS, MODELS
from occ4d.structures import Forecast
from tests.support.small import LAYOUT

EPOCH_LENGTH = 3  # training windows of the `root` fixture


@MODELS.register_module()
class LookupForecaster(OccupancyForecaster):
    """Maps each label of the present frame to logits."""

    def __init__(self, **common):
        super().__init__(**common)
        self.embedding = nn.Embedding(self.layout.num_classes, self.layout.num_classes)
        self.norm = nn.BatchNorm3d(self.layout.num_classes)

    def compute_logits(self, observation):
        return self.norm(self.embedding(observation.occupancy[:, -1].long()).movedim(-1, 1))

    def forecast(self, observation):
        labels = self.compute_logits(observation).argmax(1).byte()
        return Forecast(torch.stack([labels] * self.layout.future, dim=1))

    def loss(self, observation, samples):
        target = torch.stack([sample.gt_future[0] for sample in samples]).long()
        return dict(loss_ce=nn.functional.cross_entropy(self.compute_logits(observation), target))


@HOOKS.register_module()
class AddScoresHook(Hook):
    """Adds metrics that depend on the iteration alone. `peak` improves up to iteration 6."""

    priority = "HIGHEST"

    def after_val_epoch(self, runner, metrics):
        metrics.update(rising=float(runner.iter), peak=float(min(runner.iter, 6)))


@HOOKS.register_module()
class RecordHyperparametersHook(Hook):
    """Appends each iteration's learning rates and momentum to a file in the work directory."""

    def before_train_iter(self, runner, **_):
        groups = runner.optim_wrapper.param_groups
        values = [value for group in groups for value in (group["lr"], group["betas"][0])]
        with Path(runner.work_dir, "hyperparameters.txt").open("a") as file:
            print(*values, file=file)


def read_hyperparameters(work_dir):
    lines = Path(work_dir, "hyperparameters.txt").read_text().splitlines()
    return [[float(value) for value in line.split()] for line in lines]


def build_config(config, root, work_dir, iterations, *hooks, by_epoch=False, **options):
    """Return a config that saves and validates every 3 iterations. Keys use __ for dots."""
    loop = dict(max_iters=iterations, val_interval=EPOCH_LENGTH)
    if by_epoch:
        loop = dict(max_epochs=iterations // EPOCH_LENGTH, val_interval=1)
    defaults = {
        "model": dict(_delete_=True, type="LookupForecaster", layout=LAYOUT, precision="fp32"),
        "train_cfg": dict(_delete_=True, by_epoch=by_epoch, **loop),
        "train_dataloader.batch_size": 1,
        "val_dataloader.dataset.indices": 1,
        # Serialising calls `gc.collect`, which takes longer than the run.
        "train_dataloader.dataset.serialize_data": False,
        "val_dataloader.dataset.serialize_data": False,
        "val_evaluator.protocols": ["strict"],
        "optim_wrapper.optimizer.lr": 0.1,
        "param_scheduler": None,
        "default_hooks.checkpoint.by_epoch": by_epoch,
        "default_hooks.checkpoint.interval": loop["val_interval"],
        "default_hooks.checkpoint.save_best": "rising",
        "custom_hooks": [
            dict(type="AddScoresHook"),
            dict(type="RecordHyperparametersHook"),
            *hooks,
        ],
        "resume": True,
    }
    options = {
        key.replace("checkpoint__", "default_hooks__checkpoint__").replace("__", "."): value
        for key, value in options.items()
    }
    return resolve_config(config, defaults | options, root, work_dir=work_dir)


def run_training(*arguments, **options):
    return train(build_config(*arguments, **options))
