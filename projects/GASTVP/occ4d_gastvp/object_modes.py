"""Each tracked object's future, as a best path and a mixture of paths with their spreads.

Lengths are in metres and times in frame periods, along and across each object's heading.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.geometry.constants import get_constant
from occ4d.models.layers import build_linear
from occ4d.ops.splatting import Points
from occ4d.registry import MODELS
from occ4d.structures import Layout, OccupancySample
from occ4d.tracking.motion import (
    compute_mean_velocities,
    draw_objects,
    estimate_velocities,
    move_voxels,
)
from occ4d.tracking.objects import rotate, unrotate
from occ4d.tracking.tracks import Tracker, Tracks
from occ4d_gastvp.prior import MATCH, MOVED, TRAVEL
from occ4d_gastvp.surroundings import NeighbourEncoder, RoadEncoder
from occ4d_gastvp.window import Window, build_mlp

KNOTS = 6  # periods with a velocity of their own; the last one's lasts for ever
MIN_SCALE = 0.05  # metres, of a mode's Laplace distribution
MIN_TRAVEL = 1.0  # metres, from which a position counts as moved
DRAWING_MARGIN = 0.1  # voxels; `trust` adds what else is probable
MIN_SAMPLE_WEIGHT = 0.015
# Samples of a mode, as multiples of its scales along and across, and their weights.
SAMPLES = ((0, 0, 0.4), (-1.8, 0, 0.19), (1.8, 0, 0.19), (0, -2.2, 0.11), (0, 2.2, 0.11))
OBJECTS_PER_WINDOW = 10  # normalises the loss, so that every object counts alike in any window


@MODELS.register_module()
class ObjectModes(nn.Module):
    """Corrects each object's constant velocity. Untrained, its best path is `tracked-warp`'s.

    Args:
        modes: the number of paths in the mixture.
        reach: the longest step between two frames that tracking searches, in metres.
        context_dropout: the fraction of training objects that see no neighbour and no road.
    """

    def __init__(
        self,
        layout: Layout,
        movable: Sequence[int],
        reads_map: bool = False,
        hidden: int = 128,
        modes: int = 5,
        reach: float = 10.0,
        context_dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.layout, self.movable, self.reach = layout, list(movable), reach
        self.modes, self.context_dropout = modes, context_dropout
        self.classes = nn.Embedding(len(movable), 4)
        self.to_hidden = build_linear(9 * (layout.history - 1) + 20, hidden)
        self.neighbours = NeighbourEncoder(state_size=3, width=hidden // 2)
        self.road = RoadEncoder(layout, self.movable, reads_map, width=hidden // 2)
        self.read_context = build_linear(2 * (hidden // 2), hidden, 0.5)
        self.block = build_mlp(hidden, hidden, hidden, gain=0.5)
        self.to_paths = build_linear(hidden, (1 + modes) * KNOTS * 3, 0.0)
        self.to_scales = build_linear(hidden, modes * KNOTS * 2, 0.0)
        self.to_logits = build_linear(hidden, modes, 0.0)
        # The modes start apart, or they would all learn the same path.
        changes = self.to_paths.bias.data.view(1 + modes, KNOTS, 3)[1:]
        changes[1:] = 0.5 * torch.randn(modes - 1, 1, 3)

    def forward(self, window: Window, tracker_type: type[Tracker] = Tracker) -> "ModeMovement":
        grid, ages = self.layout.grid, window.ages[:-1].flip(0)
        tracker = tracker_type(window.occupancy[-1], grid, self.movable, self.reach)
        earlier = window.occupancy[:-1].flip(0), window.present_from_past[:-1].flip(0)
        tracks, standing = tracker.track_history(*earlier, ages)
        objects, size = tracker.objects, grid.voxel_size
        velocities = size * estimate_velocities(objects, tracks, standing, ages)
        means = size * compute_mean_velocities(tracks, ages)
        positions = (objects.centres + 0.5) * size + get_constant(grid.origin[:2], velocities)
        # A standing object faces the ego's side of its long axis, since it may have just come in.
        direction = ((velocities - 1e-3 * positions) * objects.axes).sum(-1, keepdim=True)
        headings = F.normalize(velocities + 0.2 * objects.axes * (1 - 2 * (direction < 0)), dim=-1)

        own = self.describe_objects(
            tracker, tracks, standing, ages, means, positions, velocities, headings
        )
        context = self.describe_context(window, tracker, means, positions, velocities, headings)
        if self.training:
            context = context * (torch.rand_like(context[:, :1]) >= self.context_dropout)
        hidden = self.to_hidden(own) + self.read_context(context)
        hidden = F.silu(hidden + self.block(F.silu(hidden)))

        # Outputs are changes of velocity and turn rate, so that paths are smooth.
        speeds = velocities.norm(dim=-1)[:, None, None, None]
        units = get_constant([0.08, 0.04, 0.004], hidden) * (1 + speeds / 3)
        rates = (self.to_paths(hidden).unflatten(1, (-1, KNOTS, 3)) * units).cumsum(2)
        rates = rates + F.pad(unrotate(velocities, headings), (0, 1))[:, None, None]
        spreads = F.softplus(self.to_scales(hidden).unflatten(1, (-1, KNOTS, 2))) * units[..., :2]
        durations = (window.horizons.steps[:, None] - get_constant(range(KNOTS), ages)).clamp(min=0)
        durations = torch.cat([durations[:, :-1].clamp(max=1), durations[:, -1:]], dim=1)
        paths, scales = durations @ rates, durations @ spreads.cumsum(2) + MIN_SCALE
        return ModeMovement(
            window, tracker, velocities, headings, paths, scales, self.to_logits(hidden)
        )

    def describe_objects(
        self,
        tracker: Tracker,
        tracks: Tracks,
        standing: Tensor,
        ages: Tensor,
        means: Tensor,
        positions: Tensor,
        velocities: Tensor,
        headings: Tensor,
    ) -> Tensor:
        """Return (K, C) features of each object's track, shape and position in the grid."""
        objects, size = tracker.objects, self.layout.grid.voxel_size
        is_tracked, count = tracks.is_tracked, objects.count_real().float()
        deviations = means - velocities[:, None]
        per_frame = [
            *(6 * unrotate(deviations, headings[:, None])).asinh().unbind(-1),
            (20 * tracks.turns * is_tracked / ages.clamp(min=1)).asinh(),
            *(
                2 * values - 1
                for values in (
                    tracks.scores,
                    standing,
                    tracks.overlap,
                    tracks.visibility,
                    is_tracked,
                )
            ),
            (ages > 0).expand_as(standing),
        ]
        along, across = unrotate(objects.axes, headings).unbind(-1)
        speeds, sides = (
            velocities.norm(dim=-1),
            get_constant(self.layout.grid.shape[:2], velocities),
        )
        edge_distances = torch.minimum(objects.centres, sides - objects.centres).amin(-1)
        scene = [tracks.scores[:, 0].sum() / count.clamp(min=1) * 4 - 3, count.log1p() - 2]
        single = [
            speeds / 3,
            (3 * speeds).asinh() - 1,
            along * along - across * across,
            (10 * along * across).asinh(),
            (objects.areas * size**2).log() / 2,
            (edge_distances / objects.half_sizes[:, 0] - 1).tanh(),
            *(value.expand_as(speeds) for value in scene),
        ]
        local = unrotate(positions, headings)
        pairs = [(objects.half_sizes * size).log(), local / 25, (local / 4).tanh(), headings]
        parts = *per_frame, torch.stack(single, dim=1), *pairs, self.classes(objects.channels)
        return torch.cat(parts, dim=1)

    def describe_context(
        self,
        window: Window,
        tracker: Tracker,
        means: Tensor,
        positions: Tensor,
        velocities: Tensor,
        headings: Tensor,
    ) -> Tensor:
        """Return (K, C) features of the neighbours, among them the ego's past, and of the road."""
        size, ages = self.layout.grid.voxel_size, window.ages[:-1].flip(0)
        ego_means = -window.present_from_past[:-1, :2, 3].flip(0) / ages.clamp(min=0.5)[:, None]
        means = torch.cat([means, ego_means[None]]).norm(dim=-1)
        lengths = size * tracker.objects.half_sizes[:, 0]
        states = [
            (4 * (means[:, 0] - means[:, -1])).asinh(),
            F.pad(lengths.log(), (0, 1), value=0.7),
            F.pad(0 * lengths, (0, 1), value=1.0),
        ]
        neighbours = self.neighbours(
            F.pad(positions, (0, 0, 0, 1)),
            torch.cat([velocities, ego_means[:1]]),
            torch.stack(states, dim=1),
            torch.cat([headings, get_constant([(1, 0)], headings)]),
        )
        road = self.road(
            window.occupancy[-1], window.raster_map, positions, headings, velocities.norm(dim=-1)
        )
        return torch.cat([neighbours, F.silu(road)], dim=1)


