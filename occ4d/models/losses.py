"""Losses on occupancy and on the ego trajectory."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.errors import Occ4dError
from occ4d.geometry.poses import accumulate_steps
from occ4d.models.execution import Tunable
from occ4d.ops.voxel_classes import compute_fused_losses, supports_fused_losses
from occ4d.registry import MODELS
from occ4d.structures import UNKNOWN_LABEL, Layout


def compute_lovasz_softmax(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return the Lovász extension of 1 - IoU, averaged over the classes present in `labels`.

    Args:
        probabilities: (N, classes).
        labels: (N,).
    """
    present = labels.unique().long()
    errors = ((labels == present[:, None]).float() - probabilities.T[present]).abs()
    # For a fixed order the loss is linear in the errors, so autograd need not record the sort.
    slopes = torch.empty_like(errors)
    error_counts = torch.arange(1, len(labels) + 1, device=labels.device)
    for label, error, slope in zip(present, errors.detach(), slopes, strict=True):
        order = error.argsort(descending=True)
        missed = (labels[order] == label).cumsum(0)
        # fp32 cannot resolve a change of one voxel.
        jaccard = error_counts.double() / (missed[-1] + error_counts - missed)
        slope[order] = jaccard.diff(prepend=jaccard.new_zeros(1)).to(slope.dtype)
    return (errors * slopes).sum() / len(present)


@MODELS.register_module()
class OccupancyLoss(Tunable):
    """Class-weighted cross-entropy and Lovász-softmax, pooled over a batch's known voxels.

    Args:
        class_weights: one for each class; equal by default.
        lovasz_bins: if set, a tuned model builds a histogram of the errors with this many bins
            instead of sorting them, and never stores the logits.
    """

    class_weights: Tensor

    def __init__(
        self,
        layout: Layout,
        class_weights: Sequence[float] | None = None,
        entropy_weight: float = 1.0,
        lovasz_weight: float = 1.0,
        lovasz_bins: int | None = None,
    ) -> None:
        super().__init__()
        weights = torch.tensor(class_weights or [1] * layout.num_classes, dtype=torch.float32)
        if len(weights) != layout.num_classes:
            raise Occ4dError(
                f"class_weights needs one value for each of {layout.num_classes} classes."
            )
        self.register_buffer("class_weights", weights, persistent=False)
        self.entropy_weight = entropy_weight
        self.lovasz_weight = lovasz_weight
        self.lovasz_bins = lovasz_bins

    def forward(self, features: Tensor, embedding: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Score the logits `features @ embedding.T`: (..., E) by (classes, E), for (...) labels."""
        features, labels = features.flatten(0, -2), labels.flatten()
        if self.lovasz_bins and self.tuned and supports_fused_losses(features, embedding):
            entropy, lovasz = compute_fused_losses(
                features, embedding, labels, self.class_weights, self.lovasz_bins
            )
        else:
            is_known = labels != UNKNOWN_LABEL
            if not is_known.all():
                features, labels = features[is_known], labels[is_known]
            log_probabilities = (features @ embedding.T).float().log_softmax(-1)
            if len(labels):
                entropy = F.nll_loss(log_probabilities, labels.long(), self.class_weights)
                lovasz = compute_lovasz_softmax(log_probabilities.exp(), labels)
            else:
                entropy = lovasz = log_probabilities.sum()
        return dict(loss_ce=self.entropy_weight * entropy, loss_lovasz=self.lovasz_weight * lovasz)


@MODELS.register_module()
class TrajectoryLoss(nn.Module):
    """Squared error of the waypoints, and angular error of each step's rotation.

    Args:
        last_step_weight: waypoint weights fall linearly from 1 to this.
    """

    def __init__(
        self,
        translation_weight: float = 0.01,
        rotation_weight: float = 1.0,
        last_step_weight: float = 0.25,
    ) -> None:
        super().__init__()
        self.translation_weight = translation_weight
        self.rotation_weight = rotation_weight
        self.last_step_weight = last_step_weight

    def forward(
        self, steps: Tensor, true_steps: Tensor, accumulate: Callable = accumulate_steps
    ) -> dict[str, Tensor]:
        """Score (B, F, ...) predicted steps, which end in a quaternion, against the true ones.

        Args:
            accumulate: converts steps to (B, F, 4, 4) poses.
        """
        error = (accumulate(steps) - accumulate(true_steps))[..., :3, 3]
        weights = torch.linspace(1, self.last_step_weight, steps.shape[1], device=steps.device)
        alignment = (steps[..., -4:] * true_steps[..., -4:]).sum(-1)
        return dict(
            loss_translation=self.translation_weight * (weights * error.square().sum(-1)).mean(),
            loss_rotation=self.rotation_weight * (1 - alignment.abs()).mean(),
        )
