"""`ObjectMotion`'s tracker, which matches each object's height map on its own and only by shifts.

Nothing here is learnt. Positions are in voxels of the present grid, from the first voxel's centre.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from occ4d.ops.splatting import Points
from occ4d.tracking.objects import label_components, make_offset_grid
from occ4d.tracking.tracks import compute_growth

SEARCH_RADIUS = 3  # voxels around the position extrapolated from an object's last step
SECOND_STEP_WEIGHT = 0.3  # of the match two frames back; too small to override a good match
STEP_COST = 0.006  # score penalty per voxel of displacement, so ties go to the slower match


class Tracks(NamedTuple):
    """K objects over the H - 1 earlier frames, the latest first.

    Attributes:
        owners: (N,) the object of each movable voxel.
        centres: (K, 2).
        classes, sizes: (K,), the second in voxels.
        shifts: (K, H - 1, 2) from the present position to the earlier one.
        matched, standing: (K, H - 1) the fraction of the object that matches at the shifted
            position, and at the present position.
    """

    owners: Tensor
    centres: Tensor
    classes: Tensor
    sizes: Tensor
    shifts: Tensor
    matched: Tensor
    standing: Tensor


def track_objects(
    frames: list[Points], ages: Tensor, shape: tuple[int, ...], class_count: int, max_step: int
) -> Tracks:
    """Group the last frame's voxels into objects, and match each against the earlier frames.

    Args:
        frames: each frame's movable voxels, whose `channels` index the movable classes.
        ages: (H - 1,) ages of the earlier frames, the latest first, in any unit.
        max_step: the longest step, in voxels.
    """
    present, margin = frames[-1], max_step * (len(frames) - 1) + SEARCH_RADIUS * len(frames) + 2
    rows, columns = shape[0] + 2 * margin, shape[1] + 2 * margin

    def get_cell_indices(class_index: Tensor, positions: Tensor) -> Tensor:
        return (
            (class_index * rows + positions[..., 0] + margin) * columns + positions[..., 1] + margin
        )

    def count_voxels(frame: Points) -> Tensor:
        """Return the number of voxels above each cell of each class's bird's-eye map."""
        positions = frame.positions[:, None, :2].clamp(1 - margin, max(shape) + margin)
        lower = positions.floor() + positions.new_tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
        axis_weights = (1 - (positions - lower).abs()).unbind(-1)
        inside = (lower[..., 0] < shape[0] + margin) & (lower[..., 1] < shape[1] + margin)
        cells = get_cell_indices(frame.channels[:, None], lower.long()) * inside
        weights = axis_weights[0] * axis_weights[1] * inside
        return positions.new_zeros(class_count * rows * columns).scatter_add(
            0, cells.ravel(), weights.ravel()
        )

    voxel_cells = get_cell_indices(present.channels, present.positions.round().long())
    voxel_counts = count_voxels(present)
    cells = (voxel_counts > 0.5).nonzero()[:, 0]
    numbers = torch.ones_like(cells).cumsum(0)
    column_at = cells.new_zeros(class_count * rows * columns).scatter(0, cells, numbers)
    offsets = cells.new_tensor([columns, 1])
    groups = label_components(
        column_at[cells[:, None] + (make_offset_grid(1, cells) * offsets).sum(-1)]
    )
    roots = (groups == numbers).nonzero()[:, 0]
    owner = ((groups == numbers).long().cumsum(0) - 1)[groups - 1]
    owners, heights = owner[column_at[voxel_cells] - 1], voxel_counts[cells]

    def sum_per_object(values: Tensor, by: Tensor = owner) -> Tensor:
        sums = values.new_zeros(roots.shape[0], values.shape[1])
        return sums.scatter_add(0, by[:, None].expand_as(values), values)

    sizes = sum_per_object(heights[:, None])

    def score(earlier: Tensor, centre: Tensor, steps: Tensor) -> Tensor:
        """Return the (K, S) overlap fraction of each object at (K, 2) `centre` + (S, 2) `steps`."""
        starts = cells + (centre * offsets).sum(-1)[owner]
        found = earlier[starts[:, None] + (steps * offsets).sum(-1)]
        return sum_per_object(torch.minimum(found, heights[:, None])) / sizes

    zero_shift = last = step = cells.new_zeros(roots.shape[0], 2)
    cross = cells.new_tensor([[-1, 0], [0, -1], [1, 0], [0, 1], [0, 0]])
    matches = [sizes.new_zeros(roots.shape[0], 0, 4)]
    maps = [count_voxels(frame) for frame in frames[-2::-1]]
    growth = compute_growth(ages)

    def extrapolate(steps: Tensor, age: int) -> Tensor:
        return (steps * growth[age]).round().clamp(-max_step, max_step).long()

    for age, earlier in enumerate(maps):
        radius = SEARCH_RADIUS if age else max_step
        steps = make_offset_grid(radius, cells)
        cost = STEP_COST * steps.float().square().sum(-1).sqrt()
        if age == 0 and len(maps) > 1:  # a similar parked object matches one step, but not two
            cost = cost - SECOND_STEP_WEIGHT * score(
                maps[1], zero_shift, steps + extrapolate(steps, 0)
            )
        best = last + step + steps[(score(earlier, last + step, steps) - cost).argmax(1)]
        # Sub-voxel refinement: the score is triangular, with its peak between the samples.
        low, high, peak = score(earlier, best, cross).split([2, 2, 1], dim=1)
        fraction = (high - low) / (2 * (peak - torch.minimum(low, high))).clamp(min=1e-3)
        standing = score(earlier, zero_shift, cross[-1:])
        matches.append(torch.cat([best + fraction.clamp(-0.5, 0.5), peak, standing], 1)[:, None])
        last, step = best, extrapolate(best - last, age)
    found = torch.cat(matches, dim=1)
    classes = owners.new_zeros(roots.shape[0]).scatter(0, owners, present.classes)
    centres = sum_per_object(present.positions[:, :2], owners) / sizes
    return Tracks(
        owners, centres, classes, sizes[:, 0], found[..., :2], found[..., 2], found[..., 3]
    )
