"""Plausibility checks that need only poses, for data without semantic grids."""

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.checks.pose_errors import POSE_ERRORS, Poses, compute_ego_steps

MIN_DISTANCE = 5.0  # metres from the start; less may be a manoeuvre, or localisation noise
MIN_STEP_SECONDS = 0.45  # over shorter steps, localisation noise looks like speed
MAX_SPEED = 150.0  # metres per second, as are the next two
MAX_REVERSE_SPEED = 3.0
MAX_SIDEWAYS_SPEED = 1.0
MIN_FORWARD_FRACTION = 0.8  # of the distance, for a drive to count as forward


def describe_implausible_motion(times: NDArray[np.float64], poses: Poses) -> str | None:
    """Return the symptom and its likely cause, to follow "the ego" in a message, or None.

    Args:
        times: (N,) in seconds, ascending.
        poses: (N, 4, 4) `world_from_ego`, with x forward.
    """
    if len(times) < 3 or compute_max_distance(poses) < MIN_DISTANCE:
        return None
    stride = max(1, min(times.searchsorted(times[0] + MIN_STEP_SECONDS), (len(times) - 1) // 2))
    times, poses = times[::stride], poses[::stride]
    velocities = compute_ego_steps(poses) / np.diff(times)[:, None].clip(min=1e-6)
    speeds = np.linalg.norm(velocities, axis=1)
    # Use medians, which are robust to a jump in the localisation.
    if (speed := np.median(speeds)) > MAX_SPEED:
        return f"moves at {speed:.3g} m/s. Give world_from_ego in metres, and times in seconds."
    moving_velocities = velocities[speeds > MAX_SIDEWAYS_SPEED]
    if len(moving_velocities) < 2:
        return None
    is_forward = compute_forward_fraction(poses) >= MIN_FORWARD_FRACTION
    symptom = None if is_forward else _describe_direction(moving_velocities)
    if symptom is None and np.median(poses[:, 2, 2]) >= -0.5:
        return None
    corrections = [error.correct(poses) for error in POSE_ERRORS]
    fractions = np.array(list(map(compute_forward_fraction, corrections)))
    if symptom is None:
        symptom = "has its z axis down (the world frame must have z up too)"
        fractions *= [corrected[0, 2, 2] > 0.5 for corrected in corrections]
    if fractions.max() < MIN_FORWARD_FRACTION:
        return None
    error = POSE_ERRORS[np.argmax(fractions > fractions.max() - 0.01)]  # of ties, the most likely
    return f"{symptom}. Likely cause: {error.description}"


def compute_max_distance(poses: Poses) -> float:
    """Return the greatest distance from the first pose, in metres."""
    return np.linalg.norm(poses[:, :3, 3] - poses[0, :3, 3], axis=1).max()


def compute_forward_fraction(poses: Poses) -> float:
    """Return the fraction of the distance that is along the ego's x, from -1 to 1; 1 if parked."""
    steps = compute_ego_steps(poses)
    lengths = np.linalg.norm(steps, axis=1)
    if not lengths.any():
        return 1.0
    # The two longest steps count as the third, since they may be jumps in the localisation.
    weights = lengths.clip(max=np.sort(lengths[lengths > 0])[-3:][0])
    return np.average(steps[:, 0] / lengths.clip(min=1e-12), weights=weights)


def _describe_direction(velocities: NDArray[np.float64]) -> str | None:
    """Return how (N, 3) velocities in the ego frame differ from a wheeled vehicle's, if they do."""
    along_x, along_y, along_z = np.median(abs(velocities), axis=0)
    if np.hypot(along_y, along_z) > max(MAX_SIDEWAYS_SPEED, along_x):
        return "drives sideways" if along_y > along_z else "moves vertically"
    if (reverse_speed := -np.median(velocities[:, 0])) > MAX_REVERSE_SPEED:
        return f"drives backwards at {reverse_speed:.2g} m/s"
    return None
