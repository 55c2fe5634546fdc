"""The progress bar of a training or test run."""

import sys
from typing import Any

from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner
from tqdm import tqdm

from occ4d.registry import HOOKS


@HOOKS.register_module()
class ProgressBarHook(Hook):
    """A progress bar, for runs that suppress INFO messages."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.interval = 1 if sys.stderr.isatty() else 60  # seconds; a log file keeps each update
        self.bar = tqdm(disable=True)  # until a loop starts, and on all ranks but the first

    @master_only
    def before_train(self, runner: Runner) -> None:
        self.bar = tqdm(
            desc=self.label, initial=runner.iter, total=runner.max_iters, mininterval=self.interval
        )

    @master_only
    def before_test(self, runner: Runner) -> None:
        self.bar = tqdm(
            desc=self.label, total=len(runner.test_dataloader), mininterval=self.interval
        )

    @master_only
    def _after_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Any, mode: str
    ) -> None:
        if mode == "train" and outputs:
            self.bar.set_postfix(loss=f"{outputs['loss'].item():.3f}", refresh=False)
        if mode != "val":
            self.bar.update()

    def after_run(self, runner: Runner) -> None:
        self.bar.close()
