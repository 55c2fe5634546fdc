"""Tracking on a GPU with fixed shapes, so that it never waits for the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from occ4d.geometry.constants import get_constant
from occ4d.geometry.grid import Grid
from occ4d.ops import gpu
from occ4d.tracking.matching import REGISTRATION_ROUNDS, Match, locate_frames
from occ4d.tracking.objects import MAX_OBJECTS, Objects
from occ4d.tracking.tracks import (
    COARSE_STEP,
    HYPOTHESES,
    Hypotheses,
    Tracker,
    compute_growth,
)


class PaddedTracker(Tracker):
    """A `Tracker` of the history, whose objects are padded to `MAX_OBJECTS` with distant ones.

    Attributes:
        voxels: (X · Y · Z, 2) flat indices and owners of the objects' voxels. The first
            `voxel_count` rows are set. They replace the lists in `objects`, which are empty.
    """

    def detect(self, present: Tensor) -> Objects:
        from occ4d.tracking import detection_kernels as kernels

        present, block = present.contiguous(), kernels.BLOCK.value
        planes = self._project(present)
        cell_count, (rows, columns, depth) = planes.numel(), planes.shape
        blocks = (-(-cell_count // block),)
        parents = torch.arange(cell_count, dtype=torch.int32, device=present.device)
        ranks = parents.new_zeros(cell_count + MAX_OBJECTS, dtype=torch.int64)
        boxes, template_count, self.voxel_count = parents.new_zeros(3 * cell_count + 2).split(
            [3 * cell_count, 1, 1]
        )
        kernels.join_neighbours[blocks](planes, parents, *planes.shape)
        kernels.measure_components[blocks](planes, parents, ranks, boxes, *planes.shape)
        ranks, roots = ranks.topk(MAX_OBJECTS, sorted=False)
        roots = roots.masked_fill(ranks == 0, cell_count).sort().values
        indices = get_constant(range(MAX_OBJECTS), parents)
        owners = parents.new_full((cell_count + 1,), -1).scatter_(0, roots, indices)[parents]

        areas, *pairs = _allocate_zeros(present, (), (2,), (2,), (2,))
        channels, self.spans = torch.zeros_like(roots), parents.new_zeros(MAX_OBJECTS, 2)
        self.template_rows = areas.new_empty((rows + 2) * (columns + 2) * depth, 3)
        kernels.describe_objects[(MAX_OBJECTS,)](
            *(roots, boxes, owners, channels, areas, *pairs),
            *(self.spans, self.template_rows, template_count, *planes.shape),
        )
        self.voxels = parents.new_empty(present.numel(), 2)
        kernels.list_voxels[(-(-present.numel() // block),)](
            *(present, self._get_channel_table(present), owners, self.voxels, self.voxel_count),
            *(present.numel(), present.shape[-1], depth),
        )
        empty = roots[:0]
        return Objects(empty, empty, empty, empty, channels, areas, *pairs)

    def prepare_frames(self, frames: Tensor, present_from_frames: Tensor) -> Any:
        placements = torch.cat(locate_frames(present_from_frames, self.grid), dim=-1)
        return self._project(frames.contiguous()), placements

    def search(self, frames: Any, ages: Tensor) -> tuple[Hypotheses, Tensor]:
        from occ4d.tracking import matching_kernels as kernels

        (planes, placements), count, radius = frames, len(ages), self.max_step // COARSE_STEP
        shapes = (HYPOTHESES, count, 2), (HYPOTHESES, count), (HYPOTHESES,), (count,)
        *hypotheses, standing = _allocate_zeros(planes, *shapes)
        kernels.search[(MAX_OBJECTS,)](
            *(planes, placements, compute_growth(ages), self.template_rows, self.spans),
            *(self.objects.channels, self.objects.axes, self.cost_factors, self.sideways_costs),
            *(*hypotheses, standing, *planes.shape, radius),
            coarse_lanes=max(1024, 1 << ((2 * radius + 1) ** 2).bit_length()),
            num_warps=16,
        )
        return Hypotheses(*hypotheses), standing

    def register(self, frames: Any, shifts: Tensor) -> Match:
        from occ4d.tracking import matching_kernels as kernels

        (planes, placements), count = frames, shifts.shape[1]
        motion = shifts.contiguous(), shifts.new_zeros(shifts.shape[:2])
        for _ in range(REGISTRATION_ROUNDS):
            match = Match(*_allocate_zeros(planes, (count, 2), *[(count,)] * 3))
            kernels.register[MAX_OBJECTS, count](
                *(planes, placements, self.template_rows, self.spans, *self.objects[4:]),
                *(*motion, *match, *planes.shape[1:], MAX_OBJECTS),
            )
            motion = match.shifts, match.turns
        return match

    def _project(self, labels: Tensor) -> Tensor:
        """Return the (..., X, Y, C) footprints of contiguous (..., X, Y, Z) labels."""
        from occ4d.tracking import detection_kernels as kernels

        planes = labels.new_zeros(*labels.shape[:-1], len(self.movable), dtype=torch.uint8)
        kernels.project_voxels[(-(-labels.numel() // (4 * kernels.BLOCK.value)),)](
            *(labels, self._get_channel_table(labels), planes),
            *(labels.numel(), labels.shape[-1], len(self.movable)),
        )
        return planes

    def _get_channel_table(self, like: Tensor) -> Tensor:
        channels = {label: channel for channel, label in enumerate(self.movable)}
        return get_constant([channels.get(label, -1) for label in range(256)], like, torch.int32)


def _allocate_zeros(like: Tensor, *shapes: Sequence[int]) -> list[Tensor]:
    """Return contiguous fp32 tensors of (MAX_OBJECTS, *shape), cleared by one kernel."""
    sizes = [MAX_OBJECTS * torch.Size(shape).numel() for shape in shapes]
    parts = like.new_zeros(sum(sizes), dtype=torch.float32).split(sizes)
    return [part.view(MAX_OBJECTS, *shape) for part, shape in zip(parts, shapes, strict=True)]


def _run_example(device: torch.device, tuned: bool) -> list[Tensor]:
    """Track a car that drives and one that leaves the grid, from a turning ego vehicle."""
    grid = Grid((28, 20, 2), 0.5, (-7, -5, 0))
    labels, ages = torch.full((3, *grid.shape), 2, dtype=torch.uint8), torch.arange(3.0)
    for age, frame in enumerate(labels):
        frame[12 - 4 * age : 19 - 4 * age, 4:7], frame[22 + age :, 12:15, 0] = 0, 1
    poses = torch.eye(4).repeat(3, 1, 1)
    poses[:, 0, 3], poses[:, 1, 0], poses[:, 0, 1] = -0.37 * ages, 0.02 * ages, -0.02 * ages
    labels, poses, ages = labels.to(device), poses.to(device), ages.to(device)
    tracker = (PaddedTracker if tuned else Tracker)(labels[0], grid, (0, 1), 4.0)
    tracks, standing = tracker.track_history(labels[1:], poses[1:], ages[1:])
    return [field[:2] for field in (*tracker.objects[4:], *tracks, standing)]


TRACKING = gpu.Kernel("tracking", _run_example)
