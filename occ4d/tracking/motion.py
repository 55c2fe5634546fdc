"""Velocities from tracks, and moving objects as rigid bodies. Times are in frame periods."""

import torch
from torch import Tensor
from torch.nn import functional as F

from occ4d.geometry.constants import get_constant
from occ4d.geometry.grid import Grid
from occ4d.geometry.poses import invert, transform_points
from occ4d.geometry.warp import to_voxel_pose
from occ4d.structures import UNKNOWN_LABEL
from occ4d.tracking.objects import Objects, rotate, sum_by_owner, to_direction, unrotate
from occ4d.tracking.tracks import Tracks

DEFAULT_PERIOD = 0.5  # seconds; has little effect, since a single frame shows no motion
# An object moves if its travel exceeds these cells: a constant, per unit of match error, and per
# cell of deviation from a constant velocity. Flicker fails the last two.
MIN_TRAVEL, TRAVEL_PER_ERROR, TRAVEL_PER_DEVIATION = 1.0, 5.0, 3.0
MIN_GAIN = 0.1  # of its mean score over that of standing still
MIN_FREE_FRACTION = 0.5  # of an object's voxels in an earlier frame, to confirm its motion
SMALL_AREA = 12.0  # cells; the centroid of a smaller object is too noisy for a single step


def count_periods(times: Tensor, history: int) -> Tensor:
    """Convert (H + F,) seconds from the present to multiples of the history's mean period."""
    # A frame that pads the start of a drive repeats the time of the next.
    steps = (times[1:history] > times[: history - 1]).sum()
    return times / (-times[0] / steps.clamp(min=1)).masked_fill(steps == 0, DEFAULT_PERIOD)


def compute_mean_velocities(tracks: Tracks, ages: Tensor) -> Tensor:
    """Return the (K, T, 2) mean velocities since each earlier frame of (T,) `ages`.

    Where a track ends, its last velocity is repeated. An object without a track has none.
    """
    velocities = -tracks.shifts / ages.clamp(min=1e-3)[:, None]
    is_valid = tracks.is_tracked * (ages > 0) > 0
    filled = [0 * velocities[:, 0]]
    for frame in range(ages.shape[0]):
        filled.append(torch.where(is_valid[:, frame, None], velocities[:, frame], filled[-1]))
    return torch.stack(filled[1:], dim=1)


def estimate_velocities(objects: Objects, tracks: Tracks, standing: Tensor, ages: Tensor) -> Tensor:
    """Return the (K, 2) present velocities, which are exactly zero for objects that stand.

    Args:
        standing: (K, T) the scores of the objects standing still.
    """
    means = compute_mean_velocities(tracks, ages)
    last, middle, first = (means[:, min(frame, ages.shape[0] - 1)] for frame in range(3))
    # The last step's velocity is half a period old. The longer means give the change since.
    heading = F.normalize(middle, dim=-1)
    velocities = last + heading * (heading * (middle - first)).sum(-1, keepdim=True)
    velocities = torch.where(objects.areas[:, None] < SMALL_AREA, means[:, -1], velocities)

    weights = tracks.is_tracked
    span = (weights * ages).amax(1)
    weights = weights / weights.sum(1, keepdim=True).clamp(min=1)
    error = 1 - (weights * tracks.scores).sum(1).clamp(max=1)
    deviation = (weights * (means - last[:, None]).norm(dim=-1)).sum(1)
    travel = torch.maximum(span.clamp(max=2) * last.norm(dim=-1), span * means[:, -1].norm(dim=-1))
    is_moving = travel > MIN_TRAVEL + TRAVEL_PER_ERROR * error + TRAVEL_PER_DEVIATION * deviation
    is_moving &= (weights * (tracks.scores - standing)).sum(1) > MIN_GAIN
    return velocities * is_moving[:, None]


