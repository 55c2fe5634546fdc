"""Contact and distance between a moving rectangle and moving points, in continuous time.

In the rectangle's frame a point's path is nearly straight over a small turn, so each test is one
of a line segment against an axis-aligned rectangle. No time is sampled, so no speed can skip one.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from occ4d.apis.queries.columns import Columns
from occ4d.ops import cpu

MAX_TURN = 0.05  # radians in one step
MAX_STEP_COUNT = math.ceil(math.pi / MAX_TURN)  # between two waypoints


class Obstacles(NamedTuple):
    """N columns in G groups, group by group. Each group moves at a constant velocity.

    Attributes:
        positions: (N, 2) extrapolated to time 0, in metres in the present frame.
        probabilities: (N,).
        sizes: (G,) column counts.
        velocities: (G, 2) in m/s.
        periods: (G, 2) the first and last time at which a group exists.
        margins: (G,) the distance from a column's centre at which contact begins.
        is_unknown: (G,) whether a group is unknown space.
    """

    positions: NDArray[np.float64]
    probabilities: NDArray[np.float64]
    sizes: NDArray[np.int64]
    velocities: NDArray[np.float64]
    periods: NDArray[np.float64]
    margins: NDArray[np.float64]
    is_unknown: NDArray[np.bool_]

    @classmethod
    def from_columns(
        cls,
        columns: Columns,
        period: tuple[float, float],
        margins: Any,
        velocities: Any = 0.0,
        time: float = 0.0,
        is_unknown: bool = False,
    ) -> "Obstacles":
        """Columns that are at their positions at `time`. Scalars apply to every group."""
        count = len(columns.sizes)
        velocities = np.full((count, 2), velocities)
        return cls(
            columns.positions - time * velocities.repeat(columns.sizes, axis=0),
            columns.probabilities,
            columns.sizes,
            velocities,
            np.full((count, 2), period),
            np.full(count, margins),
            np.full(count, is_unknown),
        )


def sweep_paths(
    paths: NDArray, times: NDArray, box: NDArray, obstacles: Obstacles, min_probability: float
) -> NDArray[np.float64]:
    """Return (4, K): risk, first contact time, first unknown time, and distance to a centre.

    Args:
        paths: (K, T, 3) x, y and unwrapped yaw.
        times: (T,) rising from 0.
        box: (2, 3) the vehicle's lowest and highest corner.
        min_probability: from which a column counts for the contact time and the distance.
    """
    # Split the paths wherever a group starts or ends. A group that exists for an instant gets a
    # span of zero length.
    starts, ends = obstacles.periods.T
    instants = np.union1d(starts[starts == ends], 0.0)
    knots = np.sort(np.concatenate([np.union1d(times, obstacles.periods), instants]))
    knots = knots[(knots >= 0) & (knots <= times[-1])]
    first, last = knots[:-1, None], knots[1:, None]
    is_active = (starts <= first) & (last <= ends)
    is_active &= (first < last) | (starts == ends) | (last == 0)

    indices = np.interp(knots, times, np.arange(len(times)))
    previous = indices.astype(int)
    steps = np.diff(paths, axis=1, append=paths[:, -1:])[:, previous]
    poses = paths[:, previous] + steps * (indices - previous)[:, None]
    # A vehicle that turns between two waypoints leaves their chord by the sagitta of an arc.
    sagittas = np.hypot(steps[..., 0], steps[..., 1]) * np.tan(np.abs(steps[..., 2]) / 4) / 2

    results = np.empty((4, len(paths)))
    _sweep_paths(
        *map(np.ascontiguousarray, (poses, sagittas, knots, box[:, :2], is_active.nonzero()[1])),
        np.append(0, is_active.sum(1).cumsum()),
        *obstacles[:2],
        np.append(0, obstacles.sizes.cumsum()),
        obstacles.velocities,
        obstacles.margins,
        obstacles.is_unknown,
        min_probability,
        results,
    )
    return results


@cpu.kernel
def _sweep_paths(
    poses: Any,
    sagittas: Any,
    knots: Any,
    box: Any,
    active_groups: Any,
    span_offsets: Any,
    positions: Any,
    probabilities: Any,
    offsets: Any,
    velocities: Any,
    margins: Any,
    is_unknown: Any,
    min_probability: float,
    results: Any,
) -> None:
    circles = _compute_bounds(positions, probabilities, offsets)
    centre = (box[0, 0] + box[1, 0]) / 2, (box[0, 1] + box[1, 1]) / 2
    half_size = box[1, 0] - centre[0], box[1, 1] - centre[1]
    box_radius = math.hypot(abs(centre[0]) + half_size[0], abs(centre[1]) + half_size[1])
    for path in prange(len(poses)):
        risk, contact_time, unknown_time, distance = 0.0, np.inf, np.inf, np.inf
        states = np.empty((MAX_STEP_COUNT + 1, 5))
        for span in range(len(knots) - 1):
            step_count = _interpolate_states(poses[path], knots, span, states)
            turn = abs(poses[path, span + 1, 2] - poses[path, span, 2]) / step_count
            start_time, duration = knots[span], knots[span + 1] - knots[span]
            ego_dx, ego_dy = (
                states[step_count, 0] - states[0, 0],
                states[step_count, 1] - states[0, 1],
            )
            for index in range(span_offsets[span], span_offsets[span + 1]):
                group = active_groups[index]
                x, y, radius = circles[group, 0], circles[group, 1], circles[group, 2]
                is_blocking = circles[group, 3] >= min_probability and contact_time >= start_time
                if is_unknown[group]:
                    if unknown_time < start_time:
                        continue
                elif not is_blocking and circles[group, 3] <= risk:
                    continue
                velocity = velocities[group, 0], velocities[group, 1]
                dx, dy = velocity[0] * duration - ego_dx, velocity[1] * duration - ego_dy
                travel = abs(dx) + abs(dy)
                curvature_error = turn * (travel / step_count + box_radius * turn) / 4
                margin = margins[group] + sagittas[path, span] + curvature_error
                # The corners of the enlarged rectangle are √2 margins from the vehicle's.
                max_distance = 1.42 * margin
                if is_blocking and contact_time == np.inf and not is_unknown[group]:
                    max_distance = max(max_distance, distance)
                a = (
                    x + velocity[0] * start_time - states[0, 0],
                    y + velocity[1] * start_time - states[0, 1],
                )
                squared = _bound_distance(a, (a[0] + dx, a[1] + dy), (0.0, 0.0))
                if squared > (max_distance + radius + box_radius) ** 2:
                    continue
                for step in range(step_count):
                    a = _to_box_frame(x, y, velocity, states, step, centre)
                    b = _to_box_frame(x, y, velocity, states, step + 1, centre)
                    if _bound_distance(a, b, half_size) > (max_distance + radius) ** 2:
                        continue
                    for n in range(offsets[group], offsets[group + 1]):
                        point_x, point_y = positions[n, 0], positions[n, 1]
                        a = _to_box_frame(point_x, point_y, velocity, states, step, centre)
                        b = _to_box_frame(point_x, point_y, velocity, states, step + 1, centre)
                        if _bound_distance(a, b, half_size) > max_distance**2:
                            continue
                        entry = _compute_entry(a, b, half_size[0] + margin, half_size[1] + margin)
                        time = states[step, 4] + entry * duration / step_count
                        if is_unknown[group]:
                            unknown_time = min(unknown_time, time) if entry <= 1 else unknown_time
                        elif entry <= 1:
                            risk = max(risk, probabilities[n])
                            if probabilities[n] >= min_probability:
                                contact_time = min(contact_time, time)
                        elif probabilities[n] >= min_probability:
                            distance = min(distance, _compute_distance(a, b, half_size))
                            max_distance = max(1.42 * margin, min(max_distance, distance))
        results[0, path], results[1, path] = risk, contact_time
        results[2, path], results[3, path] = unknown_time, distance


@cpu.helper
def _compute_bounds(positions: Any, probabilities: Any, offsets: Any) -> Any:
    """Return (G, 4): the x, y and radius of a circle around each group, and its top probability."""
    bounds = np.empty((len(offsets) - 1, 4))
    for group in range(len(bounds)):
        rows = slice(offsets[group], offsets[group + 1])
        x, y = positions[rows, 0], positions[rows, 1]
        bounds[group, 0], bounds[group, 1] = (x.min() + x.max()) / 2, (y.min() + y.max()) / 2
        bounds[group, 2] = math.hypot(x.max() - x.min(), y.max() - y.min()) / 2
        bounds[group, 3] = probabilities[rows].max()
    return bounds


@cpu.helper
def _interpolate_states(poses: Any, knots: Any, span: int, states: Any) -> int:
    """Fill `states` with x, y, the yaw's cosine and sine, and the time. Return the step count."""
    change = poses[span + 1] - poses[span]
    step_count = min(int(abs(change[2]) / MAX_TURN) + 1, MAX_STEP_COUNT)
    for step in range(step_count + 1):
        fraction = step / step_count
        yaw = poses[span, 2] + fraction * change[2]
        states[step, 0] = poses[span, 0] + fraction * change[0]
        states[step, 1] = poses[span, 1] + fraction * change[1]
        states[step, 2], states[step, 3] = math.cos(yaw), math.sin(yaw)
        states[step, 4] = knots[span] + fraction * (knots[span + 1] - knots[span])
    return step_count


