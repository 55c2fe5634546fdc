"""Query initialisation for short schedules, which the paper's model does not have.

Learned queries need many thousands of steps to partition a scene. Here every token also votes for
an object's centre, which a dense loss trains quickly, and the best votes initialise the queries.
All later stages, and the six losses, are the paper's.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.geometry.cameras import Cameras
from occ4d.geometry.constants import get_constant
from occ4d.ops.gpu import upload
from occ4d.registry import MODELS
from occ4d.structures import InstanceSample, Views
from occ4d_lightrocc.heads import build_mlp
from occ4d_lightrocc.lightrocc import LighTROcc
from occ4d_lightrocc.targets import Queries
from occ4d_lightrocc.tracking import Tracks, compute_tracking_loss

CANDIDATES_PER_QUERY = 4
SEPARATION = 2.0  # metres within which the weaker of two votes seeds no query
CENTRE_RADIUS = 0.5  # metres around an object's centre whose tokens should vote for it
# Growth of a query's search radius, in metres per earlier frame, without and with a velocity.
DRIFT, TRACKED_DRIFT = 3.0, 1.0
WAVELENGTHS = (4.0, 8.0, 16.0, 32.0, 64.0, 128.0)  # metres, of the seeds' position codes
INITIAL_DEPTH = 30.0  # metres, of an untrained vote when the focal length equals the image width
VOTE_LOGIT = -4.0  # of an untrained vote, since few tokens contain a centre
SEED_LOGIT = 3.0  # added to a seed's logit: background has the loss weight 1/20, and ln 20 = 3
# Large, so that these dominate the backbone's gradients.
LOSS_WEIGHTS = dict(vote=8.0, vote_pixel=4.0, vote_depth=120.0)


@dataclass(frozen=True)
class Votes:
    """Each token's estimate of an object's centre. All shapes start (B, H, C, rows, columns).

    Attributes:
        logits: that the token has a centre.
        pixels: (..., 2) image positions of the centres. `depths` and `points` (..., 3) are in
            metres.
        tracks: those of the seeds, if the model has a tracker.
    """

    logits: Tensor
    pixels: Tensor
    depths: Tensor
    points: Tensor
    tracks: Tracks | None = None


@MODELS.register_module()
class SeededLighTROcc(LighTROcc):
    """LighTROcc whose queries start from the tokens' votes."""

    def __init__(self, channels: int, **paper: Any) -> None:
        super().__init__(channels, **paper)
        self.vote_head = build_mlp(channels, channels, 4, gain=0.3)
        self.seed_code = nn.Linear(4 * len(WAVELENGTHS) + 1, channels)

    def compute_queries(self, views: Views) -> Queries:
        return self._compute_queries_and_votes(views)[0]

    def loss(self, views: Views, samples: list[InstanceSample]) -> dict[str, Tensor]:
        queries, votes = self._compute_queries_and_votes(views)
        with self.disable_autocast():
            centres = [sample.gt_instances.centres for sample in samples]
            vote_terms = compute_vote_losses(votes, views.cameras, centres)
            if votes.tracks is not None:
                vote_terms["loss_tracking"] = compute_tracking_loss(
                    votes.tracks, centres, self.layout.history
                )
        return self.match_losses(queries, views, samples) | vote_terms

    def _compute_queries_and_votes(self, views: Views) -> tuple[Queries, Votes]:
        features = self.encode_past(views)
        tokens = self.embedding(features, views)
        with self.disable_autocast():
            votes = self.predict_votes(features, views.cameras)
            chosen = choose_seeds(votes, len(self.decoder.initial))
            velocities = None if votes.tracks is None else votes.tracks.select_velocities()
            prior = compute_attention_prior(votes, chosen, velocities)
            point, logit = (
                gather_tokens(field, chosen).detach() for field in (votes.points, votes.logits)
            )
            cycles = (point[..., :2, None] / get_constant(WAVELENGTHS, point)).flatten(2)
            angles = 2 * torch.pi * cycles
            code = torch.cat([angles.sin(), angles.cos(), logit.sigmoid()[..., None]], dim=-1)
        seeds = gather_tokens(tokens, chosen) + self.seed_code(code)
        valid = None if views.complete else views.cameras.valid
        states, attention, mixed = self.decoder(tokens, valid, seeds, prior)
        with self.disable_autocast():
            depths = (attention.flatten(3) @ votes.depths.flatten(2)[..., None])[..., 0]
        queries = self.read(states, attention, mixed, views, depths)
        seed_bias = F.pad(logit.clamp(min=-10)[..., None] + SEED_LOGIT, (1, 0))
        confidence_logits = queries.confidence_logits + seed_bias
        return replace(queries, confidence_logits=confidence_logits, velocities=velocities), votes

    def predict_votes(self, features: Tensor, cameras: Cameras) -> Votes:
        logits, column, row, distance = self.vote_head(features).unbind(-1)
        token_cameras = cameras[:, :, :, None, None]
        cells = cameras.compute_cell_centres(*logits.shape[-2:])
        pixels = cells + self.encoder.stride * torch.stack([column, row], dim=-1)
        # Scale by the focal length, so that an apparent size gives one output in any camera.
        zoom = token_cameras.focal[..., 0] / cameras.image_size[1]
        depths = INITIAL_DEPTH * zoom * distance.clamp(-4, 2).exp()
        logits = (logits + VOTE_LOGIT).masked_fill(~token_cameras.valid, -30)
        return Votes(
            logits, pixels, depths, token_cameras.unproject(pixels.detach(), depths.detach())
        )


