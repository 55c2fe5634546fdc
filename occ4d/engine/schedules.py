"""Parameter schedulers: their defaults, and their state when a run resumes."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

from occ4d.engine.validation_history import group_scores_by_step
from occ4d.errors import Occ4dError
from occ4d.registry import PARAM_SCHEDULERS

# The attributes of mmengine's schedulers that change during training. All others are settings.
_PROGRESS_KEYS = frozenset(
    ("last_step", "_global_step", "_last_value", "best", "num_bad_epochs", "cooldown_counter")
)


def is_iteration_based(runner: Runner) -> bool:
    """Return whether the training loop is mmengine's or occ4d's `IterBasedTrainLoop`."""
    return any(base.__name__ == "IterBasedTrainLoop" for base in type(runner.train_loop).__mro__)


def resolve_scheduler_end(runner: Runner, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a scheduler's config with an `end` wherever mmengine's default would be wrong."""
    defaults = {}
    if config.get("by_epoch", True) and is_iteration_based(runner):
        # For mmengine, this loop is one epoch: no epoch ends, and the default `end` is 1.
        scheduler_class = PARAM_SCHEDULERS.get(config["type"])
        if config.get("convert_to_iter_based"):
            # mmengine multiplies `end` by the epoch length and truncates, hence the half.
            defaults["end"] = (runner.max_iters + 0.5) / len(runner.train_dataloader)
        elif scheduler_class and not getattr(scheduler_class, "need_val_args", False):
            raise Occ4dError(
                f"param_scheduler {config['type']} counts epochs, but train_cfg counts iterations, "
                "so it would never step. Give it by_epoch=False or convert_to_iter_based=True."
            )
    if config.get("total_steps"):  # OneCycleLR raises an error in any later step
        defaults["end"] = config.get("begin", 0) + config["total_steps"]
    return {**defaults, **config}


def is_schedule_unchanged(
    wrapper: OptimWrapper,
    schedulers: Sequence[Any],
    optimiser_state: Mapping[str, Any],
    scheduler_states: Sequence[Mapping[str, Any]],
) -> bool:
    """Return whether newly built schedulers have the stored ones' settings and initial values."""

    def get_settings(states: Any, groups: Any) -> list[dict[str, Any]]:
        return [
            *(
                {k: v for k, v in state.items() if k not in _PROGRESS_KEYS and not callable(v)}
                for state in states
            ),
            *({k: v for k, v in group.items() if k.startswith("initial_")} for group in groups),
        ]

    current_states = [scheduler.state_dict() for scheduler in schedulers]
    current_settings = get_settings(current_states, wrapper.optimizer.param_groups)
    return current_settings == get_settings(scheduler_states, optimiser_state["param_groups"])


def replay_schedule(runner: Runner, schedulers: Sequence[Any], checkpoint: Mapping) -> None:
    """Step newly built schedulers up to the checkpoint, in the order in which training does."""
    epoch_count, iteration_count = checkpoint["meta"]["epoch"], checkpoint["meta"]["iter"]
    by_iteration = is_iteration_based(runner)
    step_length = 1 if by_iteration else len(runner.train_dataloader)
    step_count = iteration_count if by_iteration else epoch_count
    scores = {
        scheduler: group_scores_by_step(checkpoint["message_hub"], scheduler.monitor, step_count)
        for scheduler in schedulers
        if getattr(scheduler, "need_val_args", False)
    }

    def step_schedulers(by_epoch: bool) -> None:
        for scheduler in schedulers:
            if scheduler.by_epoch == by_epoch:
                scheduler.step()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about stepping a scheduler before the optimiser
        for iteration in range(1, iteration_count + 1):
            step_schedulers(by_epoch=False)
            step, remainder = divmod(iteration, step_length)
            if remainder or step > step_count:
                continue
            if not by_iteration:
                step_schedulers(by_epoch=True)
            for scheduler, scores_by_step in scores.items():
                for score in scores_by_step.get(step, ()):
                    scheduler.step({scheduler.monitor: score})


def copy_scheduled_values(wrapper: OptimWrapper, optimiser_state: dict[str, Any]) -> None:
    """Put the current value of each scheduled hyperparameter into a stored optimiser state."""
    stored_groups = [
        *optimiser_state["param_groups"],
        optimiser_state.get("base_param_settings", {}),
    ]
    for stored_group, group in zip(stored_groups, wrapper.param_groups, strict=False):
        # A scheduler leaves `initial_<name>` in each group, so removed schedulers count too.
        initial_keys = [key for key in {*stored_group, *group} if key.startswith("initial_")]
        for name in (key.removeprefix("initial_") for key in initial_keys):
            keys = [prefix + name for prefix in ("", "initial_", "max_", "min_")]
            for key in [*keys, "betas"] if name == "momentum" else keys:
                stored_group.pop(key, None)
                if key in group:
                    stored_group[key] = group[key]
