"""The fork's losses on queries and attention, and its weight on motion. The paper has none."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from occ4d.registry import MODELS
from occ4d_lightrocc.criterion import compute_weighted_mean
from occ4d_lightrocc.targets import Queries, Targets

Schedule = Sequence[tuple[int, float]]  # pairs of an epoch, from 1, and the weight from then on
CELL_VARIANCE = 1 / 12  # of a point spread evenly over one cell, so that no width is 0
# The width loss ignores a camera with fewer silhouette cells, or a smaller fraction of attention.
MIN_WIDTH_CELLS, MIN_WIDTH_ATTENTION = 4, 0.05


def get_scheduled_weight(schedule: Schedule, epoch: int) -> float:
    """Return the weight for `epoch`; 0 before the schedule's first entry."""
    return max((pair for pair in schedule if pair[0] <= epoch), default=(0, 0.0))[1]


@MODELS.register_module()
class ExtraLosses:
    """Adds three terms to one sample's losses, and reweighs the trajectory's.

    Args:
        diversity: weight of the mean squared cosine between queries.
        width: weight of the squared log ratio of the attention's width to the object's.
        stray: weight of the attention that falls on other objects.
        trajectory: the factors on the criterion's trajectory loss. The defaults are three times
            those in the fork's config, since the fork appears to sum that loss three times.
        width_start: the first iteration, from 0, at which `width` applies.
    """

    def __init__(
        self,
        diversity: float = 1.0,
        width: float = 0.25,
        stray: float = 0.3,
        trajectory: Schedule = ((1, 0.15), (5, 0.45), (8, 0.75), (11, 1.5)),
        width_start: int = 500,
    ) -> None:
        self.diversity, self.width, self.off_target = diversity, width, stray
        self.trajectory, self.width_start = trajectory, width_start

    def __call__(
        self,
        losses: Mapping[str, Tensor],
        queries: Queries,
        targets: Targets,
        match: tuple[Tensor, Tensor],
        epoch: int,
        iteration: int,
    ) -> dict[str, Tensor]:
        assert queries.mixed is not None
        query, target = match
        attention, silhouettes = queries.attention[query], targets.silhouettes[target]
        others = (targets.silhouettes.sum(0) > 0) & (silhouettes == 0)
        in_view = silhouettes.flatten(1).any(1)
        width_weight = self.width if iteration >= self.width_start else 0.0
        return dict(
            losses,
            loss_trajectory=get_scheduled_weight(self.trajectory, epoch)
            * losses["loss_trajectory"],
            loss_diversity=self.diversity * compute_squared_cosine(queries.mixed),
            loss_width=width_weight * compute_width_loss(attention, silhouettes),
            loss_stray=self.off_target
            * compute_weighted_mean((attention * others).flatten(1).sum(1), in_view),
        )


def compute_squared_cosine(queries: Tensor) -> Tensor:
    """Return the mean squared cosine over pairs of different queries, in (K, Q, channels) sets."""
    unit = F.normalize(queries, dim=-1)
    different = 1 - torch.eye(queries.shape[1], device=queries.device)
    return compute_weighted_mean((unit @ unit.mT).square().mean(0), different)


def compute_width_loss(attention: Tensor, silhouettes: Tensor) -> Tensor:
    """Return the squared log ratio of the standard deviations of (M, C, rows, columns) maps.

    It is summed over both image axes, and averaged over the pairs of a match and a camera that
    reach `MIN_WIDTH_CELLS` and `MIN_WIDTH_ATTENTION`.
    """
    is_valid = silhouettes.sum((-2, -1)) >= MIN_WIDTH_CELLS
    is_valid &= attention.sum((-2, -1)) >= MIN_WIDTH_ATTENTION
    ratio = _compute_variances(attention) / _compute_variances(silhouettes)
    return compute_weighted_mean((ratio.log() / 2).square().sum(-1), is_valid)


def _compute_variances(maps: Tensor) -> Tensor:
    """Return the (..., 2) variances along both axes of (..., rows, columns) maps, in cells²."""
    variances = []
    for profile in (maps.sum(-1), maps.sum(-2)):
        weights = F.normalize(profile, p=1, dim=-1)
        cells = torch.arange(weights.shape[-1], device=maps.device)
        offsets = cells - (weights * cells).sum(-1, keepdim=True)
        variances.append((weights * offsets.square()).sum(-1))
    return torch.stack(variances, dim=-1) + CELL_VARIANCE
