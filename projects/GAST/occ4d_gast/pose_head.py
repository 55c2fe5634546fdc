"""Prediction of the ego vehicle's motion."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.geometry.poses import STEP_SIZE, compute_last_step, compute_steps
from occ4d.models.attention import CrossAttention, attend_single_query
from occ4d.models.layers import build_linear
from occ4d.registry import MODELS
from occ4d.structures import COMMANDS, Layout
from occ4d_gast.axes import EgoAxes, WorldAxes


class SceneAttention(nn.Module):
    """Multi-head attention of one query over many cells, with no key or value bias."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.to_query = build_linear(channels, channels)
        self.keys, self.values = (
            nn.Parameter(nn.init.xavier_uniform_(torch.empty(channels, channels))) for _ in range(2)
        )
        self.to_output = build_linear(channels, channels)
        self.heads = heads

    def forward(self, query: Tensor, cells: Tensor) -> Tensor:
        """Attend from a (B, C) query to (B, N, C) cells, and return (B, C) features."""
        attended = attend_single_query(
            self.to_query(query), cells, self.keys, self.values, self.heads
        )
        return self.to_output(attended)


@MODELS.register_module()
class PoseHead(nn.Module):
    """Predicts ego steps as corrections to the last step.

    A query that encodes the past motion attends to the past scene.

    Args:
        commands: predict each step for every driving command, and keep the one commanded.
        ego_status: also read each frame's speed and roll rate.
    """

    AXES = EgoAxes

    def __init__(
        self,
        layout: Layout,
        channels: int,
        hidden: int = 64,
        heads: int = 8,
        commands: bool = False,
        ego_status: bool = False,
    ) -> None:
        super().__init__()
        self.commands, self.ego_status = commands, ego_status
        self.steps_shape = (layout.future, len(COMMANDS) if commands else 1, STEP_SIZE)
        self.embed_step = _build_perceptron(STEP_SIZE + 2 if ego_status else STEP_SIZE, hidden)
        self.time_code = nn.Parameter(0.02 * torch.randn(layout.history, hidden))
        self.to_query = build_linear(layout.history * hidden, channels)
        self.attention = SceneAttention(channels, heads)
        self.mix = _build_perceptron(channels, channels)
        # A small gain starts the head near constant velocity.
        outputs = math.prod(self.steps_shape)
        self.to_corrections = nn.Sequential(
            build_linear(channels, hidden), nn.Softplus(), build_linear(hidden, outputs, 0.01)
        )

    def forward(self, past: Tensor, axes: EgoAxes) -> Tensor:
        """Predict (B, F, 7) steps from (B, H, C, h, w) latents."""
        present_from_past, commands = axes.observation.present_from_past, axes.observation.commands
        past_steps = compute_steps(present_from_past)
        motion = F.pad(past_steps, (0, 0, 0, 1))  # the present frame has no outgoing step
        if self.ego_status:
            # Use each frame's incoming step. The oldest frame has only an outgoing one.
            incoming_steps = torch.cat([motion[:, :1], past_steps], dim=1)
            speed, roll = incoming_steps[..., :3].norm(dim=-1), 2 * incoming_steps[..., 4]
            motion = torch.cat([motion, speed[..., None], roll[..., None]], dim=-1)
        query = self.to_query((self.embed_step(motion) + self.time_code).flatten(1))
        query = query + self.attention(query, past.movedim(2, -1).flatten(1, 3))
        corrections = self.to_corrections(self.mix(query)).unflatten(1, self.steps_shape)
        last_step = compute_last_step(present_from_past)[:, :, None]
        return _select_steps(last_step + corrections, commands if self.commands else None)


@MODELS.register_module()
class ReleasePoseHead(nn.Module):
    """The release's head: it regresses steps along the world's axes from the attention's output.

    Args:
        commands: predict each step for every driving command, and keep the one commanded.
        frame_period: in seconds, which the ego status assumes whatever the timestamps are.
    """

    AXES = WorldAxes

    def __init__(
        self,
        layout: Layout,
        channels: int,
        hidden: int = 64,
        heads: int = 8,
        commands: bool = False,
        frame_period: float = 0.5,
    ) -> None:
        super().__init__()
        self.commands, self.frame_period = commands, frame_period
        self.steps_shape = (layout.future, len(COMMANDS) if commands else 1, WorldAxes.STEP_SIZE)
        self.embed_step = _build_perceptron(WorldAxes.STEP_SIZE + 3, hidden)
        self.time_code = nn.Parameter(0.02 * torch.randn(layout.history, hidden))
        self.to_query = build_linear(layout.history * hidden, channels)
        self.attention = CrossAttention(channels, heads)
        self.mix = _build_perceptron(channels, channels)
        self.to_steps = nn.Sequential(
            build_linear(channels, hidden),
            nn.Softplus(),
            build_linear(hidden, math.prod(self.steps_shape)),
        )

    def forward(self, past: Tensor, axes: WorldAxes) -> Tensor:
        """Predict (B, F, 6) steps from (B, H, C, h, w) latents."""
        past_steps = axes.compute_steps(axes.observation.present_from_past)
        motion = torch.cat([F.pad(past_steps, (0, 0, 0, 1)), self.compute_status(axes)], dim=-1)
        query = self.to_query((self.embed_step(motion) + self.time_code).flatten(1))
        attended = self.attention(query[:, None], past.movedim(2, -1).flatten(1, 3))[:, 0]
        branches = self.to_steps(self.mix(attended)).unflatten(1, self.steps_shape)
        return _select_steps(branches.float(), axes.observation.commands if self.commands else None)

    def compute_status(self, axes: WorldAxes) -> Tensor:
        """Return each history frame's (B, H, 3) ego status.

        It was meant as a velocity and a yaw rate, but the info pickles hold the roll for the yaw.
        """
        previous, history = (
            axes.observation.present_from_previous,
            axes.observation.present_from_past,
        )
        assert previous is not None
        poses = axes.locate(torch.cat([previous[:, None], history], dim=1))
        roll = torch.atan2(poses[..., 2, 1], poses[..., 2, 2])
        distance = poses[..., :2, 3].diff(dim=1).norm(dim=-1)
        changes = -distance * roll[:, 1:].sin(), distance * roll[:, 1:].cos(), roll.diff(dim=1)
        return torch.stack(changes, dim=-1) / self.frame_period


def _build_perceptron(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(build_linear(inputs, outputs), nn.ReLU(), build_linear(outputs, outputs))


def _select_steps(branches: Tensor, commands: Tensor | None) -> Tensor:
    """Select each step's branch of (B, F, branches, size), and normalise its quaternion."""
    if commands is not None:
        branches = branches.take_along_dim(commands[:, :, None, None], dim=2)
    steps = branches[:, :, 0]
    return torch.cat([steps[..., :-4], F.normalize(steps[..., -4:], dim=-1)], dim=-1)
