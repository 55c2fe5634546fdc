"""Skipping optimiser updates whose loss or gradients are not finite."""

from collections.abc import Iterable, Mapping
from typing import Any

from mmengine.dist import all_gather_object
from mmengine.runner import Runner
from torch import Tensor
from torch.nn.utils import get_total_norm

from occ4d.engine.launch import is_true_on_any_rank
from occ4d.errors import Occ4dError


def are_all_finite(tensors: Iterable[Tensor]) -> Tensor:
    return get_total_norm(tensor for tensor in tensors if tensor.is_floating_point()).isfinite()


class StepGuard:
    """A proxy for the optimiser wrapper. All ranks skip an update that is not finite on any.

    Args:
        max_skipped_updates: the number of consecutive skipped updates above which training stops.
    """

    def __init__(self, runner: Runner, max_skipped_updates: int) -> None:
        self.runner, self.max_skipped_updates = runner, max_skipped_updates
        self.skipped_update_count = 0  # consecutive
        self.is_accumulating = False
        self.has_invalid_gradients = False  # True if an accumulated gradient is NaN or infinite

    def __getattr__(self, name: str) -> Any:
        return getattr(self.runner.optim_wrapper, name)

    def __getitem__(self, name: str) -> Any:
        return self.runner.optim_wrapper[name]

    def train_step(self, batch: Any) -> dict[str, Tensor]:
        """Return the losses, or an empty dict if a loss, gradient or buffer is not finite."""
        buffers = list(self.runner.model.buffers())  # forward() updates BatchNorm statistics
        previous_values = [buffer.clone() for buffer in buffers]
        self.is_loss_finite = self.is_step_finite = True
        losses = self.runner.model.train_step(batch, optim_wrapper=self)
        if self.is_step_finite:
            return losses
        for buffer, value in zip(buffers, previous_values, strict=True):
            buffer.copy_(value)
        self._report_non_finite_step(batch)
        return {}

    def update_params(self, loss: Tensor) -> None:
        wrapper, model = self.runner.optim_wrapper, self.runner.model
        wrapper.backward(wrapper.scale_loss(loss))
        self.is_loss_finite = bool(loss.isfinite())
        checked_tensors = list(model.buffers())
        # A loss scaler lets gradients overflow to find its scale, and drops those updates itself.
        is_scaling_loss = hasattr(wrapper, "loss_scaler") and wrapper.loss_scaler.get_scale() > 1
        if not (self.has_invalid_gradients or is_scaling_loss):
            checked_tensors += [p.grad for p in model.parameters() if p.grad is not None]
        self.is_step_finite = not is_true_on_any_rank(
            not (self.is_loss_finite and are_all_finite(checked_tensors))
        )
        self.has_invalid_gradients |= not self.is_step_finite
        self.is_accumulating = not wrapper.should_update()
        if not self.is_accumulating:
            if not self.has_invalid_gradients:
                wrapper.step()
            wrapper.zero_grad()
            self.skipped_update_count = (
                self.skipped_update_count + 1 if self.has_invalid_gradients else 0
            )
            self.has_invalid_gradients = False

    def _report_non_finite_step(self, batch: Any) -> None:
        rank_results = all_gather_object((self.is_loss_finite, _format_window_ids(batch)))
        non_finite_batches = [names for is_finite, names in rank_results if not is_finite]
        subject = "The loss" if non_finite_batches else "A gradient"
        windows = ", ".join(non_finite_batches or [names for _, names in rank_results])
        message = f"{subject} is not finite at iteration {self.runner.iter + 1}, on {windows}"
        if self.skipped_update_count + self.has_invalid_gradients > self.max_skipped_updates:
            raise Occ4dError(
                f"{message}. That makes {self.max_skipped_updates + 1} in a row, so training "
                "stops; its checkpoints are valid. Check those windows, or lower the learning rate."
            )
        self.runner.logger.warning(f"{message}. All ranks skip this update.")


def _format_window_ids(batch: Any) -> str:
    samples = batch.get("data_samples", ()) if isinstance(batch, Mapping) else ()
    return ", ".join(f"{sample.get('scene')}/{sample.get('token')}" for sample in samples)
