"""The teacher forcing schedule of the trajectory head."""

from collections.abc import Sequence
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from occ4d.engine.launch import get_model
from occ4d.registry import HOOKS


@HOOKS.register_module()
class TeacherForcingHook(Hook):
    """Sets the probability that a sample's observed steps come from its true centres.

    The probability depends only on the epoch or iteration, so a resumed run needs no state. The
    hook also sets the model's `epoch` and `iteration`, for the scheduled loss weights.

    Args:
        chances: the probability for each epoch; 0 after the last.
        interval: use periods of this many iterations instead of epochs.
    """

    def __init__(
        self, chances: Sequence[float] = (1, 1, 1, 1, 0.9, 0.7, 0.5), interval: int | None = None
    ) -> None:
        self.probabilities, self.interval = chances, interval

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        period = runner.iter // self.interval if self.interval else runner.epoch
        model = get_model(runner)
        model.teacher_forcing = (
            self.probabilities[period] if period < len(self.probabilities) else 0
        )
        model.epoch, model.iteration = 1 + period, runner.iter
