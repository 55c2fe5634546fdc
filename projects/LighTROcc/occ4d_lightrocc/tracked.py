"""The seeded model with a tracker, for motion on short schedules. The paper's model has none."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from occ4d.geometry.cameras import Cameras
from occ4d.registry import MODELS
from occ4d_lightrocc.heads import get_last_step
from occ4d_lightrocc.seeding import SeededLighTROcc, Votes, choose_seeds, gather_tokens
from occ4d_lightrocc.tracking import VoteTracker


@MODELS.register_module()
class TrackedLighTROcc(SeededLighTROcc):
    """Gives each seed a velocity, which directs its attention in the earlier frames.

    The velocity also replaces the steps between the lifted centres, and the trajectory head
    predicts a correction to it.
    """

    def __init__(self, channels: int, **paper: Any) -> None:
        super().__init__(channels, **paper)
        self.tracker = VoteTracker(self.layout.history)

    def predict_votes(self, features: Tensor, cameras: Cameras) -> Votes:
        votes, frames = super().predict_votes(features, cameras), range(self.layout.history)
        chosen = [choose_seeds(votes, len(self.decoder.initial), frame) for frame in frames]
        positions, logits = (
            torch.stack([gather_tokens(field, chosen[frame], frame) for frame in frames], dim=1)
            for field in (votes.points[..., :2], votes.logits.detach())
        )
        return replace(votes, tracks=self.tracker(positions, logits))

    def predict_steps(self, features: Tensor, observed: Tensor) -> Tensor:
        velocity = get_last_step(observed)
        # Static queries get no correction. Their exact zeros would otherwise dominate the L1 loss,
        # and drive every hidden unit of the head into saturation.
        is_moving = velocity.abs().sum(-1, keepdim=True) > 0
        return velocity + is_moving * self.trajectory_head(features)