@cpu.inlined
def _to_box_frame(x: float, y: float, velocity: Any, states: Any, row: int, centre: Any) -> Any:
    cos, sin, time = states[row, 2], states[row, 3], states[row, 4]
    dx, dy = x + velocity[0] * time - states[row, 0], y + velocity[1] * time - states[row, 1]
    return cos * dx + sin * dy - centre[0], cos * dy - sin * dx - centre[1]


@cpu.inlined
def _bound_distance(a: Any, b: Any, half_size: Any) -> float:
    """Return the squared distance from the bounding box of segment a-b to the rectangle."""
    x = max(abs(a[0] + b[0]) / 2 - abs(a[0] - b[0]) / 2 - half_size[0], 0.0)
    y = max(abs(a[1] + b[1]) / 2 - abs(a[1] - b[1]) / 2 - half_size[1], 0.0)
    return x * x + y * y


@cpu.helper
def _compute_entry(a: Any, b: Any, half_length: float, half_width: float) -> float:
    """Return the fraction of segment a-b at which it enters the rectangle, or 2 if it does not."""
    entry, leaving = 0.0, 1.0
    for start, change, half in (a[0], b[0] - a[0], half_length), (a[1], b[1] - a[1], half_width):
        if abs(change) > 1e-12:
            middle, spread = -start / change, half / abs(change)
            entry, leaving = max(entry, middle - spread), min(leaving, middle + spread)
        elif abs(start) > half:
            return 2.0
    return entry if entry <= leaving else 2.0


@cpu.helper
def _compute_distance(a: Any, b: Any, half_size: Any) -> float:
    """Return the distance between segment a-b and a rectangle that it does not enter."""
    half_length, half_width = half_size
    squared = np.inf
    for x, y in a, b:
        squared = min(squared, max(abs(x) - half_length, 0) ** 2 + max(abs(y) - half_width, 0) ** 2)
    # Otherwise the nearest point is the projection of the corner that faces the segment's line.
    dx, dy = b[0] - a[0], b[1] - a[1]
    side = a[1] * dx - a[0] * dy
    x = math.copysign(half_length, -dy * side) - a[0]
    y = math.copysign(half_width, dx * side) - a[1]
    if 0 < x * dx + y * dy < dx * dx + dy * dy:
        squared = min(squared, (y * dx - x * dy) ** 2 / (dx * dx + dy * dy))
    return math.sqrt(squared)
