"""Prediction of the ego vehicle's path. Lengths are in metres."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.geometry.poses import build_pose_matrix
from occ4d.registry import MODELS
from occ4d.structures import Layout
from occ4d_gastvp.window import TIME_CODE_SIZE, Horizons, append_time_codes, build_mlp


@MODELS.register_module()
class EgoModes(nn.Module):
    """Predicts several ego paths, each an arc with corrections, and their probabilities."""

    def __init__(self, layout: Layout, modes: int = 6, hidden: int = 64) -> None:
        super().__init__()
        self.modes, inputs = modes, 3 * layout.history
        self.to_corrections = build_mlp(inputs + TIME_CODE_SIZE, hidden, 3 * modes, gain=0.3)
        self.to_logits = build_mlp(inputs, hidden, modes)

    def forward(
        self, present_from_past: Tensor, ages: Tensor, horizons: Horizons
    ) -> tuple[Tensor, Tensor]:
        """Return (modes, F, 4, 4) poses and (modes,) logits.

        The inputs are (H, 4, 4) poses and their (H,) ages in steps.
        """
        poses, spans = present_from_past.flip(0), ages.flip(0).clamp(min=0.5)
        speeds = F.pad(-poses[1:, 0, 3] / spans[1:], (0, 1))
        rates = F.pad(-poses[1:, 1, 0] / spans[1:], (0, 1))
        speed, rate = speeds[0], rates[0]
        trends = (4 * (speeds - speed)).asinh()
        past = torch.cat([speed[None] / 2, trends[1:], 10 * rates, (ages > 0).float()])[None]
        corrections = self.to_corrections(append_time_codes(past, horizons))[0]
        speed_correction, curvature_correction, lateral_correction = corrections.unflatten(
            -1, (3, self.modes)
        ).permute(1, 2, 0)
        distance = horizons.steps * (speed + 0.3 * horizons.steps.sqrt() * speed_correction)
        yaw = distance * (rate * speed / (speed.square() + 0.25) + 0.02 * curvature_correction)
        chord, zero = yaw / 2 + 0.05 * lateral_correction, torch.zeros_like(yaw)
        translations = torch.stack([distance * chord.cos(), distance * chord.sin(), zero], dim=-1)
        quaternions = torch.stack([(yaw / 2).cos(), zero, zero, (yaw / 2).sin()], dim=-1)
        return build_pose_matrix(translations, quaternions), self.to_logits(past)[0]

    @staticmethod
    def loss(paths: Tensor, logits: Tensor, truth: Tensor) -> Tensor:
        """Return the winner-takes-all loss against the (F, 4, 4) true poses."""
        squared_error = (paths[..., :2, 3] - truth[:, :2, 3]).square().sum(-1)
        # The heading error counts as the displacement that it causes at 20 m.
        squared_error = squared_error + 400 * (paths[..., :2, 0] - truth[:, :2, 0]).square().sum(-1)
        errors = (squared_error + 0.01).sqrt().log1p().mean(-1)
        nearest = errors.argmin()
        # The other paths get a small weight, or some would never become the nearest.
        paths_loss = errors[nearest] + 0.02 * errors.mean()
        return paths_loss + 0.3 * F.cross_entropy(logits, nearest)
