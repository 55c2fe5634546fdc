"""Training loops in which each step depends only on its iteration, so resuming is exact.

They have mmengine's names and arguments, and replace its loops in the scope `occ4d`.
"""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from mmengine import runner as mmengine
from mmengine.dist import barrier

from occ4d.engine.guard import StepGuard
from occ4d.engine.launch import is_true_on_any_rank
from occ4d.engine.preemption import EXIT_STATUS, InterruptibleLoader, Preempted, StopRequest
from occ4d.engine.saving import CheckpointHook
from occ4d.engine.stock_hooks import restore_training_weights, synchronise_buffers
from occ4d.engine.validation_history import VALIDATION_STEPS
from occ4d.engine.workers import configure_workers
from occ4d.errors import Occ4dError
from occ4d.registry import LOOPS


class _Batches:
    """A batch sampler that begins at batch `start`, so that earlier batches are never loaded."""

    start = 0
    is_infinite = False

    def __init__(self, batch_sampler: Any) -> None:
        self.batch_sampler, self.sampler = batch_sampler, batch_sampler.sampler

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[list[int]]:
        return islice(
            self._iter_all_epochs() if self.is_infinite else self.batch_sampler, self.start, None
        )

    def _iter_all_epochs(self) -> Iterator[list[int]]:
        for epoch in count():
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(epoch)
            yield from self.batch_sampler


@LOOPS.register_module()
class EpochBasedTrainLoop(mmengine.EpochBasedTrainLoop):
    """mmengine's loop, with mid-epoch resuming, a check for non-finite steps and SIGTERM handling.

    Args:
        patience: the maximum number of consecutive updates to skip for non-finite values.
    """

    def __init__(self, *arguments: Any, patience: int = 10, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.stop_training = False
        self.step_guard, self.stop_request = StepGuard(self.runner, patience), StopRequest()
        self.batches = _Batches(self.dataloader.batch_sampler)
        configure_workers(self.dataloader)
        object.__setattr__(self.dataloader, "batch_sampler", self.batches)  # bypasses its check

    def run(self) -> torch.nn.Module:
        runner = self.runner
        if runner.val_loop is not None:
            runner.val_loop.dataloader = InterruptibleLoader(
                runner.val_dataloader, self.stop_request
            )
        with self.stop_request.handle_sigterm():
            runner.call_hook("before_train")
            try:
                self.run_schedule()
            except Preempted:
                for hook in runner.hooks:
                    if isinstance(hook, CheckpointHook):
                        hook.save_interrupted(runner)
                barrier()  # a launcher kills all ranks once one has exited
                raise SystemExit(EXIT_STATUS) from None
            runner.call_hook("after_train")
        return runner.model

    def run_schedule(self) -> None:
        if self._iter == self._epoch * len(self.dataloader):
            self.validate(self._epoch, self._max_epochs)  # in case a validation was interrupted
        while self._epoch < self._max_epochs and not self.stop_training:
            self.runner.call_hook("before_train_epoch")
            self.runner.model.train()
            self.batches.start = self._iter - self._epoch * len(self.dataloader)
            for index, batch in enumerate(self.dataloader, self.batches.start):
                self.run_iter(index, batch)
            self.runner.call_hook("after_train_epoch")
            self._epoch += 1
            self.validate(self._epoch, self._max_epochs)

    def run_iter(self, idx: int, data_batch: Any) -> None:
        runner = self.runner
        seeds = np.random.SeedSequence([runner.seed, runner.rank, self._iter])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        runner.call_hook("before_train_iter", batch_idx=idx, data_batch=data_batch)
        losses = self.step_guard.train_step(data_batch)
        runner.call_hook("after_train_iter", batch_idx=idx, data_batch=data_batch, outputs=losses)
        self._iter += 1
        if not self.step_guard.is_accumulating:  # reducing partial gradients would round them
            self.stop_request.stop_if_requested()

    def validate(self, completed_count: int, total_count: int) -> None:
        """Validate if it is due after `completed_count` of `total_count` epochs or iterations."""
        interval = self.dynamic_intervals[
            np.digitize(completed_count + 1, self.dynamic_milestones) - 1
        ]
        self.val_interval = interval
        is_due = completed_count >= max(1, self.val_begin) and (
            completed_count % interval == 0 or completed_count == total_count
        )
        runner = self.runner
        completed_steps = runner.message_hub.get_info(VALIDATION_STEPS, [])
        # After a resume, a repeated validation would count twice for schedulers and early stopping.
        if not is_due or runner.val_loop is None or completed_steps[-1:] == [completed_count]:
            return
        synchronise_buffers(runner)
        # Recorded in advance, because the checkpoint hook saves before `run` returns.
        runner.message_hub.update_info(VALIDATION_STEPS, [*completed_steps, completed_count])
        try:
            runner.val_loop.run()
        except Preempted:
            runner.message_hub.update_info(VALIDATION_STEPS, completed_steps)
            restore_training_weights(runner)
            raise
        self.stop_training = is_true_on_any_rank(self.stop_training)


@LOOPS.register_module()
class IterBasedTrainLoop(EpochBasedTrainLoop):
    """One epoch of `max_iters` iterations. `val_interval` counts iterations."""

    def __init__(
        self, runner: Any, dataloader: Any, max_iters: int, val_interval: int = 1000, **options: Any
    ) -> None:
        if "max_epochs" in options:
            raise Occ4dError("This config counts iterations. Set train_cfg.max_iters instead.")
        super().__init__(runner, dataloader, max_epochs=1, val_interval=val_interval, **options)
        self._max_iters, self.batches.is_infinite = int(max_iters), True

    def run_schedule(self) -> None:
        self.runner.call_hook("before_train_epoch")
        self.validate(self._iter, self._max_iters)
        self.batches.start = self._iter
        for batch in islice(self.dataloader, max(0, self._max_iters - self._iter)):
            if self.stop_training:
                break
            self.runner.model.train()
            self.run_iter(self._iter, batch)
            self.validate(self._iter, self._max_iters)
        self.runner.call_hook("after_train_epoch")
