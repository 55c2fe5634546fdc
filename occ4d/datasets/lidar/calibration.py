"""Inference of a log's `Mounting` from its motion and its first scans."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from occ4d.datasets.checks.pose_errors import compute_ego_steps
from occ4d.datasets.checks.pose_plausibility import compute_max_distance
from occ4d.datasets.lidar.log import Log
from occ4d.datasets.lidar.mounting import AXES, HEADROOM, Direction, Mounting, parse_direction
from occ4d.datasets.recordings.pose_formats import MIN_INFERENCE_DISTANCE
from occ4d.errors import Occ4dError

OPTIONS = dict(forward="--forward", up="--up", height="--sensor-height", extent="--vehicle-extent")
SAMPLE_COUNT, SAMPLE_SPACING = 10, 2.0  # the first scans that are this many metres apart
MIN_AGREEMENT = 0.5  # the length of the mean unit step, if three quarters of the way is forwards
SNAP_ANGLE = np.radians(10)  # a sensor ahead of the rear axle slips sideways in every turn

GROUND_RANGE = 2.0, 12.0  # metres from the sensor; nearer points may be the vehicle's
MAX_TILT = np.radians(25)  # between the ground's normal and `up`
PLANE_TOLERANCE, MIN_ON_PLANE, MAX_BELOW_PLANE = 0.08, 0.1, 0.1  # metres; fractions of the points

CELL_SIZE, SEARCH_RADIUS = 0.2, 6.0  # metres, of the bird's-eye map of near obstacles
MAX_EXTENT = 3.5, 1.8  # metres along x and y; what reaches further is a wall or another vehicle
MIN_BODY_HEIGHT, MIN_PERSISTENCE = 0.4, 0.6  # metres above the ground; fraction of the scans


def infer_mounting(log: Log, frames: NDArray, known: Mapping[str, Any]) -> Mounting:
    """Complete the `known` fields of a mounting from those `frames` of `log` that have poses."""
    if known.keys() >= OPTIONS.keys():
        return Mounting(**known)
    assert log.world_from_sensor is not None
    poses = log.world_from_sensor[frames]
    missing = [OPTIONS[key] for key in ("forward", "extent") if key not in known]
    if missing and compute_max_distance(poses) < MIN_INFERENCE_DISTANCE:
        raise Occ4dError(
            f"{log.name} moves less than {MIN_INFERENCE_DISTANCE:g} m, which shows neither its "
            f"direction nor which points are the vehicle's. Give {' and '.join(missing)}."
        )
    clouds = [cloud.points for cloud in log.iter_clouds(frames[_select_samples(poses)].tolist())]
    up = known.get("up", "z")
    forward = known.get("forward") or _infer_forward(poses, up, log.name)
    ground = None if known.keys() >= {"up", "height"} else _fit_ground(clouds, up)
    if ground is None and "height" not in known:
        raise Occ4dError(
            f"The scans of {log.name} show no ground below the sensor. Give --sensor-height, or "
            "--up if the sensor is tilted or upside down, as in --up=-z."
        )
    up, height = ground or (up, 0.0)
    mounting = Mounting(forward, known.get("height", height), up)
    return replace(mounting, extent=known.get("extent") or _infer_extent(clouds, mounting))


def _select_samples(poses: NDArray) -> NDArray[np.int64]:
    """Return the indices of the first scans that are far enough apart to differ."""
    if (max_distance := compute_max_distance(poses)) < MIN_INFERENCE_DISTANCE:
        return np.arange(min(len(poses), SAMPLE_COUNT))
    # By the distance from the last sample, since a standing vehicle's poses still jitter.
    spacing, samples = min(SAMPLE_SPACING, max_distance / SAMPLE_COUNT), [0]
    for index, position in enumerate(positions := poses[:, :3, 3]):
        if (
            len(samples) < SAMPLE_COUNT
            and np.linalg.norm(position - positions[samples[-1]]) > spacing
        ):
            samples.append(index)
    return np.array(samples)


def _infer_forward(poses: NDArray, up: Direction, name: str) -> Direction:
    """Return the mean direction of travel in the sensor's axes, by name if it is near an axis."""
    steps, normal = compute_ego_steps(poses), parse_direction("up", up)
    lengths = np.linalg.norm(steps, axis=1)
    weights = lengths.clip(max=np.quantile(lengths[lengths > 0], 0.9)) ** 2  # jumps and jitter
    mean = np.average(steps / lengths.clip(1e-12)[:, None], 0, weights)
    if abs(mean @ normal) > np.sqrt(0.5):
        raise Occ4dError(
            f"{name} moves along the sensor's up axis. If its poses are a camera's, add calib.txt "
            "with the line `Tr:`. Otherwise give --up and --forward."
        )
    mean -= (mean @ normal) * normal
    if (agreement := np.linalg.norm(mean)) < MIN_AGREEMENT:
        raise Occ4dError(f"{name} moves in no single direction of the sensor. Give --forward.")
    axis = max(AXES, key=lambda axis: AXES[axis] @ mean)
    is_near_axis = AXES[axis] @ mean / agreement > np.cos(SNAP_ANGLE)
    return axis if is_near_axis else ((mean / agreement).round(3) + 0.0).tolist()


