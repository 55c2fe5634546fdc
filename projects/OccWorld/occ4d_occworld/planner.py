"""Pose tokens and the planning output.

A step is the LiDAR's move to the next frame, as x and y in the LiDAR's own axes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.datasets.labels.driving import COMMAND_METRES
from occ4d.geometry.poses import (
    accumulate_steps,
    build_pose_matrix,
    compose,
    invert,
    repeat_last_step,
)
from occ4d.registry import MODELS
from occ4d.structures import COMMANDS, LEFT, RIGHT, STRAIGHT, Observation

COMMAND_FRAMES = 6  # the look-ahead of a command


@MODELS.register_module()
class StepPlanner(nn.Module):
    """Encodes each frame's step and driving command, and decodes the next frame's step.

    Args:
        lidar_position, lidar_rotation: its mounting in the ego frame, in metres and as a
            quaternion. The default is nuScenes', with x to the right and y forward.
    """

    ego_from_lidar: Tensor

    def __init__(
        self,
        channels: int,
        lidar_position: Sequence[float] = (0.985793, 0.0, 1.84019),
        lidar_rotation: Sequence[float] = (0.70674924, -0.01530099, 0.01739745, -0.70708467),
    ) -> None:
        super().__init__()
        mounting = build_pose_matrix(torch.tensor(lidar_position), torch.tensor(lidar_rotation))
        self.register_buffer("ego_from_lidar", mounting, persistent=False)
        self.encoder = nn.Sequential(
            nn.Linear(2 + len(COMMANDS), channels),
            nn.ReLU(),
            nn.Linear(channels, channels),
        )
        self.decoder = nn.Sequential(
            nn.Linear(channels, channels), nn.ReLU(), nn.Linear(channels, 2 * len(COMMANDS))
        )

    def encode(self, steps: Tensor, commands: Tensor) -> Tensor:
        """Return the (B, T, C) tokens of (B, T, 2) steps and (B, T) commands."""
        return self.encoder(torch.cat([steps, F.one_hot(commands, len(COMMANDS))], dim=-1))

    def decode(self, features: Tensor, commands: Tensor) -> Tensor:
        """Return the (B, T, 2) steps of (B, T, C) features, in the branches of (B, T) commands."""
        branches = self.decoder(features).float().unflatten(-1, (len(COMMANDS), 2))
        return branches.take_along_dim(commands[..., None, None], dim=2)[:, :, 0]

    def describe_motion(self, observation: Observation, future: int) -> tuple[Tensor, Tensor]:
        """Return the (B, H + F, 2) step and the (B, H + F) command of every frame.

        Both depend on later poses. Where the observation has none, the last step is repeated.
        """
        poses, history = observation.present_from_past, observation.occupancy.shape[1]
        if observation.present_from_future is not None:
            poses = torch.cat([poses, observation.present_from_future], dim=1)
        frame_count = history + future
        missing_count = frame_count + COMMAND_FRAMES - poses.shape[1]
        extrapolated = repeat_last_step(poses, missing_count)
        poses = torch.cat([poses, compose(poses[:, -1:], extrapolated)], dim=1)
        lidars = compose(poses, self.ego_from_lidar)
        steps, offsets = (
            compose(invert(lidars[:, :frame_count]), lidars[:, gap : frame_count + gap])[..., :2, 3]
            for gap in (1, COMMAND_FRAMES)
        )
        right = offsets[..., 0]
        commands = torch.where(right <= -COMMAND_METRES, LEFT, STRAIGHT)
        commands = torch.where(right >= COMMAND_METRES, RIGHT, commands)
        if observation.commands is not None:
            commands = torch.cat([commands[:, :history], observation.commands], dim=1)
        return steps, commands

    def accumulate(self, steps: Tensor) -> Tensor:
        """Return the (B, F, 4, 4) ego poses after (B, F, 2) steps, each driven along an arc."""
        forward, left = (self.ego_from_lidar[:2, :2] * steps[..., None, :]).sum(-1).unbind(-1)
        # A turn moves the rear axle sideways by half its travel, and the LiDAR also by its lever.
        lever = self.ego_from_lidar[0, 3]
        yaw = left / (forward.clamp(min=0) / 2 + lever.clamp(min=0.1))
        zero = torch.zeros_like(yaw)
        parts = forward, left - lever * yaw, zero, (yaw / 2).cos(), zero, zero, (yaw / 2).sin()
        return accumulate_steps(torch.stack(parts, dim=-1))
