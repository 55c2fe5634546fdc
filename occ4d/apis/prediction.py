"""A forecast as a program wants it: NumPy arrays that answer a planner's questions."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from occ4d.apis import arguments
from occ4d.apis.queries.points import get_labels_at
from occ4d.apis.queries.scene import MIN_PROBABILITY, PathAssessment, Scene
from occ4d.errors import ArgumentError
from occ4d.fileio.archives import NUMBERS, Archive, open_archive, write_archive
from occ4d.fileio.forecasts import read_label_array, serialise_forecast
from occ4d.fileio.outputs import PREDICTION, check_output_file
from occ4d.geometry.grid import Grid
from occ4d.geometry.poses import is_rigid
from occ4d.instances import Instances
from occ4d.structures import Forecast, InstanceSample, Layout, OccupancySample
from occ4d.tasks import INSTANCES, OCCUPANCY, Task, detect_file_task

FORMAT_VERSION = 1
MAX_FRAME_COUNT = 1000  # in a saved file
# The attributes that are a `Forecast`'s tensors as arrays, with their names there.
_TENSOR_NAMES = dict(
    semantics="future",
    probabilities="probabilities",
    paths="paths",
    path_probabilities="path_probabilities",
)


class History(NamedTuple):
    """The H input frames of a forecast of semantic grids, oldest first.

    Attributes:
        times: (H,) seconds from the present; the last is 0.
        poses: (H, 4, 4) `present_from_grid`.
        labels: (H, X, Y, Z).
    """

    times: NDArray[np.float64]
    poses: NDArray[np.float64]
    labels: NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Prediction:
    """T frames of a forecast. Lengths are in metres; "present" is the last input's frame.

    Attributes:
        meta: the model's `grid`, `classes`, `palette`, `frame_period`, `history` and `cameras`.
        times: (T,) seconds from the present. A forecast of instances starts at 0.
        poses: (T, 4, 4) `present_from_grid` of each frame: the ego's pose for semantic grids, and
            the identity for instances.
        world_from_present: (4, 4) the last input pose.
        semantics: (T, X, Y, Z) uint8, or None for instances. `labels` serves both.
        instances: `ids`, `scores`, `centres` (N, T, 3) and sparse `masks`; None for semantic grids.
        probabilities: (T, X, Y, Z) of being occupied, if the model has them.
        paths, path_probabilities: (K, T, 4, 4) and (K,), from a model that predicts several.
        history: the input grids. The queries take the present frame and known space from them.
    """

    meta: Mapping[str, Any] = field(repr=False)
    times: NDArray[np.float64]
    poses: NDArray[np.float64] = field(repr=False)
    world_from_present: NDArray[np.float64] = field(repr=False)
    semantics: NDArray[np.uint8] | None = field(default=None, repr=False)
    instances: Instances | None = field(default=None, repr=False)
    probabilities: NDArray[np.float32] | None = field(default=None, repr=False)
    paths: NDArray[np.float32] | None = field(default=None, repr=False)
    path_probabilities: NDArray[np.float32] | None = None
    history: History | None = field(default=None, repr=False)
    _scenes: dict[Any, Scene] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict(_scenes={})

    @classmethod
    def from_forecast(
        cls,
        forecast: Forecast,
        meta: Mapping[str, Any],
        times: NDArray[np.float64],
        poses: NDArray[np.float64],
        world_from_present: NDArray[np.float64],
        history: History | None = None,
    ) -> "Prediction":
        """Place one window's forecast in time and space."""
        tensors = forecast.get_fields()
        arrays = {
            attribute: tensors[name].contiguous().numpy(force=True)
            for attribute, name in _TENSOR_NAMES.items()
            if name in tensors
        }
        placement = meta, times, poses, world_from_present
        return cls(*placement, instances=forecast.instances, history=history, **arrays)

    def to_forecast(self) -> Forecast:
        if self.instances is not None:
            return Forecast(instances=self.instances)
        arrays = {name: vars(self)[attribute] for attribute, name in _TENSOR_NAMES.items()}
        arrays.update(present_from_future=self.poses, times=self.times)
        tensors: dict[str, Any] = {
            k: torch.from_numpy(a) for k, a in arrays.items() if a is not None
        }
        return Forecast(**tensors)

    @property
    def task(self) -> Task:
        return OCCUPANCY if self.instances is None else INSTANCES

    @property
    def grid(self) -> Grid:
        return Grid(**self.meta["grid"])

    @property
    def classes(self) -> tuple[str, ...]:
        """The labels' names. The last is free space."""
        return tuple(self.meta["classes"])

    @cached_property
    def labels(self) -> NDArray[np.uint8]:
        """(T, X, Y, Z). The voxels of all instances have label 0."""
        if self.instances is None:
            assert self.semantics is not None
            return self.semantics
        masks = self.instances.masks
        labels = np.full((len(self.times), *self.grid.shape), len(self.classes) - 1, np.uint8)
        frames = np.indices(masks.counts.shape)[1].repeat(masks.counts.ravel())
        labels.reshape(len(labels), -1)[frames, masks.voxels] = 0
        return labels

    def label_at(self, points: Any, time: float) -> NDArray[np.int64]:
        """Return the (...) labels of (..., 3) points of the present frame; -1 in unknown space.

        The nearest frame gives the labels. Between frames, moving objects are added at their
        interpolated positions.
        """
        labels, is_unknown = self._query_points(points, time)
        return np.where(is_unknown, -1, labels)

    def occupied(self, points: Any, time: float, unknown: str = "blocked") -> NDArray[np.bool_]:
        """Return (...) flags, as for `label_at`. See `assess_paths` for `unknown`."""
        labels, is_unknown = self._query_points(points, time)
        return (labels != len(self.classes) - 1) | (is_unknown & _parse_unknown(unknown))

    def assess_paths(
        self,
        paths: Any,
        times: Any = None,
        box: Any = None,
        ignore: Sequence[str] | None = None,
        unknown: str = "blocked",
        min_probability: float = MIN_PROBABILITY,
    ) -> PathAssessment:
        """Sweep a vehicle along K paths over the ground, from the present pose.

        Args:
            paths: (K, N, 3) rows of x, y and yaw, or (K, N, 4, 4) poses, in the present frame.
            times: (N,) seconds from the present; by default those of the future frames.
            box: (2, 3) two opposite corners of the vehicle; by default a car's.
            ignore: the classes that it may touch. It always drives over the ground.
            unknown: whether unknown space is `blocked` or `free`.
            min_probability: from which a voxel that is labelled free is an obstacle.
        """
        times = self._parse_times(times)
        waypoints = arguments.parse_waypoints("paths", paths, (None, len(times)))
        if times[0] > 0:
            times, waypoints = np.append(0, times), np.insert(waypoints, 0, 0, axis=1)
        if not 0 < arguments.parse_array("min_probability", min_probability, ()) <= 1:
            raise ArgumentError(f"`min_probability` is {min_probability}. Give above 0, up to 1.")
        scene = self._get_scene(ignore)
        box = np.sort(
            arguments.parse_array("box", scene.default_box if box is None else box, (2, 3)), 0
        )
        return scene.assess_paths(
            waypoints, times, box.astype(float), _parse_unknown(unknown), float(min_probability)
        )

    def first_collision(
        self, path: Any, times: Any = None, *positional: Any, **options: Any
    ) -> float | None:
        """Return `assess_paths`' first collision time for one path, or None if it is clear."""
        arguments.parse_waypoints("path", path, (len(self._parse_times(times)),))
        (time,) = self.assess_paths([path], times, *positional, **options).first_collision_time
        return float(time) if time < np.inf else None

    def collides(self, path: Any, times: Any = None, **options: Any) -> bool:
        """Return whether `first_collision` finds a collision."""
        return self.first_collision(path, times, **options) is not None

    def save(self, path: str | Path) -> None:
        """Write an `.npz` file, which `occ4d score` reads too. It replaces no other file."""
        check_output_file(Path(path), PREDICTION, "`path`")
        arrays = serialise_forecast(self.to_forecast(), self.grid)
        arrays |= {name: vars(self)[name] for name in ("times", "poses", "world_from_present")}
        if self.history is not None:
            arrays |= {f"history_{name}": array for name, array in self.history._asdict().items()}
        text = json.dumps(dict(self.meta, format_version=FORMAT_VERSION))
        write_archive(path, arrays | dict(meta=np.frombuffer(text.encode(), np.uint8)))

    @classmethod
    def load(cls, path: str | Path) -> "Prediction":
        with open_archive(path, "Load a file that Prediction.save wrote.") as archive:
            times = _read_times(archive, "times")
            try:
                meta = json.loads(archive.read("meta", (None,)).tobytes())
                version = meta.pop("format_version")
                grid, future = Grid(**meta["grid"]), int((times > 0).sum())
                layout = Layout(grid, len(meta["classes"]), meta["history"], future)
                if version > FORMAT_VERSION:
                    raise archive.build_error("was written by a newer occ4d. Upgrade to read it")
                grid.check(f"The grid of {path}")
            except (LookupError, TypeError, AttributeError, RecursionError):
                raise archive.build_error("has a `meta` that is not a forecast's") from None
            arrays: dict[str, Any] = dict(
                poses=_read_poses(archive, "poses", len(times)),
                world_from_present=_read_poses(archive, "world_from_present"),
            )
            if "history_times" in archive:
                past = _read_times(archive, "history_times")
                arrays["history"] = History(
                    past,
                    _read_poses(archive, "history_poses", len(past)),
                    read_label_array(archive, "history_labels", len(past), layout),
                )
            forecast = detect_file_task(Path(path)).read_archive(archive, layout)
            if forecast.instances is not None:
                ids = archive.read("ids", (len(forecast.instances),))
                forecast = replace(forecast, instances=replace(forecast.instances, ids=ids))
        return cls.from_forecast(forecast, meta, times, **arrays)

    def draw(self, path: str | Path | None = None) -> NDArray[np.uint8]:
        """Return an RGB image. With a `path`, also write a PNG, GIF or MP4 file, by its suffix."""
        from occ4d.visualization.visualizer import draw_forecast  # slow to import

        return draw_forecast(self.as_sample(), self.meta, path or None)

    def as_sample(self) -> OccupancySample | InstanceSample:
        """The data sample that metrics and the visualizer take."""
        return self.task.sample_type(**self.to_forecast().to_sample_fields())

    def _check_time(self, name: str, time: float) -> None:
        if not 0 <= time <= self.times[-1] + 1e-3:
            raise ArgumentError(f"`{name}` has {time:g} s, outside 0 to {self.times[-1]:g} s.")

    def _parse_times(self, times: Any) -> NDArray[np.float64]:
        times = arguments.parse_times(
            "times", self.times[self.times > 0] if times is None else times, None
        )
        self._check_time("times", times[0])
        self._check_time("times", times[-1])
        return times

    def _query_points(self, points: Any, time: Any) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        leading = [None] * max(0, arguments.count_axes(points) - 1)
        points = arguments.parse_array("points", points, (*leading, 3))
        self._check_time("time", time := float(arguments.parse_array("time", time, ())))
        return get_labels_at(self, points, time, lambda: self._get_scene(None))

    def _get_scene(self, ignore: Sequence[str] | None) -> Scene:
        """Return the last query's scene, unless `ignore` or an array has changed since."""
        ignore = [ignore] if isinstance(ignore, str) else ignore
        if missing := set(ignore or ()) - set(self.classes):
            raise ArgumentError(
                f"`ignore` names {min(missing)!r}, which is none of {self.classes}."
            )
        arrays = [self.times, self.poses, self.semantics, self.probabilities, *(self.history or ())]
        if self.instances is not None:
            arrays += [self.instances.scores, self.instances.masks.voxels]
        digests = [xxh3_128_digest(np.ascontiguousarray(a).data) for a in arrays if a is not None]
        ignored = frozenset(ignore or ())
        if (scene := self._scenes.get(key := (ignored, *digests))) is None:
            self._scenes.clear()
            scene = self._scenes[key] = Scene(self, ignored)
        return scene


def _parse_unknown(unknown: str) -> bool:
    """Return whether unknown space is blocked."""
    if unknown not in ("blocked", "free"):
        raise ArgumentError(f"`unknown` is {unknown!r}. Use 'blocked' or 'free'.")
    return unknown == "blocked"


def _read_times(archive: Archive, name: str) -> NDArray[np.float64]:
    times = archive.read(name, (None,), NUMBERS).astype(float)
    if not (0 < len(times) <= MAX_FRAME_COUNT and np.isfinite(times).all()):
        raise archive.build_error(f"must have 1 to {MAX_FRAME_COUNT} finite `{name}`")
    return times


def _read_poses(archive: Archive, name: str, *leading: int) -> NDArray[np.float64]:
    poses = archive.read(name, (*leading, 4, 4), NUMBERS).astype(float)
    if not (np.isfinite(poses).all() and is_rigid(poses).all()):
        raise archive.build_error(f"has `{name}` that are not rigid poses")
    return poses
