"""Reject the scenes of a data set whose poses are clearly wrong, at a bounded cost."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.checks.issues import is_collecting_issues, report_issue
from occ4d.datasets.checks.pose_consistency import find_pose_error
from occ4d.datasets.checks.pose_errors import Poses
from occ4d.datasets.checks.pose_plausibility import (
    compute_forward_fraction,
    describe_implausible_motion,
)
from occ4d.datasets.labels.semantic import LabelFormat, read_labels
from occ4d.datasets.readers.occ3d import LabelledScene
from occ4d.structures import Layout

# A run checks scenes until one frame of each totals this many voxels: 104 scenes of Occ3D.
MAX_CHECKED_VOXELS = 2**26
CHECKED_SCENE_RANGE = (8, 256)


def check_poses_against_grids(
    scenes: Sequence[LabelledScene], layout: Layout, label_format: LabelFormat, period: float
) -> None:
    """Report each scene with a pose error. A run samples scenes; `occ4d check` reads them all."""
    is_exhaustive = is_collecting_issues()
    if not is_exhaustive:
        limit = np.clip(MAX_CHECKED_VOXELS // math.prod(layout.grid.shape), *CHECKED_SCENE_RANGE)
        scenes = select_scenes(scenes, int(limit))
    for scene in scenes:
        read_frame = partial(_read_frame, scene, layout, label_format)
        if error := find_pose_error(scene, read_frame, layout, period, not is_exhaustive):
            subject = f"{scene.pose_file} (scene {scene.name})"
            report_issue(
                subject,
                f"The poses in {subject} contradict the grids. Likely cause: {error.description}",
            )


def check_pose_plausibility(
    path: Path, name: str, times: NDArray[np.float64], poses: Poses
) -> None:
    """Report the scene `name` of the file `path` if no vehicle moves as its poses specify."""
    if problem := describe_implausible_motion(times, poses):
        subject = f"{path} (scene {name})"
        report_issue(subject, f"According to the poses in {subject}, the ego {problem}")


def select_scenes(scenes: Sequence[LabelledScene], limit: int) -> Sequence[LabelledScene]:
    """Return at most `limit` scenes: outliers in direction and in speed, and an even sample."""
    if len(scenes) <= limit:
        return scenes
    count = limit // 4
    by_direction = np.argsort([compute_forward_fraction(s.world_from_ego) for s in scenes])
    by_speed = np.argsort([_compute_mean_step(scene.world_from_ego) for scene in scenes])
    even_sample = np.linspace(0, len(scenes) - 1, count).astype(int)
    indices = {*by_direction[:count], *by_speed[:count], *by_speed[-count:], *even_sample}
    return [scenes[index] for index in sorted(indices)]


def _compute_mean_step(poses: Poses) -> float:
    return np.linalg.norm(np.diff(poses[:, :3, 3], axis=0), axis=1).sum() / max(len(poses) - 1, 1)


def _read_frame(
    scene: LabelledScene, layout: Layout, label_format: LabelFormat, frame: int
) -> NDArray[np.uint8]:
    return read_labels(scene.label_paths[frame], layout, label_format)
