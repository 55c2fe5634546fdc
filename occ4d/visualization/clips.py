"""Conversion of an occupancy or instance sample to a clip: frames of labels, with paths.

A clip uses only ego frames (x forward, y left, z up), so views need just one convention.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.labels.colours import HUE_COUNT, get_colour
from occ4d.datasets.readers.occ3d_classes import LIDAR
from occ4d.errors import Occ4dError
from occ4d.geometry.grid import Grid
from occ4d.instances import Instances
from occ4d.structures import UNKNOWN_LABEL, InstanceSample, OccupancySample
from occ4d.visualization import ego

Labels = NDArray[np.uint8]
Colour = tuple[int, ...]
Sample = OccupancySample | InstanceSample

WHITE = (255, 255, 255)
OUTCOMES = {
    "hit": (215, 215, 215),
    "wrong class": (255, 190, 0),
    "missed": (0, 114, 230),
    "false": (230, 45, 45),
}
PATHS = {"true path": WHITE, "predicted path": (255, 200, 0), "candidate path": (90, 235, 255)}
PATH_POINTS = 200
MIN_PATH_PROBABILITY = 0.05  # less likely candidate paths are not drawn
EGO_FROM_LIDAR = np.array([[0, 1, 0, LIDAR[0]], [-1, 0, 0, LIDAR[1]], [0, 0, 1, LIDAR[2]]])


@dataclass(frozen=True)
class Trajectory:
    """A path of (N, 3) points in metres. `weight` scales its line width."""

    points: NDArray
    colour: Colour
    weight: float = 1.0
    label: str = ""


@dataclass(frozen=True)
class Frame:
    """(X, Y, Z) labels at `time` seconds from the present, and the paths that lie ahead."""

    time: float
    labels: Labels
    trajectories: Sequence[Trajectory] = ()


@dataclass(frozen=True)
class Clip:
    """Frames on one grid.

    Attributes:
        palette: each label's RGB. The last label is free space.
        classes: the other labels' names, unless they are identities.
        rows: whichever of `past`, `forecast` and `truth` exist, or else `errors`. With a forecast,
            `truth` has only the frames at the forecast's times.
        has_instances: whether all frames are in the present ego frame, and labels are identities.
    """

    grid: Grid
    palette: Sequence[Colour]
    classes: Sequence[str]
    legend: Mapping[str, Colour]
    rows: Mapping[str, Sequence[Frame]]
    observed: Mapping[float, NDArray[np.bool_]]  # time → mask of the evaluated voxels, if any
    has_instances: bool = False

    def build_error_clip(self) -> "Clip":
        """Return a clip whose labels are each voxel's outcome, in the order of `OUTCOMES`."""
        if not {"forecast", "truth"} <= self.rows.keys():
            raise Occ4dError(
                "An error map needs a forecast and its true future. Give a saved forecast with "
                "--data-root, or choose another view."
            )
        forecasts = {frame.time: frame for frame in self.rows["forecast"]}
        free, frames = len(self.palette) - 1, []
        for truth in self.rows["truth"]:
            forecast = forecasts[truth.time]
            actual, predicted = truth.labels != free, forecast.labels != free
            outcomes = np.full(actual.shape, len(OUTCOMES), np.uint8)
            wrong = (truth.labels != forecast.labels) & (not self.has_instances)
            for label, mask in enumerate((actual, wrong, actual & ~predicted, predicted & ~actual)):
                outcomes[mask] = label
            if truth.time in self.observed:
                outcomes[~self.observed[truth.time]] = len(OUTCOMES)
            frames.append(Frame(truth.time, outcomes))
        legend = {k: v for k, v in OUTCOMES.items() if k != "wrong class" or not self.has_instances}
        labels = dict[str, Any](palette=[*OUTCOMES.values(), WHITE], classes=list(OUTCOMES))
        return replace(self, **labels, legend=legend, rows=dict(errors=frames))


