"""The fork's two changes to the trajectory head's forecast. The paper has neither.

Each maps the head's (..., inputs) features and (..., F, 2) steps to new steps, in metres. The
losses take those of M matched queries, their true steps, and the (M, F) mask of the known ones.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.registry import MODELS
from occ4d_lightrocc.criterion import compute_weighted_mean
from occ4d_lightrocc.extra_losses import Schedule, get_scheduled_weight
from occ4d_lightrocc.heads import build_mlp


@MODELS.register_module()
class PathRefinement(nn.Module):
    """Adds a gated correction to each step, under an L1 loss on the positions that they reach."""

    def __init__(
        self,
        channels: int,
        inputs: int,
        future: int,
        loss_weight: Schedule = ((5, 0.02), (8, 0.05), (11, 0.1)),
    ) -> None:
        super().__init__()
        self.loss_weight = loss_weight
        # Initialised to the identity, so it has no effect until its loss weight is non-zero.
        self.mlp = build_mlp(inputs + 2 * future, channels, 3 * future, gain=0.0)[1:]

    def forward(self, features: Tensor, steps: Tensor) -> Tensor:
        outputs = self.mlp(torch.cat([features, steps.detach().flatten(-2)], dim=-1))
        correction, gate = outputs.unflatten(-1, (-1, 3)).split([2, 1], -1)
        return steps + gate.sigmoid() * correction

    def loss(
        self, step_errors: Tensor, centre_errors: Tensor, step_weights: Tensor, epoch: int
    ) -> Tensor:
        """Return the weighted L1 error of the absolute positions.

        Args:
            step_errors: (M, F, 2) refined steps minus true steps.
            centre_errors: (M, 2) predicted minus true present centres.
            step_weights: (M, F); 0 for an unknown step, which invalidates all later positions.
        """
        errors = (centre_errors[:, None] + step_errors.cumsum(1)).abs().sum(-1)
        error = compute_weighted_mean(errors, step_weights * (step_weights > 0).cumprod(1))
        return get_scheduled_weight(self.loss_weight, epoch) * error


@MODELS.register_module()
class StaticMode(nn.Module):
    """A binary classifier that zeroes the steps of the instances that it classifies as static.

    Args:
        travel: the largest true net displacement, in metres, that counts as static.
        moving_weight: the weight of moving objects in the loss.
        loss_weight: twice that in the fork's config, since the fork appears to sum the loss twice.
    """

    def __init__(
        self,
        channels: int,
        inputs: int,
        future: int,
        travel: float = 0.8,
        moving_weight: float = 4.0,
        loss_weight: float = 0.2,
    ) -> None:
        super().__init__()
        self.travel, self.moving_weight, self.loss_weight = travel, moving_weight, loss_weight
        self.mlp = build_mlp(inputs, channels, 2)[1:]  # logits of static and moving

    def forward(self, features: Tensor, steps: Tensor) -> Tensor:
        return steps * self.mlp(features).argmax(-1)[..., None, None]

    def compute_labels(self, truth: Tensor, known: Tensor) -> Tensor:
        """Return the (M,) mask of the objects whose net displacement exceeds `travel`."""
        return (truth * known[..., None]).sum(1).norm(dim=-1) > self.travel

    def loss(self, features: Tensor, truth: Tensor, known: Tensor) -> Tensor:
        is_moving = self.compute_labels(truth, known)
        errors = F.cross_entropy(self.mlp(features), is_moving.long(), reduction="none")
        weights = torch.where(is_moving, self.moving_weight, 1.0) * known.any(-1)
        return self.loss_weight * compute_weighted_mean(errors, weights)


class PathEdits(nn.Module):
    """The refinement and then the static mode. Either may be None."""

    def __init__(self, refinement: PathRefinement | None, static_mode: StaticMode | None) -> None:
        super().__init__()
        self.refinement, self.static_mode = refinement, static_mode

    def forward(self, features: Tensor, steps: Tensor) -> Tensor:
        for edit in self.children():
            steps = edit(features, steps)
        return steps

    def apply_true_mode(self, steps: Tensor, truth: Tensor, known: Tensor) -> Tensor:
        """Zero the steps of the objects that are labelled static, if there is a static mode.

        Only moving objects then train the regressor. If static ones did too, it would shrink the
        steps of uncertain objects, which the classifier already accounts for.
        """
        if self.static_mode is None:
            return steps
        return steps * self.static_mode.compute_labels(truth, known)[:, None, None]

    def loss(
        self,
        features: Tensor,
        steps: Tensor,
        centre_errors: Tensor,
        truth: Tensor,
        known: Tensor,
        step_weights: Tensor,
        epoch: int,
    ) -> dict[str, Tensor]:
        """Return a `loss_<name>` term for each edit. `PathRefinement.loss` gives the shapes."""
        losses = {}
        if self.refinement is not None:
            refined = self.apply_true_mode(self.refinement(features, steps), truth, known)
            losses["loss_refinement"] = self.refinement.loss(
                refined - truth, centre_errors, step_weights, epoch
            )
        if self.static_mode is not None:
            losses["loss_static"] = self.static_mode.loss(features, truth, known)
        return losses
