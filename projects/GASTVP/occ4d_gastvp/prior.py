"""The exact prior: the evidence from the history for each voxel of a future frame."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from occ4d.geometry.constants import get_constant
from occ4d.geometry.grid import Grid
from occ4d.geometry.poses import compose, invert, transform_map, transform_points
from occ4d.geometry.warp import to_voxel_pose, warp_padded
from occ4d.ops import cpu
from occ4d.ops.indices import find_indices
from occ4d.ops.splatting import Points, Splat, splat
from occ4d.structures import Layout
from occ4d.structures.raster_map import MAP_VALUES
from occ4d.tracking.objects import sum_by_owner
from occ4d_gastvp import candidate_kernels
from occ4d_gastvp.context import compute_distance_outside

# Evidence channels, after the H channels of the history frames. The motion stage fills the last
# three.
SOURCES = WARPED, EXTENDED, COMPLETED, MOVED, TRAVEL, MATCH = range(6)
BLOCK = 4  # voxels along each side of a neighbourhood
MIN_COMPLETION_PROBABILITY = 0.2  # for a completed voxel to become a candidate


def get_occupied_points(labels: Tensor, free: int, channel: int = 0) -> Points:
    """Return the non-free voxels of (X, Y, Z) labels, as points of weight 1."""
    voxels = find_indices(labels != free)
    classes = labels[voxels[:, 0], voxels[:, 1], voxels[:, 2]].long()
    return Points(
        voxels.float(), classes, torch.full_like(classes, channel), torch.ones_like(classes).float()
    )


def transform_voxel_points(points: Points, dst_from_src: Tensor, grid: Grid) -> Points:
    return points._replace(
        positions=transform_points(to_voxel_pose(dst_from_src, grid), points.positions)
    )


def find_likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probability and the label of the likeliest class but free space."""
    return logits.softmax(-1, dtype=torch.float32)[..., :-1].max(-1)


class Outlook(NamedTuple):
    """The dense inputs of future frames' voxel stages. `get_frame` removes the leading axis.

    Attributes:
        poses: (F, 4, 4) `present_from_future`.
        codes: (F, code size) horizon codes.
        distance_outside: (F, X, Y, H) metres by which each column lies outside each history frame's
            grid.
        context: (F, C, h, w) maps, if there are any.
        completion_logits: (F, h, w, Z, classes), if the model has completion.
        map_values: (F, X, Y) under each column, if the model reads a raster map.
    """

    poses: Tensor
    codes: Tensor
    distance_outside: Tensor
    context: Tensor | None
    completion_logits: Tensor | None
    map_values: Tensor | None

    def get_frame(self, index: int) -> "Outlook":
        return Outlook._make(None if field is None else field[index] for field in self)

    def find_unobserved(self) -> Tensor:
        """Return the mask of the columns outside the present grid."""
        return self.distance_outside[..., -1] > 0


class Candidates(NamedTuple):
    """M (voxel, class) pairs with evidence from at least one source, in one future frame.

    Attributes:
        nearby: (M, H) each history frame's evidence for the class in the surrounding block.
    """

    evidence: Splat
    nearby: Tensor
    outlook: Outlook

    def select(self, rows: Tensor | slice) -> "Candidates":
        evidence = Splat(*(field[rows] for field in self.evidence))
        return self._replace(evidence=evidence, nearby=self.nearby[rows])


class MapVoxels(NamedTuple):
    """For each map value, a voxel's class and z, and the fraction of its columns that have it."""

    classes: Tensor
    heights: Tensor
    fractions: Tensor

    def build_points(self, values: Tensor, is_unobserved: Tensor) -> Points:
        """Give each unobserved column of a future frame the voxel of its (X, Y) map value."""
        is_likely = self.fractions[values] > MIN_COMPLETION_PROBABILITY
        x, y = (is_unobserved & is_likely).nonzero().unbind(1)
        classes, z, fractions = (field[values[x, y]] for field in self)
        positions = torch.stack([x, y, z], dim=1).float()
        return Points(positions, classes, torch.full_like(x, COMPLETED), fractions)


