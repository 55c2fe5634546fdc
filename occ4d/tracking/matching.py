"""Finding the present frame's objects in one other frame."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from occ4d.geometry.constants import get_constant
from occ4d.geometry.grid import Grid
from occ4d.geometry.poses import transform_points
from occ4d.tracking.objects import (
    Footprints,
    Objects,
    Plane,
    compute_moments,
    make_offset_grid,
    rotate,
    sum_by_owner,
    to_direction,
    unrotate,
)

RING_WEIGHT = 0.5  # of the free cells around an object, so that it does not match a larger one
UNKNOWN_OCCUPANCY = 0.45  # of a cell outside the grid: no match, but better than free space
BOX_MARGIN = 1.2  # cells around an object's box in which registration collects points
REGISTRATION_ROUNDS = 2


class Templates(NamedTuple):
    """The cells of each object and of a ring around it. A perfect match scores 1, free space 0."""

    owners: Tensor  # (P,)
    offsets: Tensor  # (P, 2) from the object's centre
    weights: Tensor  # (P,) negative in the ring


def build_templates(objects: Objects, footprints: Footprints) -> Templates:
    plane, cells = Plane(footprints.shape, margin=1), objects.cells
    count = objects.areas.shape[0]
    around = plane.locate(cells[:, 0], cells[:, 1:])[:, None] + plane.get_offsets(1, cells)
    numbers = (objects.cell_owners[:, None] + 1).expand_as(around)
    number_at = cells.new_zeros(plane.size).scatter_reduce(
        0, around.ravel(), numbers.ravel(), "amax"
    )
    indices = number_at.nonzero()[:, 0]
    owners = number_at[indices] - 1
    positions = torch.stack([indices // plane.columns % plane.rows, indices % plane.columns], 1) - 1
    is_object = footprints.rasterise(plane, outside=0.0)[indices]
    parts = torch.stack([is_object, 1 - is_object], dim=1)
    fractions = parts / sum_by_owner(parts, owners, count).clamp(min=1)[owners]
    weights = fractions[:, 0] - RING_WEIGHT * fractions[:, 1]
    return Templates(owners, positions - objects.centres[owners], weights)


class Match(NamedTuple):
    """Where K objects are in another frame, in the present frame's axes.

    Attributes:
        shifts: (K, 2) from the present position, below the voxel size.
        turns: (K,) from the present heading, in radians.
        visibility: (K,) the fraction of the object that is inside that frame's grid.
        overlap: (K,) the smaller of the two areas as a fraction of the larger.
    """

    shifts: Tensor
    turns: Tensor
    visibility: Tensor
    overlap: Tensor


def locate_frames(present_from_frames: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Return the (..., 2) x axes and first cells of other frames, in the present frame's cells."""
    x, y = (low + grid.voxel_size / 2 for low in grid.origin[:2])
    first = get_constant((x, y, 0), present_from_frames)  # objects stand at about the ego's height
    origins = (transform_points(present_from_frames, first) - first)[..., :2] / grid.voxel_size
    return F.normalize(present_from_frames[..., :2, 0], dim=-1), origins


class FrameMatcher:
    """Searches one frame for the objects of the present frame.

    Args:
        max_radius: the largest search radius, in cells.
    """

    def __init__(
        self,
        objects: Objects,
        templates: Templates,
        frame: Footprints,
        present_from_frame: Tensor,
        grid: Grid,
        max_radius: int,
    ) -> None:
        self.objects, self.templates, self.frame = objects, templates, frame
        self.count, self.max_radius = objects.areas.shape[0], max_radius
        self.size = get_constant(grid.shape[:2], present_from_frame)
        self.direction, self.origin = locate_frames(present_from_frame, grid)
        margin = 2 * max_radius + 1
        self.plane = Plane(frame.shape, margin)
        self.occupancy = frame.rasterise(self.plane, UNKNOWN_OCCUPANCY)

    def to_frame(self, positions: Tensor) -> Tensor:
        return unrotate(positions - self.origin, self.direction)

    def is_inside(self, positions: Tensor) -> Tensor:
        return ((positions > -0.5) & (positions < self.size - 0.5)).all(-1)

    def score(
        self, shifts: Tensor, radius: int, step: int = 1, turns: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Score the objects at (K, M, 2) `shifts` plus each of S offsets.

        Returns:
            (K, M, S) scores, and the (S, 2) offsets.
        """
        owners, offsets, weights = self.templates
        if turns is not None:
            offsets = rotate(offsets, to_direction(turns)[owners])
        positions = self.to_frame(
            (self.objects.centres[owners] + offsets)[:, None] + shifts[owners]
        )
        cells = (
            positions.round().clamp(min=-self.max_radius - 1).minimum(self.size + self.max_radius)
        )
        starts = self.plane.locate(self.objects.channels[owners, None], cells.long())
        indices = starts[..., None].int() + self.plane.get_offsets(radius, starts, step).int()
        found = self.occupancy.index_select(0, indices.ravel()).view(indices.shape)
        scores = sum_by_owner(found.flatten(1).mul_(weights[:, None]), owners, self.count)
        steps = rotate(make_offset_grid(radius, starts, step).float(), self.direction)
        return scores.view(self.count, *indices.shape[1:]), steps

    def register(self, shifts: Tensor, turns: Tensor) -> Match:
        """Refine (K, 2) `shifts` and (K,) `turns` from the moments of what both frames cover."""
        objects, cells = self.objects, self.frame.cells
        present_points, present_owners = objects.cells[:, 1:].float(), objects.cell_owners
        present_offsets = present_points - objects.centres[present_owners]
        points = rotate(cells[:, 1:].float(), self.direction) + self.origin
        is_other_class = cells[:, :1] != objects.channels
        for _ in range(REGISTRATION_ROUNDS):
            centres, directions = objects.centres + shifts, to_direction(turns)
            local = unrotate(points[:, None] - centres, rotate(objects.axes, directions))
            distances = (local.abs() - objects.half_sizes).amax(-1) + 1e3 * is_other_class
            # The padding column lets a frame without objects through.
            distances, owners = F.pad(distances, (0, 1), value=1e3).min(1)
            centres, directions = (F.pad(values, (0, 0, 0, 1)) for values in (centres, directions))
            sources = unrotate(points - centres[owners], directions[owners])
            sources = sources + F.pad(objects.centres, (0, 0, 0, 1))[owners]
            weights = ((distances < BOX_MARGIN) & self.is_inside(sources)).float()
            area, centre, angle = (
                m[:-1] for m in compute_moments(points, weights, owners, self.count + 1)
            )

            targets = centres[present_owners] + rotate(present_offsets, directions[present_owners])
            is_visible = self.is_inside(self.to_frame(targets)).float()
            present_area, present_centre, present_angle = compute_moments(
                present_points, is_visible, present_owners, self.count
            )
            overlap = torch.minimum(area, present_area) / torch.maximum(area, present_area).clamp(
                min=1
            )
            visibility = present_area / objects.areas

            change = (angle - present_angle - turns + math.pi / 2) % math.pi - math.pi / 2
            is_elongated = objects.half_sizes[:, 0] > 1.4 * objects.half_sizes[:, 1]
            has_heading = is_elongated & (visibility > 0.8) & (overlap > 0.7) & (change.abs() < 0.5)
            turns = turns + change * has_heading
            refined = (
                centre
                - rotate(present_centre - objects.centres, to_direction(turns))
                - objects.centres
            )
            shifts = torch.where(overlap[:, None] > 0.5, refined, shifts)
        return Match(shifts, turns, visibility, overlap)
