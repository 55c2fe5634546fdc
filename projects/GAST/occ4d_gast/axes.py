"""The axes in which GAST describes ego motion and lays out its shared map."""

from itertools import accumulate
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from occ4d.geometry.poses import (
    STEP_SIZE,
    accumulate_steps,
    build_pose_matrix,
    compose,
    compute_steps,
    invert,
    prepend_present,
)
from occ4d.structures import Observation


class EgoAxes:
    """Each step is in the ego frame of its start, and the map has the present frame's axes."""

    STEP_SIZE: ClassVar[int] = STEP_SIZE
    INPUTS: ClassVar[frozenset[str]] = frozenset()  # further fields of `Observation`

    def __init__(self, observation: Observation) -> None:
        self.observation = observation

    def locate(self, present_from_ego: Tensor) -> Tensor:
        """Convert (B, T, 4, 4) poses to `map_from_ego`."""
        return present_from_ego

    def compute_steps(self, present_from_ego: Tensor) -> Tensor:
        """Convert (B, T, 4, 4) poses to (B, T - 1, STEP_SIZE) steps."""
        return compute_steps(present_from_ego)

    def compute_future_steps(self, present_from_future: Tensor) -> Tensor:
        """Return the (B, F, STEP_SIZE) steps from the present through (B, F, 4, 4) poses."""
        return self.compute_steps(prepend_present(present_from_future))

    def accumulate(self, steps: Tensor) -> Tensor:
        """Chain (B, F, STEP_SIZE) steps from the present into (B, F, 4, 4) poses."""
        return accumulate_steps(steps)


class WorldAxes(EgoAxes):
    """The release's: a step is Δx and Δy along the world's axes and a quaternion, as is the map."""

    STEP_SIZE = 6
    INPUTS = frozenset({"world_from_present", "present_from_previous"})

    def locate(self, present_from_ego: Tensor) -> Tensor:
        assert self.observation.world_from_present is not None
        return compose(self.observation.world_from_present[:, None], present_from_ego)

    def compute_steps(self, present_from_ego: Tensor) -> Tensor:
        shifts = self.locate(present_from_ego)[..., :2, 3].diff(dim=1)
        return torch.cat([shifts, compute_steps(present_from_ego)[..., 3:]], dim=-1)

    def accumulate(self, steps: Tensor) -> Tensor:
        """The height stays, and rotations compose on the left, which is exact only for pure yaw."""
        present = self.observation.world_from_present
        assert present is not None
        positions = F.pad(steps[..., :2].float().cumsum(1), (0, 1))
        turns = build_pose_matrix(torch.zeros_like(positions), steps[..., 2:].float()).unbind(1)
        _, *rotations = accumulate(turns, lambda pose, turn: compose(turn, pose), initial=present)
        poses = torch.stack(rotations, dim=1) + F.pad(positions[..., None], (3, 0, 0, 1))
        return compose(invert(present)[:, None], poses)


AXES = dict(ego=EgoAxes, world=WorldAxes)
