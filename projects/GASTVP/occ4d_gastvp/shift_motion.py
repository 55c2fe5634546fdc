"""`ObjectMotion`: one path for each object. Checkpoints of occ4d 0.3 to 0.5 have this stage."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.geometry.grid import Grid
from occ4d.geometry.poses import invert
from occ4d.ops.splatting import Points
from occ4d.registry import MODELS
from occ4d.structures import UNKNOWN_LABEL, Layout, OccupancySample
from occ4d.tracking.objects import find_footprints, rotate, to_direction, unrotate
from occ4d_gastvp.prior import MATCH, MOVED, TRAVEL, transform_voxel_points
from occ4d_gastvp.shift_tracks import Tracks, track_objects
from occ4d_gastvp.window import TIME_CODE_SIZE, Horizons, Window, append_time_codes, build_mlp

MAX_POINTS = 1500  # movable voxels that the loss samples per frame


@MODELS.register_module()
class ObjectMotion(nn.Module):
    """Predicts each object's shift and rotation at any time; if untrained, its mean velocity.

    Args:
        reach: the longest step between two frames that tracking searches, in metres.
    """

    def __init__(
        self, layout: Layout, movable: Sequence[int], hidden: int = 64, reach: float = 8.0
    ) -> None:
        super().__init__()
        self.layout, self.movable = layout, list(movable)
        self.voxel_size, self.earlier = layout.grid.voxel_size, layout.history - 1
        self.max_step = round(reach / self.voxel_size)
        self.classes = nn.Embedding(layout.num_classes, 4)
        inputs = 5 * self.earlier + 1 + 4 + TIME_CODE_SIZE
        self.mlp = build_mlp(inputs, hidden, self.earlier + 3)

    def forward(self, window: Window) -> "ShiftMovement":
        grid, ages = self.layout.grid, window.ages[:-1].flip(0)
        frames = [self.find_movable(window.occupancy[h]) for h in range(self.earlier + 1)]
        frames[:-1] = [
            transform_voxel_points(frame, window.present_from_past[h], grid)
            for h, frame in enumerate(frames[:-1])
        ]
        tracks = track_objects(frames, ages, grid.shape, len(self.movable), self.max_step)
        return ShiftMovement(self, frames[-1], tracks, self.predict(tracks, ages, window.horizons))

    def find_movable(self, labels: Tensor) -> Points:
        """Return the movable voxels, with the index among the movable classes as the channel."""
        voxels, channels, *_ = find_footprints(labels, self.movable)
        classes = labels[voxels.unbind(1)].long()
        return Points(voxels.float(), classes, channels, torch.ones_like(classes).float())

    def predict(self, tracks: Tracks, ages: Tensor, horizons: Horizons) -> Tensor:
        """Return (K, F, 3) shifts along x and y in voxels, and rotations in radians.

        Args:
            ages: (H - 1,) ages of the earlier frames, in steps; 0 for a repeat of the present.
        """
        velocities = -tracks.shifts * self.voxel_size / ages.clamp(min=0.5)[:, None]
        known = (ages > 0) / (ages > 0).sum().clamp(min=1)
        mean = (velocities * known[:, None]).sum(1)
        heading = F.normalize(mean + 1e-4, dim=-1)[:, None]
        velocities = unrotate(velocities, heading)  # along and across its heading
        features = [
            (2 * velocities).asinh().flatten(1),
            4 * tracks.matched - 3,
            4 * tracks.standing - 2,
            known.expand_as(tracks.matched),
            tracks.sizes[:, None].log() / 2 - 1.5,
            self.classes(tracks.classes),
        ]
        outputs = self.mlp(append_time_codes(torch.cat(features, dim=1), horizons))
        mix, along, across, yaw = outputs.split([self.earlier, 1, 1, 1], dim=-1)
        velocity = ((known + mix)[..., None] * velocities[:, None]).sum(2)
        velocity = velocity + 0.1 * torch.cat([along, across], dim=-1)
        steps = horizons.steps[:, None]
        shifts = rotate(velocity * steps, heading) / self.voxel_size
        return torch.cat([shifts, 0.02 * steps * yaw], dim=-1)


class ShiftMovement(NamedTuple):
    """A `Movement` of the `present` movable voxels by (K, F, 3) `motions`."""

    stage: ObjectMotion
    present: Points
    tracks: Tracks
    motions: Tensor

    def move(self, frame: int) -> Points:
        positions, owners = self.present.positions, self.tracks.owners
        centres, motion = self.tracks.centres[owners], self.motions[owners, frame]
        rotated = rotate(positions[:, :2] - centres, to_direction(motion[:, 2]))
        moved = torch.cat([centres + rotated + motion[:, :2], positions[:, 2:]], dim=1)
        return self.present._replace(positions=moved)

    def build_evidence(self, frame: int) -> list[Points]:
        moved = self.move(frame)
        metres = (moved.positions - self.present.positions).norm(dim=-1) * self.stage.voxel_size
        match = self.tracks.matched.mean(1)[self.tracks.owners]
        sources = {MOVED: moved.weights, TRAVEL: metres.log1p(), MATCH: match}
        return [
            moved._replace(channels=torch.full_like(moved.classes, source), weights=weights)
            for source, weights in sources.items()
        ]

    def draw(self, labels: Tensor, frame: int, present_from_future: Tensor) -> Tensor:
        return labels

    def compute_loss(self, sample: OccupancySample) -> Tensor:
        weights = self.tracks.sizes.rsqrt()[self.tracks.owners]  # which favour small objects
        losses = [
            compute_motion_loss(
                self.move(frame)._replace(weights=weights),
                self.stage.find_movable(truth),
                truth,
                sample.gt_poses[frame],
                self.stage.layout.grid,
            )
            for frame, truth in enumerate(sample.gt_future)
        ]
        return torch.stack(losses).mean()


def compute_motion_loss(
    moved: Points, truth: Points, labels: Tensor, present_from_future: Tensor, grid: Grid
) -> Tensor:
    """Penalise each moved voxel's distance to the nearest true voxel of its class.

    Voxels that leave the grid are ignored.

    Args:
        moved: the moved voxels in the present frame, with their loss weights.
        truth: the future frame's movable voxels, in that frame.
        labels: that frame's (X, Y, Z) labels. A voxel that moves to an unknown one is left out.
    """
    positions = transform_voxel_points(moved, invert(present_from_future), grid).positions
    inside = ((positions > 0) & (positions < positions.new_tensor(grid.shape) - 1))[:, :2].all(-1)
    voxels = (
        positions.detach()
        .round()
        .long()
        .clamp(min=0)
        .minimum(positions.new_tensor(grid.shape).long() - 1)
    )
    inside &= labels[voxels.unbind(1)] != UNKNOWN_LABEL
    sampled = torch.randperm(len(positions), device=positions.device)[:MAX_POINTS]
    sampled = sampled[inside[sampled]]
    if not (len(sampled) and len(truth.positions)):
        return 0 * positions.sum()
    positions, classes = positions[sampled], moved.classes[sampled]
    distances = torch.cdist(positions.detach(), truth.positions)
    nearest = distances.masked_fill_(classes[:, None] != truth.classes, torch.inf).argmin(1)
    squared_error = (positions - truth.positions[nearest])[:, :2].square().sum(-1)
    weights = moved.weights[sampled] * (classes == truth.classes[nearest])
    return ((2 * squared_error).log1p() * weights).sum() / weights.sum().clamp(min=1)
