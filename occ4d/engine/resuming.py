"""Resuming during gradient accumulation, or with another directory, execution or schedule."""

from itertools import chain
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from occ4d.engine.checkpoint_directory import INTERRUPTED
from occ4d.engine.guard import are_all_finite
from occ4d.engine.launch import get_model
from occ4d.engine.schedules import (
    copy_scheduled_values,
    is_iteration_based,
    is_schedule_unchanged,
    replay_schedule,
)
from occ4d.engine.stock_hooks import get_ema_hooks
from occ4d.engine.validation_history import VALIDATION_STEPS
from occ4d.errors import Occ4dError
from occ4d.registry import HOOKS


@HOOKS.register_module()
class ResumeHook(Hook):
    """Adapts a checkpoint's training state to the run that resumes it."""

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        weights = get_model(runner).named_parameters() if "optimizer" in checkpoint else ()
        if pending_gradients := {
            name: weight.grad.cpu() for name, weight in weights if weight.grad is not None
        }:
            checkpoint["gradients"] = (
                pending_gradients if are_all_finite(pending_gradients.values()) else {}
            )
        # OneCycleLR's state has a function, which the weights-only loader would reject.
        states = checkpoint.get("param_schedulers", [])
        for state in chain(*states.values()) if isinstance(states, dict) else states:
            for key in [key for key, value in state.items() if callable(value)]:
                del state[key]

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if not runner._resume or "optimizer" not in checkpoint:
            return
        if "ema_state_dict" in checkpoint and not get_ema_hooks(runner):
            # EMAHook stores the average as `state_dict`, and the raw weights as `ema_state_dict`.
            weights = checkpoint["state_dict"]
            weights.update({key: checkpoint["ema_state_dict"][f"module.{key}"] for key in weights})
        sampler = runner.train_dataloader.batch_sampler.sampler
        if getattr(sampler, "seed", None) == runner.seed:  # mmengine restores only `runner.seed`
            sampler.seed = checkpoint["meta"]["seed"]
        for name, gradient in checkpoint.get("gradients", {}).items():
            weight = get_model(runner).get_parameter(name)
            weight.grad = torch.empty_like(weight).copy_(gradient)
        wrapper, stored_state = runner.optim_wrapper, checkpoint["optimizer"]
        if isinstance(wrapper, OptimWrapperDict):
            for name, named_wrapper in wrapper.items():
                _adapt_optimiser_state(named_wrapper.optimizer, stored_state[name])
        else:
            _adapt_optimiser_state(wrapper.optimizer, stored_state)
        _resume_position(runner, checkpoint["meta"], checkpoint["message_hub"]["runtime_info"])
        _resume_schedules(runner, checkpoint)


def _adapt_optimiser_state(optimiser: Any, stored_state: dict[str, Any]) -> None:
    """Take `fused` and `foreach` from the config, and give moments their weights' memory format."""
    stored_count, current_count = len(stored_state["param_groups"]), len(optimiser.param_groups)
    if stored_count != current_count:
        raise Occ4dError(
            f"The checkpoint has {stored_count} optimiser parameter groups, but `optim_wrapper` "
            f"defines {current_count}. Resume with the original `optim_wrapper`."
        )
    for group, current_group in zip(
        stored_state["param_groups"], optimiser.param_groups, strict=True
    ):
        group.update(
            {key: current_group[key] for key in ("fused", "foreach") if key in current_group}
        )
        for index, weight in zip(group["params"], current_group["params"], strict=False):
            state = stored_state["state"].get(index, {})
            for key, moment in state.items():
                if (
                    isinstance(moment, torch.Tensor)
                    and moment.ndim
                    and moment.shape == weight.shape
                ):
                    state[key] = torch.empty_like(weight, device="cpu").copy_(moment)


def _resume_schedules(runner: Runner, checkpoint: dict[str, Any]) -> None:
    """If the config's schedule differs from the stored one, rebuild its state from the start."""
    wrappers, schedulers = runner.optim_wrapper, runner.param_schedulers
    if not schedulers:
        return
    optimiser_state, stored_states = checkpoint["optimizer"], checkpoint.get("param_schedulers")
    if isinstance(wrappers, OptimWrapperDict):
        schedules = [
            (wrapper, schedulers[name], optimiser_state[name], (stored_states or {}).get(name, []))
            for name, wrapper in wrappers.items()
        ]
    else:
        schedules = [(wrappers, schedulers, optimiser_state, stored_states or [])]
    if all(is_schedule_unchanged(*schedule) for schedule in schedules):
        return
    runner.logger.info("The schedule differs from the checkpoint's. Training follows the config's.")
    checkpoint.pop("param_schedulers", None)
    for wrapper, wrapper_schedulers, wrapper_state, _ in schedules:
        replay_schedule(runner, wrapper_schedulers, checkpoint)
        copy_scheduled_values(wrapper, wrapper_state)


def _resume_position(runner: Runner, meta: dict[str, Any], runtime_info: dict[str, Any]) -> None:
    iteration_count, epoch_count = runtime_info.pop("max_iters"), runtime_info.pop("max_epochs")
    if is_iteration_based(runner):
        meta["epoch"] = 0  # a hook that saves by epoch counts the finished loop as one
    else:
        # With another batch size or process count, continue from the same fraction of the epoch.
        meta["iter"] = meta["iter"] * len(runner.train_dataloader) * epoch_count // iteration_count
    # occ4d 0.3.0 saved in the stage `val` either on SIGTERM or after a completed validation.
    is_interrupted = runtime_info.get("last_ckpt", "").endswith(INTERRUPTED)
    if runtime_info.get("loop_stage") == "val" and not is_interrupted:
        step = meta["iter" if is_iteration_based(runner) else "epoch"]
        runtime_info.setdefault(VALIDATION_STEPS, [step])
