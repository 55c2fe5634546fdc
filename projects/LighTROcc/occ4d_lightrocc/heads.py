"""Prediction heads for a query's confidence, shape and motion."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.geometry.constants import get_constant
from occ4d.geometry.poses import build_pose_matrix
from occ4d.ops.rasteriser import Gaussians
from occ4d.registry import MODELS

GAUSSIAN_FIELD_SIZES = (3, 3, 4, 1)  # offset, scale, quaternion and opacity


def build_mlp(inputs: int, hidden: int, outputs: int, gain: float = 1.0) -> nn.Sequential:
    """Build a head's two-layer MLP. `gain` scales the initial weights of the output layer."""
    last = nn.Linear(hidden, outputs)
    for parameter in last.parameters():
        parameter.data *= gain
    return nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, hidden), nn.GELU(), last)


@MODELS.register_module()
class ConfidenceHead(nn.Module):
    """Predicts (B, Q, 2) background and object logits from (B, H, Q, channels) queries."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mlp = build_mlp(channels, channels, 2)

    def forward(self, queries: Tensor) -> Tensor:
        return self.mlp(queries.mean(1))


@MODELS.register_module()
class GaussianHead(nn.Module):
    """A mixture of anisotropic Gaussians around the origin, from (..., channels) queries.

    Args:
        reach: the farthest that a mean can lie along x, y and z, in metres.
        least_scale, most_scale: bounds on the standard deviations along a Gaussian's own axes.
        separate_mlps: predict the offsets, scales, rotations and opacities with one MLP each.
    """

    bounds: Tensor

    def __init__(
        self,
        channels: int,
        gaussians: int = 48,
        reach: Sequence[float] = (12.0, 12.0, 2.0),
        least_scale: Sequence[float] = (0.4, 0.4, 0.2),
        most_scale: Sequence[float] = (3.0, 3.0, 0.6),
        separate_mlps: bool = False,
    ) -> None:
        super().__init__()
        self.separate_mlps = separate_mlps
        if separate_mlps:
            self.mlps = nn.ModuleList(
                build_mlp(channels, channels, gaussians * size) for size in GAUSSIAN_FIELD_SIZES
            )
        else:
            # A small gain starts the Gaussians upright and compact.
            outputs = gaussians * sum(GAUSSIAN_FIELD_SIZES)
            self.mlp = build_mlp(channels, channels, outputs, gain=0.2)
        self.register_buffer("bounds", torch.tensor([reach, least_scale, most_scale]), False)

    def forward(self, queries: Tensor) -> Gaussians:
        offset, scale, quaternion, opacity = self._predict_fields(queries)
        max_offset, min_scale, max_scale = self.bounds
        rotation = build_pose_matrix(offset, quaternion + get_constant([1, 0, 0, 0], quaternion))[
            ..., :3, :3
        ]
        return Gaussians(
            max_offset * offset.tanh(),
            min_scale.lerp(max_scale, scale.sigmoid()),
            rotation,
            opacity[..., 0].sigmoid(),
        )

    def _predict_fields(self, queries: Tensor) -> Sequence[Tensor]:
        """Return one (..., gaussians, size) tensor for each of `GAUSSIAN_FIELD_SIZES`."""
        sizes = GAUSSIAN_FIELD_SIZES
        if not self.separate_mlps:
            return self.mlp(queries).unflatten(-1, (-1, sum(sizes))).split(sizes, -1)
        return [
            mlp(queries).unflatten(-1, (-1, size))
            for mlp, size in zip(self.mlps, sizes, strict=True)
        ]


@MODELS.register_module()
class TrajectoryHead(nn.Module):
    """Future steps in the ground plane, from the queries and the observed steps.

    Args:
        longest_step: the maximum step length, in metres.
        step_unit: the length in metres that normalises the observed steps.
    """

    def __init__(
        self,
        channels: int,
        history: int,
        future: int,
        longest_step: float = 15.0,
        step_unit: float = 15.0,
    ) -> None:
        super().__init__()
        self.longest_step, self.step_unit = longest_step, step_unit
        self.norm = nn.LayerNorm(history * channels)
        self.inputs = history * channels + 2 * (history - 1)
        # The steps are concatenated after the norm, which would otherwise rescale them.
        self.mlp = build_mlp(self.inputs, channels, 2 * future, gain=0.1)[1:]

    def forward(self, features: Tensor) -> Tensor:
        """Predict (..., F, 2) steps in metres from the (..., inputs) result of `build_features`."""
        return self.longest_step * self.mlp(features).tanh().unflatten(-1, (-1, 2))

    def build_features(self, queries: Tensor, observed: Tensor) -> Tensor:
        """Concatenate (..., H, Q, channels) queries and (..., Q, H - 1, 2) observed steps."""
        steps = observed.detach().clamp(-self.longest_step, self.longest_step) / self.step_unit
        states = self.norm(queries.transpose(-3, -2).flatten(-2))
        return torch.cat([states, steps.flatten(-2)], dim=-1)


def get_last_step(observed: Tensor) -> Tensor:
    """Return the (..., 1, 2) last of (..., H - 1, 2) steps, or 0 if there is none."""
    return observed[..., -1:, :].sum(-2, keepdim=True)


def accumulate_positions(centres: Tensor, steps: Tensor) -> Tensor:
    """Return (..., 1 + F, 3) positions: (..., 3) `centres`, then those after (..., F, 2) steps."""
    return centres[..., None, :] + F.pad(steps.cumsum(-2), (0, 1, 1, 0))