class VoxelPrior:
    """One window's history, as points in the present frame.

    Args:
        occupancy: (H, X, Y, Z) labels.
        is_movable: (classes,).
    """

    def __init__(
        self, occupancy: Tensor, present_from_past: Tensor, layout: Layout, is_movable: Tensor
    ) -> None:
        self.occupancy, self.present_from_past = occupancy.contiguous(), present_from_past
        self.present, self.history = self.occupancy[-1], occupancy.shape[0]
        self.layout, self.is_movable = layout, is_movable

    @cached_property
    def frames(self) -> list[Points]:
        layout, poses = self.layout, self.present_from_past
        frames = [
            get_occupied_points(self.occupancy[h], layout.free, h) for h in range(self.history)
        ]
        earlier = enumerate(frames[:-1])
        return [*(transform_voxel_points(p, poses[h], layout.grid) for h, p in earlier), frames[-1]]

    @cached_property
    def points(self) -> Points:
        return Points.join(self.frames)

    @cached_property
    def padded(self) -> Tensor:
        """The present frame, with its border repeated around it without movable classes.

        The padding's labels are offset by the number of classes, to distinguish them.
        """
        layout, present, classes = self.layout, self.present.int(), self.layout.num_classes
        rows, columns, _ = layout.grid.shape
        x, y = (torch.arange(-1, n + 1, device=present.device) for n in (rows, columns))
        is_border = ((x < 0) | (x == x[-1]))[:, None, None] | ((y < 0) | (y == y[-1]))[:, None]
        extended = present[x.clamp(0, rows - 1)][:, y.clamp(0, columns - 1)]
        labels = torch.arange(classes, device=present.device).int()
        is_static = ~self.is_movable & (labels != layout.free)
        outside = torch.where(is_static, labels + classes, layout.free)
        return F.pad(
            torch.where(is_border, outside[extended.long()], extended), (1, 1), value=layout.free
        )

    def compute_distance_outside(self, present_from_future: Tensor) -> Tensor:
        """Return `Outlook.distance_outside` for (F, 4, 4) poses."""
        grid, past_from_present = self.layout.grid, invert(self.present_from_past)
        centres = grid.compute_cell_centres(*grid.shape[:2], present_from_future.device)
        positions = transform_map(compose(past_from_present, present_from_future[:, None]), centres)
        return compute_distance_outside(grid.to_unit(positions), grid.extent).movedim(1, -1)

    def measure_disagreement(self) -> Tensor:
        """Return the mean fraction of each static class's last voxels that the present lacks.

        It is high with noisy poses and flickering labels, when single frames deserve less trust.
        """
        missing, counts = self.count_disagreements()
        weights = counts.clamp(max=500)  # so that a few stray voxels do not count as a class
        return (weights * (missing / counts.clamp(min=1))).sum() / weights.sum().clamp(min=1)

    def count_disagreements(self) -> tuple[Tensor, Tensor]:
        """Return each static class's voxels of the last frame that the present lacks, and all."""
        previous = self.frames[max(self.history - 2, 0)]
        voxels, classes = previous.positions.round().long(), previous.classes
        last = get_constant(self.layout.grid.shape, voxels) - 1
        is_counted = ((voxels >= 0) & (voxels <= last)).all(1) & ~self.is_movable[classes]
        is_missing = self.present[voxels.clamp(min=0).minimum(last).unbind(1)] != classes
        flags = torch.stack([is_counted & is_missing, is_counted], dim=1).float()
        missing, counts = sum_by_owner(flags, classes, self.layout.num_classes).unbind(1)
        return missing, counts

    def find_map_voxels(self, present_values: Tensor) -> MapVoxels:
        """Return the static voxel that each of the (X, Y) present map values most often has."""
        classes, heights = self.layout.num_classes, self.layout.grid.shape[2]
        labels, z = self.present.long(), get_constant(range(heights), present_values)
        keys = (present_values[..., None] * classes + labels) * heights + z
        is_static = (labels != self.layout.free) & ~self.is_movable[labels]
        counts = sum_by_owner(
            is_static.float().view(-1, 1), keys.ravel(), len(MAP_VALUES) * classes * heights
        )
        counts, keys = counts.view(len(MAP_VALUES), -1).max(1)
        areas = (present_values.ravel() == get_constant(range(len(MAP_VALUES)), z)[:, None]).sum(1)
        return MapVoxels(keys // heights, keys % heights, counts / areas.clamp(min=1))

    def build_completed_points(self, logits: Tensor, is_unobserved: Tensor) -> Points:
        """Return the likeliest class of (h, w, Z, classes) logits in unobserved (X, Y) columns."""
        x, y = is_unobserved.nonzero().unbind(1)
        stride = is_unobserved.shape[0] // logits.shape[0]
        # Few cells have such a column, so only those are classified.
        is_needed = (
            is_unobserved.reshape(logits.shape[0], stride, -1, stride).sum((1, 3)).ravel() > 0
        )
        likeliest = find_likeliest(logits.flatten(0, 1)[is_needed.nonzero()[:, 0]])
        rows = (is_needed.long().cumsum(0) - 1).view(logits.shape[:2])[x // stride, y // stride]
        probabilities, classes = (values[rows] for values in likeliest)
        column, z = (probabilities > MIN_COMPLETION_PROBABILITY).nonzero().unbind(1)
        positions = torch.stack([x[column], y[column], z], dim=1).float()
        channels = torch.full_like(z, COMPLETED)
        return Points(positions, classes[column, z], channels, probabilities[column, z])

    def gather(
        self, present_from_future: Tensor, moved: list[Points], completed: list[Points], tuned: bool
    ) -> Splat:
        """Splat all evidence into a future frame.

        `completed` is in that frame, and `moved` in the present one. Their channels are `SOURCES`.
        """
        layout, first = self.layout, self.history
        warped = get_occupied_points(
            warp_padded(self.padded, present_from_future, layout.grid), layout.free
        )
        source = first + WARPED + warped.classes // layout.num_classes * (EXTENDED - WARPED)
        warped = warped._replace(classes=warped.classes % layout.num_classes, channels=source)
        future_from_present = invert(present_from_future)
        moved, completed = (
            [part._replace(channels=first + part.channels) for part in parts]
            for parts in (moved, completed)
        )
        transformed = [
            transform_voxel_points(part, future_from_present, layout.grid)
            for part in (self.points, *moved)
        ]
        points = Points.join([warped, *transformed, *completed])
        channels = first + len(SOURCES)
        return splat(points, layout.grid.shape, layout.num_classes, channels, first, tuned)

    def pool_evidence(self, evidence: Splat, tuned: bool) -> Tensor:
        """Return `Candidates.nearby`."""
        _, columns, heights = blocks = self.layout.grid.get_coarse_shape((BLOCK,) * 3)
        totals = evidence.sums.new_zeros(*blocks, self.layout.num_classes, self.history)
        if tuned and cpu.supports(totals):
            nearby = totals.new_empty(len(evidence.sums), self.history)
            candidate_kernels.pool_evidence(*evidence[:3], BLOCK, totals, nearby)
        else:
            x, y, z = (evidence.voxels // BLOCK).unbind(1)
            keys = ((x * columns + y) * heights + z) * self.layout.num_classes + evidence.classes
            sums = evidence.sums[:, : self.history]
            totals = totals.flatten(0, 3).scatter_add(0, keys[:, None].expand_as(sums), sums)
            nearby = totals.index_select(0, keys)
        return (nearby + 1).log() / 2  # log1p is five times slower on a CPU