def gather_tokens(field: Tensor, chosen: Tensor, frame: int = -1) -> Tensor:
    """Gather a (B, H, C, rows, columns, ...) field at (B, Q) tokens of one frame."""
    return field[:, frame].flatten(1, 3)[
        torch.arange(len(chosen), device=chosen.device)[:, None], chosen
    ]


@torch.no_grad()
def choose_seeds(votes: Votes, count: int, frame: int = -1) -> Tensor:
    """Select (B, count) tokens of one frame by confidence, with non-maximum suppression."""
    logits = votes.logits[:, frame].flatten(1)
    logits, best = logits.topk(min(CANDIDATES_PER_QUERY * count, logits.shape[1]))
    points = gather_tokens(votes.points, best, frame)
    is_suppressed = (torch.cdist(points, points) < SEPARATION).tril(-1).any(-1)
    order = (
        torch.arange(is_suppressed.shape[1], device=best.device) + 10**6 * is_suppressed
    ).argsort()
    return best.gather(1, order[:, torch.arange(count, device=best.device) % order.shape[1]])


@torch.no_grad()
def compute_attention_prior(votes: Votes, chosen: Tensor, velocities: Tensor | None) -> Tensor:
    """Return (B, H, Q, C, rows, columns) logits that favour confident votes near each seed.

    With (B, Q, 2) `velocities`, in metres per frame, the seeds are moved back to each frame.
    """
    seeds, history = gather_tokens(votes.points, chosen), votes.logits.shape[1]
    age = torch.arange(history - 1, -1, -1, device=seeds.device)[:, None]
    positions, drift = seeds[:, None], DRIFT
    if velocities is not None:
        positions = positions - F.pad(velocities, (0, 1))[:, None] * age[..., None]
        drift = TRACKED_DRIFT
    # A vote's error grows with its range.
    radius = 0.5 + 0.03 * seeds.norm(dim=-1)[:, None] + drift * age
    distance = torch.cdist(positions, votes.points.flatten(2, 4))
    # Heavy tails let the attention loss pull a query away from a poor seed.
    distance_logits = distance.div_(radius[..., None]).square_().log1p_().mul_(-4)
    log_confidence = F.logsigmoid(votes.logits)[:, :, None]
    return distance_logits.unflatten(-1, votes.logits.shape[2:]).add_(log_confidence)


def compute_vote_losses(
    votes: Votes, cameras: Cameras, centres: list[np.ndarray]
) -> dict[str, Tensor]:
    """Return a focal loss on a heat map of (N, H + F, 3) `centres`, and heat-weighted L1 losses."""
    history, (rows, columns) = cameras.valid.shape[1], votes.logits.shape[-2:]
    cell, cells = cameras.image_size[1] / columns, cameras.compute_cell_centres(rows, columns)
    padded = np.full((len(centres), history, 1, 1 + max(map(len, centres)), 3), np.nan, np.float32)
    for sample, sample_centres in enumerate(centres):
        padded[sample, :, 0, : len(sample_centres)] = sample_centres[:, :history].swapaxes(0, 1)
    object_cameras = cameras[:, :, :, None]
    pixels, depths = object_cameras.project(upload(padded, cells.device))
    # A near object's centre can lie below the crop; the edge then votes for it.
    anchors = torch.stack([pixels[..., 0], pixels[..., 1].clamp(0, rows * cell - 1)], dim=-1)
    is_visible = object_cameras.is_visible(anchors, depths - 1)
    anchors, pixels, depths = (
        anchors.nan_to_num(0),
        pixels.nan_to_num(0),
        depths.where(is_visible, 1),
    )

    # Each object's heat is a Gaussian that is exactly 1 at its nearest cell.
    spread = (CENTRE_RADIUS * object_cameras.focal[..., 0] / depths).clamp(0.6 * cell, 3 * cell)
    across = (cells[0, :, 0] - anchors[..., :1]).square()
    down = (cells[:, 0, 1] - anchors[..., 1:]).square()
    across, down = (
        ((d.amin(-1, keepdim=True) - d) / (2 * spread[..., None] ** 2)).clamp(min=-20).exp()
        for d in (across, down)
    )
    heats = (down * is_visible[..., None])[..., None] * across[..., None, :]
    heat, owner = heats.flatten(-2).max(3)
    weight = heat / heats.sum((-2, -1)).gather(3, owner).clamp(min=1)
    objects = is_visible.sum().clamp(min=1)

    logits = votes.logits.flatten(-2)
    probability = logits.sigmoid()
    focal = torch.where(
        heat == 1,
        (1 - probability).square() * F.softplus(-logits),
        (1 - heat) ** 4 * probability.square() * F.softplus(logits),
    )
    true_pixels, true_depths = pixels.take_along_dim(owner[..., None], 3), depths.gather(3, owner)
    pixel_error = (votes.pixels.flatten(3, 4) - true_pixels).abs().sum(-1) / cell
    depth_error = (votes.depths.flatten(-2) / true_depths).log().abs()
    terms = dict(vote=focal, vote_pixel=weight * pixel_error, vote_depth=weight * depth_error)
    return {f"loss_{key}": LOSS_WEIGHTS[key] * terms[key].sum() / objects for key in terms}
