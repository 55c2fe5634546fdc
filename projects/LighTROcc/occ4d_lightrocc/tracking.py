"""Association of the votes over time, which gives each seeded query a velocity.

In an earlier frame, the vote nearest to a moving object's present position often belongs to another
object. The tracker therefore scores entire straight paths through the frames. Shapes use K for the
votes of one frame and N for a query's hypotheses. A velocity is in metres per frame, in the ground
plane of the present frame.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.geometry.constants import get_constant
from occ4d_lightrocc.criterion import compute_weighted_mean

# Units that normalise the scorer's inputs, in metres.
STEP_UNIT, LANE_UNIT, RANGE_UNIT = 3.0, 8.0, 25.0
# The scale of a vote's error along and across its ray: metres, plus a fraction of its range.
MIN_ERROR, ERROR_PER_METRE = 0.7, (0.04, 0.015)
MIN_LOG_EVIDENCE = -12.0
VELOCITY_ERROR = 0.7  # metres per frame; the scale of the loss's kernel
LABEL_RADIUS, LABEL_RADIUS_PER_METRE = 1.5, 0.06  # within which a seed gets an object's velocity


@dataclass(frozen=True)
class Tracks:
    """The velocity hypotheses of K seeds. The first hypothesis is exactly 0.

    Attributes:
        positions, confidences: (B, K, 2) and (B, K), of the seeds.
        velocities, logits: (B, K, N, 2) and (B, K, N).
    """

    positions: Tensor
    confidences: Tensor
    velocities: Tensor
    logits: Tensor

    def select_velocities(self) -> Tensor:
        """Return the (B, K, 2) most probable velocities."""
        best = self.logits.argmax(-1)[..., None, None].expand(-1, -1, 1, 2)
        return self.velocities.gather(2, best)[:, :, 0]


class VoteTracker(nn.Module):
    """Proposes velocities that link a seed to an earlier vote, and scores them with an MLP.

    Args:
        hypotheses: the maximum of N.
        hidden: the width of the MLP.
    """

    def __init__(self, history: int, hypotheses: int = 16, hidden: int = 32) -> None:
        super().__init__()
        self.hypotheses = hypotheses
        self.scorer = nn.Sequential(
            nn.Linear(14 + 5 * (history - 1), hidden),
            nn.GELU(),
            nn.Linear(hidden, hidden),
            nn.GELU(),
            nn.Linear(hidden, 1, bias=False),
        )

    def forward(self, positions: Tensor, logits: Tensor) -> Tracks:
        """Track the present votes, of (B, H, K, 2) `positions` and (B, H, K) confidence logits."""
        seeds, confidences = positions[:, -1], logits[:, -1].sigmoid()
        velocities = propose_velocities(positions, logits, self.hypotheses)
        ranges, speeds = seeds.norm(dim=-1, keepdim=True), velocities.norm(dim=-1, keepdim=True)
        # Traffic has typical velocities at each position around the ego.
        seed_features = torch.cat(
            [
                (seeds / LANE_UNIT).tanh(),
                torch.cat([seeds.abs(), ranges], -1) / RANGE_UNIT,
                confidences[..., None],
            ],
            dim=-1,
        )
        features = [
            torch.cat([velocities, velocities.abs(), speeds], -1) / STEP_UNIT,
            velocities @ _build_ray_axes(seeds) / STEP_UNIT,
            (speeds == 0).float(),
            seed_features[:, :, None].expand(-1, -1, velocities.shape[2], -1),
            compute_evidence(positions, logits, velocities).flatten(3),
        ]
        return Tracks(seeds, confidences, velocities, self.scorer(torch.cat(features, -1))[..., 0])


def propose_velocities(positions: Tensor, logits: Tensor, count: int) -> Tensor:
    """Return (B, K, N, 2): 0, then the velocities from the nearest confident earlier votes."""
    displacements = positions[:, -1, :, None, None] - positions[:, None, :-1]
    velocities = (displacements / _get_ages(positions)[:, None, None]).flatten(2, 3)
    costs = (velocities / STEP_UNIT).square().sum(-1)
    costs = costs - F.logsigmoid(logits[:, None, :-1]).flatten(2)
    best = costs.topk(min(count - 1, costs.shape[2]), largest=False).indices
    return F.pad(velocities.gather(2, best[..., None].expand(-1, -1, -1, 2)), (0, 0, 1, 0))


def compute_evidence(positions: Tensor, logits: Tensor, velocities: Tensor) -> Tensor:
    """Describe the votes near each hypothesis's position in each earlier frame.

    The first of the (B, K, N, 2) `velocities` must be 0.

    Returns:
        (B, K, N, H - 1, 5), each normalised: the log of the votes' confidence-weighted density;
        then, averaged under that density, their confidence, the density of other seeds at their
        position, and their offset along and across the seed's ray.
    """
    seeds, votes = positions[:, -1], positions[:, None, None, :-1]
    axes, ranges = _build_ray_axes(seeds), seeds.norm(dim=-1, keepdim=True)
    paths = seeds[:, :, None, None] - velocities[:, :, :, None] * _get_ages(positions)[:, None]
    offsets = votes - paths[..., None, :]
    offsets = (offsets.flatten(2, 4) @ axes).view(offsets.shape)
    errors = MIN_ERROR + ranges * get_constant(ERROR_PER_METRE, seeds)
    log_kernels = _compute_log_kernel(offsets / errors[:, :, None, None, None])
    log_densities = log_kernels + F.logsigmoid(logits[:, None, None, :-1])
    weights = log_densities.softmax(-1)
    # A vote that another seed still covers is probably that seed's parked vehicle.
    covered = log_kernels[:, :, :1].exp() * logits[:, -1, :, None, None, None].sigmoid()
    evidence = [
        log_densities.logsumexp(-1).clamp(min=MIN_LOG_EVIDENCE) / 3,
        (weights * logits[:, None, None, :-1].sigmoid()).sum(-1),
        (weights * (covered.sum(1, keepdim=True) - covered)).sum(-1) * 3,
        *((weights[..., None] * offsets).sum(-2) / STEP_UNIT).clamp(-2, 2).unbind(-1),
    ]
    return torch.stack(evidence, dim=-1)


def compute_tracking_loss(tracks: Tracks, centres: list[np.ndarray], history: int) -> Tensor:
    """Return the negative log-likelihood of the true velocities under the hypotheses.

    Each seed near an object counts, weighted by its confidence.

    Args:
        centres: for each sample, (objects, H + F, 3) in metres; NaN where an object is absent.
    """
    losses = []
    for index, sample_centres in enumerate(centres):
        seeds = tracks.positions[index]
        paths = seeds.new_tensor(sample_centres[:, :history, :2])
        # An absent object gives every seed a nearest one, even in an empty scene.
        paths = F.pad(paths, (0, 0, 0, 0, 0, 1), value=torch.nan)
        distances = (seeds[:, None] - paths[:, -1]).norm(dim=-1).nan_to_num(torch.inf)
        distance, nearest = distances.min(-1)
        truth = paths.diff(dim=1).nanmean(1)[nearest]
        is_labelled = distance < LABEL_RADIUS + LABEL_RADIUS_PER_METRE * seeds.norm(dim=-1)
        is_labelled &= truth.isfinite().all(-1)
        errors = (tracks.velocities[index] - truth.nan_to_num(0)[:, None]) / VELOCITY_ERROR
        log_joint = tracks.logits[index].log_softmax(-1) + _compute_log_kernel(errors)
        weights = is_labelled * tracks.confidences[index]
        losses.append(compute_weighted_mean(-log_joint.logsumexp(-1), weights))
    return torch.stack(losses).mean()


def _compute_log_kernel(errors: Tensor) -> Tensor:
    """Return the log of the heavy-tailed kernel (1 + |error|²)⁻³ of (..., 2) normalised errors."""
    return -3 * errors.square().sum(-1).log1p()


def _get_ages(positions: Tensor) -> Tensor:
    """Return the (H - 1,) number of frames from each earlier frame to the present."""
    return torch.arange(positions.shape[1] - 1, 0, -1, device=positions.device)


def _build_ray_axes(positions: Tensor) -> Tensor:
    """Return (..., 2, 2) matrices whose columns point along and across the rays to `positions`."""
    x, y = F.normalize(positions, dim=-1).unbind(-1)
    return torch.stack([x, -y, y, x], dim=-1).unflatten(-1, (2, 2))