def confirm_motion(
    objects: Objects, frames: Tensor, present_from_frames: Tensor, grid: Grid, free: int
) -> Tensor:
    """Return the (K,) mask of the objects whose motion (T, X, Y, Z) earlier `frames` can support.

    A sensor shows other parts of a parked object as the ego passes it, which looks like motion.
    So where its voxels were unknown, one frame must also have observed most of them to be free.
    """
    poses = to_voxel_pose(invert(present_from_frames), grid)[:, None]
    cells = transform_points(poses, objects.voxels.float()).round().long()
    clamped = cells.clamp(min=0).minimum(get_constant(grid.shape, cells) - 1)
    x, y, z = clamped.unbind(-1)
    labels = frames.flatten(1).gather(1, (x * grid.shape[1] + y) * grid.shape[2] + z).T
    is_inside, owners = (cells == clamped).all(-1).T, objects.voxel_owners
    free_counts, unknown_counts, sizes = (
        sum_by_owner(flags.float(), owners, objects.areas.shape[0]).amax(1)
        for flags in (
            (labels == free) & is_inside,
            (labels == UNKNOWN_LABEL) & is_inside,
            labels >= 0,
        )
    )
    return (unknown_counts == 0) | (free_counts > MIN_FREE_FRACTION * sizes)


def move_voxels(objects: Objects, rows: Tensor, shifts: Tensor, turns: Tensor) -> Tensor:
    """Return the (M, 3) positions of `objects.voxels[rows]` after (M, 2) shifts and (M,) turns."""
    voxels, centres = objects.voxels[rows].float(), objects.centres[objects.voxel_owners[rows]]
    turned = rotate(voxels[:, :2] - centres, to_direction(turns))
    return torch.cat([centres + turned + shifts, voxels[:, 2:]], dim=1)


def draw_objects(
    labels: Tensor,
    present: Tensor,
    objects: Objects,
    is_drawn: Tensor,
    motions: Tensor,
    present_from_future: Tensor,
    grid: Grid,
    margin: float,
) -> Tensor:
    """Return a future frame's (X, Y, Z) `labels` with the objects of the `present` labels added.

    Each future voxel takes the label of an object's voxel that it falls in, so a turn leaves no
    holes.

    Args:
        is_drawn: (K,) selects the objects.
        motions: (K, 3) their shifts along the present x and y, and their turns in radians.
        margin: voxels by which the objects grow on each side, below 0.5.
    """
    rows = is_drawn[objects.voxel_owners].nonzero()[:, 0]
    shifts, turns = motions[objects.voxel_owners[rows]].split([2, 1], dim=1)
    future_from_present = to_voxel_pose(invert(present_from_future), grid)
    positions = transform_points(
        future_from_present, move_voxels(objects, rows, shifts, turns[:, 0])
    )
    x, y, z = positions[:, None].unbind(-1)
    corners = get_constant([(0, 0, 1, 1), (0, 1, 0, 1)], positions)
    cells = torch.stack(
        [x.floor() + corners[0], y.floor() + corners[1], z.round() + 0 * corners[0]], -1
    )
    direction = rotate(to_direction(turns), F.normalize(future_from_present[:2, 0], dim=0))
    local = unrotate(cells[..., :2] - positions[:, None, :2], direction)
    is_hit = (local.abs() < 0.5 + margin).all(-1)
    is_hit &= ((cells >= 0) & (cells < get_constant(grid.shape, cells))).all(-1)
    source, corner = is_hit.nonzero().unbind(1)
    x, y, z = cells[source, corner].long().unbind(1)
    indices = (x * grid.shape[1] + y) * grid.shape[2] + z
    classes = present[objects.voxels[rows[source]].unbind(1)]
    # Where objects overlap, the lowest label wins on every device.
    drawn = (
        labels.flatten().int().scatter_reduce(0, indices, classes.int(), "amin", include_self=False)
    )
    return drawn.to(labels.dtype).view(grid.shape)