def to_ego(points: NDArray, meta: Mapping[str, Any]) -> NDArray:
    """Convert an instance forecast's (..., 3) points, on nuScenes in the LiDAR frame, to ego."""
    if meta.get("ego_frame"):
        return points
    return points @ EGO_FROM_LIDAR[:, :3].T + EGO_FROM_LIDAR[:, 3]


def build_clip(sample: Sample, meta: Mapping[str, Any]) -> Clip:
    """Build a sample's clip. `meta` is a data set's `metainfo`, with an optional `trajectory`."""
    clip = (_build_instance_clip if isinstance(sample, InstanceSample) else _build_semantic_clip)(
        sample, meta
    )
    if not (rows := {name: frames for name, frames in clip.rows.items() if frames}):
        raise Occ4dError("The sample contains neither labels nor a forecast. Give one with either.")
    return replace(clip, rows=rows)


def _build_semantic_clip(sample: OccupancySample, meta: Mapping[str, Any]) -> Clip:
    data, period = dict(sample.cpu().numpy().items()), meta["frame_period"]
    past, forecast, truth = (data.get(key, ()) for key in ("gt_past", "pred_future", "gt_future"))
    masks = [labels != UNKNOWN_LABEL for labels in truth]
    masks = np.logical_and(masks, data.get("gt_observed", True))
    free = len(meta["classes"]) - 1  # unknown voxels are not drawn
    past, forecast, truth = (np.minimum(grids, free) for grids in (past, forecast, truth))
    times = data.get("pred_times", period * np.arange(1, 1 + len(forecast))).tolist()
    true_poses = data.get("gt_poses", np.empty((0, 4, 4)))
    steps = np.arange(1, 1 + max(len(truth), len(true_poses)))
    true_times = data.get("gt_times", period * steps).tolist()
    if times:  # align each ground-truth time with the nearest forecast time
        nearest = [
            min(times, key=lambda forecast_time: abs(forecast_time - time)) for time in true_times
        ]
        true_times = np.where(np.isclose(nearest, true_times, 0, period / 4), nearest, true_times)

    true_paths = [_build_trajectory("true path", true_poses, true_times)] if len(true_poses) else []
    candidates = zip(
        data.get("pred_path_probabilities", ()), data.get("pred_paths", ()), strict=True
    )
    paths = [
        _build_trajectory(
            "candidate path",
            poses,
            times,
            weight=0.3 + 0.7 * probability,
            label=f"{probability:.0%}",
        )
        for probability, poses in sorted(candidates, key=lambda pair: pair[0])
        if probability >= MIN_PATH_PROBABILITY
    ]
    paths += true_paths
    frame_poses = true_poses  # the poses that define the forecast's ego frames
    if "pred_poses" in data:
        paths.append(_build_trajectory("predicted path", data["pred_poses"], times, weight=0.4))
        frame_poses = true_poses if meta.get("trajectory") == "true" else data["pred_poses"]

    def build_frames(grids: Any, times: Any, poses: Any, paths: list) -> list[Frame]:
        return [
            Frame(
                time,
                labels,
                _trim_trajectories(paths, time, poses[step]) if step < len(poses) else (),
            )
            for step, (time, labels) in enumerate(zip(times, grids, strict=False))
        ]

    truths = build_frames(truth, true_times, true_poses, true_paths)
    rows = dict(
        past=[
            Frame(step * period, labels, () if step else _trim_trajectories(paths, 0, np.eye(4)))
            for step, labels in enumerate(past, start=1 - len(past))
        ],
        forecast=build_frames(forecast, times, frame_poses, paths),
        truth=[frame for frame in truths if not times or frame.time in times],
    )
    names = [name.replace("_", " ") for name in meta["classes"][:-1]]
    dataset_palette = meta.get("palette", ())[:-1]
    palette = [
        tuple(dataset_palette[n]) if n < len(dataset_palette) else get_colour(n)
        for n in range(len(names))
    ]
    shown = [frame for row in rows.values() for frame in row]
    present_labels = {
        n for frame in shown for n in np.unique(frame.labels[frame.labels < len(names)])
    }
    drawn = {trajectory.colour for frame in shown for trajectory in frame.trajectories}
    legend = {names[n]: palette[n] for n in sorted(present_labels)}
    legend |= {name: colour for name, colour in PATHS.items() if colour in drawn}
    observed = dict(zip(true_times, masks, strict=False))
    return Clip(Grid(**meta["grid"]), [*palette, WHITE], names, legend, rows, observed)


