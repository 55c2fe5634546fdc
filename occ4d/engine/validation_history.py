"""The validations that a run has completed, from which hooks and schedulers rebuild their state.

mmengine's message hub, which every checkpoint contains, already has each metric's values. The
training loop adds the step of each validation: its epoch, or its iteration in a loop by iteration.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from mmengine.logging import HistoryBuffer

VALIDATION_STEPS = "validation_steps"  # a key of the message hub's `runtime_info`


def get_validation_scores(log_scalars: Mapping[str, Any], metric: str) -> list[float]:
    """Return the metric's value in each validation, oldest first."""
    history = log_scalars.get(f"val/{metric}", [[]])
    # A checkpoint stores each `HistoryBuffer` as its two lists.
    return list(map(float, (history.data if isinstance(history, HistoryBuffer) else history)[0]))


def group_scores_by_step(
    hub_state: Mapping[str, Any], metric: str, current_step: int
) -> dict[int, list[float]]:
    """Map each step to the metric's values. occ4d 0.3.0 recorded values without their steps."""
    scores = get_validation_scores(hub_state["log_scalars"], metric)
    steps = hub_state["runtime_info"].get(VALIDATION_STEPS) or [current_step]
    steps = [steps[0]] * len(scores) + steps
    scores_by_step = defaultdict(list)
    for step, score in zip(steps[len(steps) - len(scores) :], scores, strict=True):
        scores_by_step[step].append(score)
    return scores_by_step
