"""Test whether a scene's poses match its grids better than any correction in `POSE_ERRORS`.

Occupied voxels of one frame are warped into a later frame, and match if they have the same label
there. Two sets of poses are compared on the voxels that match under exactly one of them (a sign
test), so label noise and featureless ground count for neither.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.checks.pose_errors import POSE_ERRORS, PoseError
from occ4d.datasets.readers.scenes import Scene
from occ4d.errors import Occ4dError
from occ4d.geometry.grid import Grid
from occ4d.structures import UNKNOWN_LABEL, Layout

PAIR_COUNT = 7  # per scene
VOXEL_COUNT = 2048  # per pair
PAIR_SECONDS = (0.45, 4.0)  # least and greatest time between the frames of a pair
PAIR_DISTANCE_VOXELS = 8  # within `PAIR_SECONDS`, the ego travels this far between them
MIN_WIN_RATIO = 2.0  # voxels that only a correction matches, per voxel that only a baseline does
MIN_Z_SCORE = 3.0  # of the sign test, in each pair that counts

ReadFrame = Callable[[int], NDArray[np.uint8]]  # frame index → (X, Y, Z) labels


def find_pose_error(
    scene: Scene, read_frame: ReadFrame, layout: Layout, period: float, exit_early: bool = False
) -> PoseError | None:
    """Return the error whose correction clearly wins in most frame pairs, and in at least two.

    Args:
        period: between frames, in seconds.
        exit_early: return None after the first pair if no correction is ahead in it.
    """
    pairs = select_frame_pairs(scene, layout.grid, period)
    pair_matches = []
    for pair in pairs:
        # A missing or corrupt file is reported by the code that loads it for a window.
        with suppress(Occ4dError):
            source, target = map(read_frame, pair)
            poses = scene.world_from_ego[pair]
            pair_matches.append(matches := match_voxels(source, target, poses, layout))
            if exit_early and len(pair_matches) == 1 and not _find_winners(matches, 1, 0).any():
                return None
    win_counts = np.sum([_find_winners(m, MIN_WIN_RATIO, MIN_Z_SCORE) for m in pair_matches], 0)
    is_winner = (win_counts >= 2) & (2 * win_counts > len(pair_matches))
    if not is_winner.any():
        return None
    match_counts = np.hstack(pair_matches).sum(1)
    gains = np.where(is_winner, match_counts[2:] - match_counts[:2].max(), 0)
    return POSE_ERRORS[np.argmax(gains >= 0.9 * gains.max())]  # of near ties, the most likely


def select_frame_pairs(scene: Scene, grid: Grid, period: float) -> NDArray[np.int64]:
    """Return (P, 2) frame indices, spread over the part of the scene in which the ego moves."""
    if len(scene.times) < 2:
        return np.zeros((0, 2), np.int64)
    steps = np.linalg.norm(np.diff(scene.world_from_ego[:, :3, 3], axis=0), axis=1)
    distances, frames = np.append(0, steps.cumsum()), np.arange(len(scene.times))
    pair_distance = min(PAIR_DISTANCE_VOXELS * grid.voxel_size, min(grid.extent[:2]) / 4)
    min_offset, max_offset = np.ceil(np.divide(PAIR_SECONDS, period)).astype(int)
    offsets = (distances.searchsorted(distances + pair_distance) - frames).clip(
        min_offset, max_offset
    )
    offsets = np.minimum(offsets, scene.count_contiguous_frames(period)[:, 1])
    # Clipped, or one jump in the localisation would attract every pair.
    weights = (steps.clip(max=grid.voxel_size) * (offsets[:-1] > 0)).cumsum()
    if not weights[-1]:
        weights = (offsets[:-1] > 0).cumsum()  # the ego may still turn on the spot
    starts = np.unique(
        weights.searchsorted((np.arange(PAIR_COUNT) + 0.5) / PAIR_COUNT * weights[-1])
    )
    starts = np.roll(starts[offsets[starts] > 0], -(len(starts) // 2))  # the middle pair first
    return np.column_stack([starts, starts + offsets[starts]])


def match_voxels(
    source: NDArray[np.uint8], target: NDArray[np.uint8], poses: NDArray[np.float64], layout: Layout
) -> NDArray[np.bool_]:
    """Return (2 + E, V) matches of sampled voxels under no motion, `poses` and each correction.

    Args:
        source, target: (X, Y, Z) labels, each in its ego frame.
        poses: (2, 4, 4) `world_from_ego` of the two.
    """
    grid = layout.grid
    voxels = np.flatnonzero(source < layout.free)  # neither free nor unknown
    voxels = np.random.default_rng(0).choice(voxels, min(VOXEL_COUNT, len(voxels)), replace=False)
    candidates = np.stack([poses[[0, 0]], poses, *(e.correct(poses) for e in POSE_ERRORS)])
    target_from_source = np.linalg.inv(candidates[:, 1]) @ candidates[:, 0]
    points = target_from_source[:, :3, :3] @ grid.compute_voxel_centres(voxels).T
    points += target_from_source[:, :3, 3:] - np.reshape(grid.origin, (3, 1))
    x, y, z = (
        np.floor(points / grid.voxel_size).clip(-2, max(grid.shape) + 1).astype(int).swapaxes(0, 1)
    )
    size_x, size_y, size_z = grid.shape
    is_inside = (x >= 0) & (x < size_x) & (y >= 0) & (y < size_y) & (z >= -1) & (z <= size_z)
    columns = np.where(is_inside, x * size_y + y, 0) * size_z
    # One voxel of vertical tolerance: real poses misplace the ground (nuScenes' have no height).
    labels = np.stack([target.take(columns + (z + dz).clip(0, size_z - 1)) for dz in (-1, 0, 1)])
    matches = (labels == source.take(voxels)).any(0)
    # Where the target has no evidence, every candidate gets the outcome of no motion. Otherwise
    # the candidate with the shortest step would win by its larger overlap.
    return np.where(is_inside & (labels[1] != UNKNOWN_LABEL), matches, matches[0])


def _find_winners(matches: NDArray[np.bool_], ratio: float, z_score: float) -> NDArray[np.bool_]:
    """Return (E,) whether each correction beats both baselines: the input poses and no motion.

    No motion is a baseline because whatever moves with the ego (its roof, LiDAR rings, a convoy)
    favours any correction that shortens the step.
    """
    baselines, corrections = matches[:2, None], matches[2:]
    wins, losses = (corrections & ~baselines).sum(-1), (baselines & ~corrections).sum(-1)
    return ((wins > ratio * losses) & (wins - losses > z_score * np.sqrt(wins + losses))).all(0)