def _fit_ground(clouds: Sequence[NDArray], up: Direction) -> tuple[list[float], float] | None:
    """Return the ground's median normal and the sensor's height, if most scans show the ground."""
    planes = [_fit_lowest_plane(points, parse_direction("up", up)) for points in clouds]
    if 2 * len(found := [plane for plane in planes if plane is not None]) <= len(planes):
        return None
    plane = np.median(found, axis=0)
    return (plane[:3].round(3) + 0.0).tolist(), round(float(plane[3]), 2)


def _fit_lowest_plane(points: NDArray, up: NDArray) -> NDArray | None:
    """Return the (4,) normal and offset of a level plane with little below it, by RANSAC."""
    ranges, rng = np.linalg.norm(points, axis=1), np.random.default_rng(0)
    points = points[(ranges > GROUND_RANGE[0]) & (ranges < GROUND_RANGE[1])].astype(float)
    if len(below := points[points @ up < 0]) < 3:
        return None
    points, (a, b, c) = rng.choice(points, 2000), rng.choice(below, (3, 400))
    normals = np.cross(b - a, c - a)
    normals *= (np.sign(normals @ up) / np.linalg.norm(normals, axis=1).clip(1e-9))[:, None]
    offsets = -(normals * a).sum(1)
    heights = normals @ points.T + offsets[:, None]
    support = (is_on_plane := abs(heights) < PLANE_TOLERANCE).mean(1)
    support *= (normals @ up > np.cos(MAX_TILT)) & (offsets > PLANE_TOLERANCE)
    support *= (heights < -4 * PLANE_TOLERANCE).mean(1) < MAX_BELOW_PLANE
    if support.max() < MIN_ON_PLANE:
        return None
    inliers = points[is_on_plane[support.argmax()]]
    normal = np.linalg.eigh(np.cov(inliers.T))[1][:, 0]
    normal *= np.sign(normal @ up)
    return np.append(normal, -normal @ inliers.mean(0))


def _infer_extent(clouds: Sequence[NDArray], mounting: Mounting) -> list[float]:
    """Return the extent of the near obstacles that stay in place while the vehicle moves."""
    edges = np.arange(-SEARCH_RADIUS, SEARCH_RADIUS + CELL_SIZE / 2, CELL_SIZE)
    maps = []
    for cloud in clouds:
        x, y, z = mounting.to_ego_points(cloud)[0].T
        is_high = (z > min(MIN_BODY_HEIGHT, mounting.height / 2)) & (z < mounting.height + HEADROOM)
        maps.append(np.histogram2d(x[is_high], y[is_high], (edges, edges))[0] > 0)
    is_persistent = np.mean(maps, axis=0) >= MIN_PERSISTENCE
    # Dilated, so that a wall whose returns have gaps is still one part.
    parts = ndimage.label(ndimage.binary_dilation(is_persistent, np.ones((3, 3))))[0]
    extent = np.zeros((2, 2))
    for box in ndimage.find_objects(parts * is_persistent):
        sides = np.array([(edges[span.stop], -edges[span.start]) for span in box])
        if (sides.max(1) <= MAX_EXTENT).all():
            extent = np.maximum(extent, sides + CELL_SIZE)  # for sparse returns at its edges
    return extent.ravel().round(2).tolist()
