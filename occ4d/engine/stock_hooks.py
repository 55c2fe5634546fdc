"""What mmengine's optional hooks need in order to work with resuming, SIGTERM and testing.

The classes have mmengine's names and arguments, and replace its hooks in the scope `occ4d`.
"""

from pathlib import Path
from typing import Any

from mmengine import hooks as mmengine
from mmengine.dist import broadcast
from mmengine.runner import Runner

from occ4d.engine.validation_history import get_validation_scores
from occ4d.registry import HOOKS


@HOOKS.register_module()
class EarlyStoppingHook(mmengine.EarlyStoppingHook):
    """Also counts the validations before a resume, so a run that has stopped stays stopped."""

    def before_run(self, runner: Runner) -> None:
        """Do nothing. mmengine builds the training loop and its data set here, even in a test."""

    def before_train(self, runner: Runner) -> None:
        should_stop, reason = False, ""
        for score in get_validation_scores(runner.message_hub.log_scalars, self.monitor):
            should_stop, reason = self._check_stop_condition(score)
        if should_stop:
            runner.train_loop.stop_training = True
            runner.logger.info(f"EarlyStoppingHook has already stopped this run: {reason}")


@HOOKS.register_module()
class ProfilerHook(mmengine.ProfilerHook):
    """Profiles the first epoch or iterations after each start or resume of training."""

    json_trace_path: str | None

    def before_run(self, runner: Runner) -> None:
        """Do nothing. mmengine starts the profiler here, and in a test never stops it."""

    def before_train(self, runner: Runner) -> None:
        self.final_iteration = runner.iter + self.profile_times
        path = self.json_trace_path
        if path is not None and (runner.rank or Path(path).exists()):
            self.json_trace_path = str(Path(runner.log_dir, f"rank{runner.rank}_{Path(path).name}"))
            runner.logger.info(f"To keep {path}, the trace goes to {self.json_trace_path}.")
        super().before_run(runner)

    def after_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        if not self._closed:
            self.profiler.step()
            if not self.by_epoch and runner.iter + 1 == self.final_iteration:
                self._export_chrome_trace(runner)

    def after_train(self, runner: Runner) -> None:
        self.after_train_epoch(runner)  # a resumed run may have had no epoch left


def get_ema_hooks(runner: Runner) -> list[mmengine.EMAHook]:
    return [hook for hook in runner.hooks if isinstance(hook, mmengine.EMAHook)]


def restore_training_weights(runner: Runner) -> None:
    """After an interrupted validation, swap `EMAHook`'s averaged weights out of the model."""
    for hook in reversed(get_ema_hooks(runner)):
        hook.after_val_epoch(runner)


def synchronise_buffers(runner: Runner) -> None:
    """Give every rank the buffers that rank 0 saves, unless `SyncBuffersHook` averages them."""
    models = [hook.ema_model for hook in get_ema_hooks(runner)]
    if not any(isinstance(hook, mmengine.SyncBuffersHook) for hook in runner.hooks):
        models.append(runner.model)
    for model in models:
        for buffer in model.buffers():
            broadcast(buffer)
