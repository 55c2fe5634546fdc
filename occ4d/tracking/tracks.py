"""Association of the present frame's objects over earlier and later frames."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from occ4d.geometry.grid import Grid
from occ4d.tracking.matching import FrameMatcher, Match, build_templates
from occ4d.tracking.objects import Objects, detect_objects, find_footprints, unrotate

HYPOTHESES = 4  # first steps that are followed through the history; the first is standing still
RADIUS = 3  # cells that are searched around a position extrapolated from the last step
COARSE_STEP = 2  # cells between the offsets that the first search tries
# Costs per cell, in units of a perfect match in one frame.
SPEED_COST, SIDEWAYS_COST, ACCELERATION_COST = 0.012, 0.06, 0.03
FULL_SIZE = 5.0  # cells along each side of the smallest object with these costs
CONFLICT_COST = 1.0  # of a position in the last frame that a better track also claims
MAX_STEP = 40  # cells, whatever `max_distance` is; it bounds the first search on fine grids
MIN_SCORE, MIN_OVERLAP, MIN_VISIBILITY = 0.2, 0.3, 0.1  # of a match that continues a track


class Tracks(NamedTuple):
    """K objects in T other frames, the nearest in time first.

    Attributes:
        shifts, turns, visibility, overlap: (K, T, ...) as in `Match`.
        scores: (K, T) of the matches; 1 is perfect, and 0 is free space.
        is_tracked: (K, T) ones up to each object's first failed match, and zeros from there on.
    """

    shifts: Tensor
    turns: Tensor
    visibility: Tensor
    overlap: Tensor
    scores: Tensor
    is_tracked: Tensor

    @classmethod
    def from_match(cls, match: Match, scores: Tensor) -> "Tracks":
        is_found = (scores > MIN_SCORE) & (match.overlap > MIN_OVERLAP)
        is_lost = ~(is_found & (match.visibility > MIN_VISIBILITY))
        return cls(*match, scores, (is_lost.cumsum(1, dtype=scores.dtype) == 0).float())


class Hypotheses(NamedTuple):
    """M paths of K objects in T frames: (K, M, T, 2) shifts, their scores, and (K, M) totals."""

    shifts: Tensor
    scores: Tensor
    totals: Tensor


class Tracker:
    """Detects the objects of one frame, and follows them through others.

    Args:
        present: (X, Y, Z) labels.
        movable: the labels of objects.
        max_distance: the longest step between two frames, in metres.
    """

    def __init__(
        self, present: Tensor, grid: Grid, movable: Sequence[int], max_distance: float
    ) -> None:
        self.grid, self.movable = grid, list(movable)
        self.max_step = min(max(RADIUS + 1, round(max_distance / grid.voxel_size)), MAX_STEP)
        self.objects = self.detect(present)
        # A small object matches almost anywhere, and is slow, so its costs count for more.
        self.cost_factors = (FULL_SIZE / self.objects.areas.sqrt()).clamp(min=1)[:, None, None]
        # An elongated object moves along its long axis.
        along, across = self.objects.half_sizes.unbind(1)
        self.sideways_costs = SIDEWAYS_COST * ((along / across - 1).clamp(0, 1) * (along > 2.5))

    def detect(self, present: Tensor) -> Objects:
        footprints = find_footprints(present, self.movable)
        objects = detect_objects(footprints)
        self.templates = build_templates(objects, footprints)
        return objects

    def track_history(
        self, frames: Tensor, present_from_frames: Tensor, ages: Tensor
    ) -> tuple[Tracks, Tensor]:
        """Find the objects in (T, X, Y, Z) earlier frames of (T,) `ages`, the latest first.

        Returns:
            The tracks, and the (K, T) scores of the objects standing still.
        """
        prepared = self.prepare_frames(frames, present_from_frames)
        (shifts, scores, totals), standing = self.search(prepared, ages)
        chosen = self._resolve_conflicts(shifts[:, :, 0], totals)[:, None, None]
        shifts = shifts.gather(1, chosen[..., None].expand(-1, -1, *shifts.shape[2:]))[:, 0]
        scores = scores.gather(1, chosen.expand(-1, -1, scores.shape[2]))[:, 0]
        return Tracks.from_match(self.register(prepared, shifts), scores), standing

    def search(self, matchers: Any, ages: Tensor) -> tuple[Hypotheses, Tensor]:
        """Follow several first steps through the frames, and score standing still in each."""
        steps, zero = self._propose_steps(matchers[0]), 0 * self.objects.centres[:, None]
        position, total, positions, scores = zero.expand_as(steps), 0 * steps[..., 0], [], []
        for index, (matcher, growth) in enumerate(zip(matchers, compute_growth(ages), strict=True)):
            expected = position + steps
            found, offsets = matcher.score(expected, RADIUS)
            costs = (
                ACCELERATION_COST * offsets.norm(dim=-1)
                if index
                else self._compute_step_cost(expected[:, :, None] + offsets)
            )
            value, best = (found - self.cost_factors * costs).max(-1)
            steps = (steps + offsets[best]) * growth
            position, total = expected + offsets[best], total + value
            positions.append(position)
            scores.append(found.gather(2, best[..., None])[..., 0])
        standing = torch.cat([matcher.score(zero, 0)[0][:, 0] for matcher in matchers], dim=1)
        return Hypotheses(
            torch.stack(positions, dim=2), torch.stack(scores, dim=2), total
        ), standing

    def register(self, matchers: Any, shifts: Tensor) -> Match:
        """Refine (K, T, 2) `shifts`, and find the turns."""
        turns = 0 * self.objects.areas
        return _stack([matcher.register(shifts[:, t], turns) for t, matcher in enumerate(matchers)])

    def track_future(
        self, frames: Tensor, present_from_frames: Tensor, ages: Tensor, velocities: Tensor
    ) -> Tracks:
        """Follow the objects through later frames from (K, 2) `velocities` per unit of age."""
        shifts, turns, steps = 0 * velocities, 0 * velocities[:, 0], velocities * ages[0]
        matches, scores = [], []
        for matcher, growth in zip(
            self.prepare_frames(frames, present_from_frames), compute_growth(ages), strict=True
        ):
            found, offsets = matcher.score((shifts + steps)[:, None], RADIUS + 1, turns=turns)
            best = (
                found[:, 0] - self.cost_factors[:, 0] * ACCELERATION_COST * offsets.norm(dim=-1)
            ).argmax(1)
            matches.append(match := matcher.register(shifts + steps + offsets[best], turns))
            scores.append(found[:, 0].gather(1, best[:, None])[:, 0])
            shifts, turns, steps = match.shifts, match.turns, (match.shifts - shifts) * growth
        return Tracks.from_match(_stack(matches), torch.stack(scores, dim=1))

    def prepare_frames(self, frames: Tensor, present_from_frames: Tensor) -> Any:
        """Return what `search` and `register` need of (T, X, Y, Z) frames."""
        return [
            FrameMatcher(
                self.objects,
                self.templates,
                find_footprints(frames[index], self.movable),
                present_from_frames[index],
                self.grid,
                RADIUS + 1 if index else self.max_step,
            )
            for index in range(frames.shape[0])
        ]

    def _compute_step_cost(self, steps: Tensor) -> Tensor:
        """Return the cost of (K, M, S, 2) steps."""
        sideways = unrotate(steps, self.objects.axes[:, None, None])[..., 1].abs()
        return SPEED_COST * steps.norm(dim=-1) + self.sideways_costs[:, None, None] * sideways

    def _propose_steps(self, matcher: FrameMatcher) -> Tensor:
        """Return (K, HYPOTHESES, 2) steps to the last frame: none, then the best distinct ones."""
        proposals = [0 * self.objects.centres[:, None]]
        scores, offsets = matcher.score(proposals[0], self.max_step, COARSE_STEP)
        scores = (scores - self.cost_factors * self._compute_step_cost(offsets[None, None]))[:, 0]
        for _ in range(HYPOTHESES - 1):
            is_covered = (offsets - proposals[-1]).abs().amax(-1) < RADIUS
            scores = scores - 10 * is_covered
            proposals.append(offsets[scores.argmax(1)][:, None])
        return torch.cat(proposals, dim=1)

    def _resolve_conflicts(self, shifts: Tensor, totals: Tensor) -> Tensor:
        """Choose among (K, M, 2) last positions, so that two objects rarely share one."""
        objects = self.objects
        positions = objects.centres[:, None] + shifts
        best, chosen = totals.max(1)
        claimed = positions.gather(1, chosen[:, None, None].expand(-1, -1, 2))[:, 0]
        local = unrotate(positions[:, :, None] - claimed, objects.axes)
        is_taken = (local.abs() < objects.half_sizes).all(-1) & (best > best[:, None, None])
        is_taken &= objects.channels == objects.channels[:, None, None]
        conflicts = is_taken.float().sum(-1).clamp(max=1)
        return (totals - CONFLICT_COST * conflicts).argmax(1)


def compute_growth(ages: Tensor) -> Tensor:
    """Return the ratio of the next interval to each interval between (T,) `ages`."""
    gaps = ages - F.pad(ages, (1, 0))[:-1]
    return F.pad(gaps[1:] / gaps[:-1].clamp(min=1e-3), (0, 1))


def _stack(matches: list[Match]) -> Match:
    return Match(*(torch.stack(field, dim=1) for field in zip(*matches, strict=True)))
