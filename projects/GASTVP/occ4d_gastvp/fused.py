"""GAST-VP's voxel stages for all horizons at once, as Triton kernels on buffers of fixed size.

`VoxelPrior` and `TrustHead` are their references, and hold the weights.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from occ4d.geometry.poses import compose, invert
from occ4d.geometry.warp import to_voxel_pose
from occ4d.structures import Layout
from occ4d_gastvp.object_modes import DRAWING_MARGIN
from occ4d_gastvp.prior import BLOCK, SOURCES, MapVoxels, Outlook, VoxelPrior, find_likeliest
from occ4d_gastvp.trust import TrustHead, compute_view

PROGRAMS = 256  # the most that divide a frame's list among them
MAX_CLASSES, MAX_HISTORY, MAX_HIDDEN = 32, 10, 128  # what the kernels' tiles hold


def fits_kernels(layout: Layout, trust: TrustHead) -> bool:
    return (
        layout.num_classes <= MAX_CLASSES
        and layout.history <= MAX_HISTORY
        and type(trust) is TrustHead
        and trust.read_evidence.out_features <= MAX_HIDDEN
    )


class FusedPrior(VoxelPrior):
    def count_disagreements(self) -> tuple[Tensor, Tensor]:
        from occ4d_gastvp import evidence_kernels as kernels

        layout, frame = self.layout, max(self.history - 2, 0)
        counts = self.present.new_zeros(layout.num_classes, 2, dtype=torch.int32)
        pose = to_voxel_pose(self.present_from_past[frame], layout.grid)
        kernels.count_disagreements[(-(-self.present.numel() // kernels.SCAN_BLOCK.value),)](
            *(self.occupancy[frame], self.present, pose, self.is_movable, counts),
            *(*layout.grid.shape, layout.free),
        )
        return counts[:, 0], counts.sum(1)


class FusedCandidates:
    """The candidates of all frames of an `Outlook`, in `capacity` rows for each frame.

    Attributes:
        row_counts: (F,) the rows that each frame needs. Above `capacity`, the results are invalid.
    """

    def __init__(
        self,
        prior: VoxelPrior,
        outlook: Outlook,
        movement: Any,
        map_voxels: MapVoxels | None,
        capacity: int,
    ) -> None:
        from occ4d_gastvp import evidence_kernels as kernels

        self.prior, self.outlook, self.movement, self.capacity = prior, outlook, movement, capacity
        layout, frames, voxel_count = prior.layout, len(outlook.poses), prior.present.numel()
        self.future_from_present = to_voxel_pose(invert(outlook.poses), layout.grid)
        self.masks, self.drawn = prior.present.new_zeros(2, frames, voxel_count, dtype=torch.int32)
        self.ends, self.row_counts = torch.empty_like(self.masks), self.masks.new_zeros(frames)
        self.pairs = self.masks.new_empty(frames, capacity, 2)
        self.sums = outlook.poses.new_zeros(frames, capacity, prior.history + len(SOURCES))
        self.dense_launch = -(-voxel_count // kernels.SCAN_BLOCK.value), frames
        self.list_launch = min(PROGRAMS, -(-capacity // kernels.BLOCK.value)), frames

        sources = self._list_sources(map_voxels)
        table = self.masks, self.ends, self.sums, capacity, prior.history, *layout.grid.shape
        for launch, arguments in sources:
            launch(*table, 1, *arguments)
        kernels.allocate_rows[self.dense_launch](
            self.masks, self.ends, self.pairs, self.row_counts, capacity, voxel_count
        )
        for launch, arguments in sources:
            launch(*table, 0, *arguments)

    def _list_sources(self, map_voxels: MapVoxels | None) -> list[tuple[Callable, tuple]]:
        """Return the launcher of each source of evidence, and the arguments particular to it."""
        from occ4d_gastvp import evidence_kernels as kernels

        prior, outlook, layout = self.prior, self.outlook, self.prior.layout
        labels, list_launch = prior.occupancy, self.list_launch
        points, point_count = self.masks.new_empty(labels.numel()), self.masks.new_zeros(1)
        kernels.list_occupied[(-(-labels.numel() // kernels.SCAN_BLOCK.value),)](
            labels, points, point_count, labels.numel(), layout.free
        )
        future_from_past = compose(
            self.future_from_present[:, None], to_voxel_pose(prior.present_from_past, layout.grid)
        ).contiguous()
        completed: tuple = None, None, 1
        if (logits := outlook.completion_logits) is not None:
            likeliest = (field.contiguous() for field in find_likeliest(logits))
            completed = *likeliest, layout.grid.shape[0] // logits.shape[1]
        mapped = [None] * 3 if map_voxels is None else [f[outlook.map_values] for f in map_voxels]
        columns = (
            *(prior.present, to_voxel_pose(outlook.poses, layout.grid), prior.is_movable),
            *(layout.free, outlook.find_unobserved().contiguous(), *completed, *mapped),
        )
        sources: list[tuple[Callable, tuple]] = [
            (kernels.splat_history[list_launch], (labels, points, point_count, future_from_past)),
            (kernels.deposit_columns[self.dense_launch], columns),
        ]
        if self.movement is not None:
            samples = [field.contiguous() for field in self.movement.samples]
            moved = *self._get_objects(), *samples, self.future_from_present, samples[-1].shape[1]
            sources.append((kernels.splat_objects[list_launch], moved))
        return sources

    def _get_objects(self) -> tuple[Tensor, ...]:
        tracker = self.movement.tracker
        return self.prior.present, tracker.voxels, tracker.voxel_count, tracker.objects.centres

    def score(self, trust: TrustHead) -> tuple[Tensor, Tensor]:
        """Return each row's probability, and its group of `TrustHead.compute_group_thresholds`."""
        from occ4d_gastvp import evidence_kernels, trust_kernels

        layout, outlook, frames = self.prior.layout, self.outlook, len(self.masks)
        blocks = math.prod(layout.grid.get_coarse_shape((BLOCK,) * 3))
        row_totals, probabilities = self.sums.new_empty(2, frames, self.capacity)
        block_totals = self.sums.new_zeros(frames, blocks, layout.num_classes, layout.history)
        rows = (
            *(self.pairs, self.row_counts, self.sums, self.capacity, layout.history),
            *(*layout.grid.shape, layout.num_classes, row_totals, block_totals),
        )
        evidence_kernels.pool_evidence[self.list_launch](*rows)

        context: tuple = None, 1
        if (terms := trust.compute_context_terms(outlook.context)) is not None:
            context = terms, layout.grid.shape[0] // terms.shape[1]
        groups, hidden = (
            self.masks.new_empty(frames, self.capacity),
            trust.read_evidence.out_features,
        )
        trust_kernels.score_rows[self.list_launch](
            *(*rows, self.masks, self.ends, compute_view(outlook.distance_outside).contiguous()),
            *(trust.compute_class_terms(outlook.codes).contiguous(), *context, trust.by_map_value),
            *(outlook.map_values, *trust.read_evidence.parameters(), *trust.mlp.parameters()),
            *(trust.prior_weight, probabilities, groups, hidden),
            hidden_lanes=max(16, 1 << (hidden - 1).bit_length()),
            precision="tf32" if torch.is_autocast_enabled("cuda") else "tf32x3",
            num_warps=8,
            num_stages=1,
        )
        return probabilities, groups

    def decide(self, trust: TrustHead, with_probabilities: bool) -> tuple[Tensor, Tensor | None]:
        """Return (F, X, Y, Z) labels, and if requested the probabilities of being occupied."""
        from occ4d_gastvp import trust_kernels as kernels

        layout, (frames, voxel_count) = self.prior.layout, self.masks.shape
        scores, group_count = self.score(trust), 2 * layout.num_classes

        def sum_groups(thresholds: Tensor) -> Tensor:
            totals = thresholds.new_zeros(frames, group_count, 2)
            kernels.sum_groups[self.list_launch](
                *(*scores, self.row_counts, self.capacity),
                *(thresholds.expand(frames, -1).contiguous(), totals, group_count),
            )
            return totals

        thresholds = trust.compute_group_thresholds(sum_groups).expand(frames, -1).contiguous()
        if self.movement is not None:
            motions = self.movement.samples.motions.contiguous()
            kernels.draw_objects[self.list_launch](
                *(self.drawn, *self._get_objects(), motions, self.movement.is_drawn.contiguous()),
                *(self.future_from_present, motions.shape[2], DRAWING_MARGIN),
                *(*layout.grid.shape, layout.free),
            )
        labels = self.masks.new_empty(frames, *layout.grid.shape, dtype=torch.uint8)
        occupancy = self.sums.new_empty(labels.shape) if with_probabilities else None
        kernels.decide_labels[-(-voxel_count // (4 * kernels.BLOCK.value)), frames](
            *(self.masks, self.ends, *scores, self.capacity, thresholds, self.drawn),
            *(labels, occupancy, voxel_count, layout.num_classes),
        )
        return labels, occupancy