def _build_trajectory(
    name: str, poses: NDArray, times: Any, **style: Any
) -> tuple[NDArray, Trajectory]:
    """Return the times and the trajectory of (F, 4, 4) future poses, starting at the present."""
    points = np.vstack([np.zeros(3), poses[:, :3, 3]])
    return np.append(0, times[: len(poses)]), Trajectory(points, PATHS[name], **style)


def _trim_trajectories(
    paths: list[tuple[NDArray, Trajectory]], time: float, pose: NDArray
) -> list[Trajectory]:
    """Return the parts of the paths after `time` and outside the car, in the frame of `pose`."""
    trajectories = []
    for times, trajectory in paths:
        if time < times[-1]:
            sample_times = np.linspace(time, times[-1], PATH_POINTS)
            points = np.stack(
                [np.interp(sample_times, times, axis) for axis in trajectory.points.T], -1
            )
            points = (points - pose[:3, 3]) @ pose[:3, :3]
            under = np.flatnonzero(ego.GRID.contains(points * (1, 1, 0)))
            trajectories.append(replace(trajectory, points=points[under.max(initial=-1) + 1 :]))
    return trajectories


def _build_instance_clip(sample: InstanceSample, meta: Mapping[str, Any]) -> Clip:
    parts, full_grid = get_instance_rows(sample, meta), Grid(**meta["grid"])
    size, corners = full_grid.voxel_size, np.add(full_grid.origin, [(0, 0, 0), full_grid.extent])
    back, right, bottom = to_ego(corners, meta).min(0)
    # Crop the empty layers, but keep those of the ego, for its shadow.
    car = (
        ((np.array([0, ego.GRID.extent[2]]) - bottom) / size)
        .clip(0, full_grid.shape[2] - 1)
        .astype(int)
    )
    used = np.concatenate(
        [car, *(part.masks.voxels % full_grid.shape[2] for part in parts.values())]
    )
    low, layers = used.min(), np.ptp(used) + 1
    quarter_turns = 0 if meta.get("ego_frame") else -1

    def build_frame(instances: Instances, step: int) -> Frame:
        labels, trajectories = np.full((*full_grid.shape[:2], layers), HUE_COUNT, np.uint8), []
        for n, identity in enumerate(instances.ids.tolist()):
            x, y, z = np.unravel_index(instances.masks.get_voxels(n, step), full_grid.shape)
            labels[x, y, z - low] = identity % HUE_COUNT
            if len(x):
                path = instances.centres[n, step:]
                path = to_ego(path[np.isfinite(path).all(1)], meta)
                trajectories.append(Trajectory(path, get_colour(identity), 0.4, str(identity)))
        upright = np.ascontiguousarray(np.rot90(labels, quarter_turns))
        return Frame(step * meta["frame_period"], upright, trajectories)

    rows = {
        name: [build_frame(part, step) for step in range(part.centres.shape[1])]
        for name, part in parts.items()
    }
    length, width = full_grid.shape[1::-1] if quarter_turns else full_grid.shape[:2]
    grid = Grid((length, width, int(layers)), size, (back, right, bottom + low * size))
    return Clip(
        grid, [*map(get_colour, range(HUE_COUNT)), WHITE], (), {}, rows, {}, has_instances=True
    )


def get_instance_rows(sample: InstanceSample, meta: Mapping[str, Any]) -> dict[str, Instances]:
    """Return whichever of `forecast` and `truth` exist, from the present frame on."""
    parts = dict(forecast=sample.pred_instances) if "pred_instances" in sample else {}
    if "gt_instances" in sample:
        end = meta["history"] - 1 + parts["forecast"].centres.shape[1] if parts else None
        parts["truth"] = sample.gt_instances.select(slice(None), slice(meta["history"] - 1, end))
    return parts