class Samples(NamedTuple):
    """S weighted positions of each object in each future frame. The first is the best path's.

    Attributes:
        motions: (K, F, S, 3) shifts in voxels along the present axes, and turns.
        sources: (K, F, S) `MOVED` for the best path. The others are `TRAVEL` where they have
            moved, and else `MATCH`.
        weights: (K, S), and 0 for a negligible sample.
    """

    motions: Tensor
    sources: Tensor
    weights: Tensor


@dataclass(frozen=True)
class ModeMovement:
    """A `Movement` of K objects.

    Attributes:
        velocities, headings: (K, 2) in the present frame.
        paths: (K, 1 + modes, F, 3) shifts and turns; the first path is the best one.
        scales: (K, modes, F, 2) of the Laplace distribution around each mode.
        logits: (K, modes).
    """

    window: Window
    tracker: Tracker
    velocities: Tensor
    headings: Tensor
    paths: Tensor
    scales: Tensor
    logits: Tensor

    @cached_property
    def samples(self) -> Samples:
        paths, scales = (t.detach().transpose(1, 2) for t in (self.paths, self.scales))
        best, modes = paths.tensor_split([1], dim=2)
        offsets, weights = get_constant(SAMPLES, modes).split([2, 1], dim=1)
        samples = (modes[..., None, :] + F.pad(scales[..., None, :] * offsets, (0, 1))).flatten(
            2, 3
        )
        weights = (self.logits.detach().softmax(1)[..., None] * weights[:, 0]).flatten(1)
        has_moved = samples[..., :2].norm(dim=-1) > MIN_TRAVEL
        shifts, turns = torch.cat([best, samples], dim=2).split([2, 1], dim=-1)
        shifts = rotate(shifts, self.headings[:, None, None]) / self.tracker.grid.voxel_size
        return Samples(
            torch.cat([shifts, turns], dim=-1),
            F.pad(MATCH + (TRAVEL - MATCH) * has_moved.long(), (1, 0), value=MOVED),
            F.pad(weights * (weights >= MIN_SAMPLE_WEIGHT), (1, 0), value=1.0),
        )

    @cached_property
    def is_drawn(self) -> Tensor:
        """The (K, F) mask of the objects that move, now or by then."""
        travel = self.paths[:, 0, :, :2].norm(dim=-1)
        return (self.velocities.norm(dim=-1, keepdim=True) > 0) | (travel > MIN_TRAVEL)

    def build_evidence(self, frame: int) -> list[Points]:
        objects, (motions, sources, weights) = self.tracker.objects, self.samples
        rows, sample = (weights > 0)[objects.voxel_owners].nonzero().unbind(1)
        owners = objects.voxel_owners[rows]
        motions, sources = motions[:, frame][owners, sample], sources[:, frame][owners, sample]
        positions = move_voxels(objects, rows, motions[:, :2], motions[:, 2])
        classes = get_constant(self.tracker.movable, owners)[objects.channels[owners]]
        return [Points(positions, classes, sources, weights[owners, sample])]

    def draw(self, labels: Tensor, frame: int, present_from_future: Tensor) -> Tensor:
        """Show every object that `is_drawn` at its best position."""
        return draw_objects(
            labels,
            self.window.occupancy[-1],
            self.tracker.objects,
            self.is_drawn[:, frame],
            self.samples.motions[:, frame, 0],
            present_from_future,
            self.tracker.grid,
            DRAWING_MARGIN,
        )

    def compute_loss(self, sample: OccupancySample) -> Tensor:
        """Score the paths against the objects' tracks through the first future frames."""
        objects, size = self.tracker.objects, self.tracker.grid.voxel_size
        future = (
            sample.gt_future[:KNOTS],
            sample.gt_poses[:KNOTS],
            self.window.horizons.steps[:KNOTS],
        )
        tracks = self.tracker.track_future(*future, self.velocities / size)
        is_valid = tracks.is_tracked[:, None]
        shifts = size * unrotate(tracks.shifts, self.headings[:, None])
        errors = (
            self.paths[:, :, :KNOTS] - torch.cat([shifts, tracks.turns[..., None]], dim=-1)[:, None]
        )
        turn_errors = 5 * errors[..., 2].abs()

        # Like an IoU, the best path's loss hardly grows once the object misses its true position.
        tolerances = (0.5 * size * objects.half_sizes).clamp(min=0.2)[:, None]
        misses = (errors[:, 0, :, :2] / tolerances).square().sum(-1).log1p()
        best_losses = ((misses + turn_errors[:, 0]) * is_valid[:, 0]).sum(1) / KNOTS
        scales = self.scales[:, :, :KNOTS]
        surprises = (errors[:, 1:, :, :2].abs() / scales + scales.log()).sum(-1) + turn_errors[
            :, 1:
        ]
        # A track's errors are correlated over time, so they count as fewer observations.
        log_likelihoods = self.logits.log_softmax(1) - (surprises * is_valid).sum(2) / 2
        losses = best_losses - log_likelihoods.logsumexp(1) / 3
        weights = (objects.areas * size**2).sqrt() / 3
        return (weights * losses).sum() / OBJECTS_PER_WINDOW
