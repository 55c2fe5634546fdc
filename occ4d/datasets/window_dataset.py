"""Windows of a data root, as OpenMMLab data sets."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from mmengine.dataset import BaseDataset
from numpy.typing import NDArray

from occ4d.datasets.checks.issues import find_missing_files, report_issue, report_missing_files
from occ4d.datasets.readers.scenes import Split
from occ4d.datasets.samplers import SeededIndex
from occ4d.errors import Occ4dError
from occ4d.geometry.grid import Grid
from occ4d.structures import Layout
from occ4d.tasks import OCCUPANCY, Task

DEFAULT_ROOT = "data/nuscenes"


@dataclass(frozen=True)
class FrameFiles:
    """One file for each frame of a scene.

    Attributes:
        paths: one for each frame; an empty string where the index names no file.
        read: decodes one file as the pipeline would, and raises the same errors.
        hint: appended to the error message for a missing file.
    """

    paths: Sequence[str]
    read: Callable[[str], object]
    hint: str


def _get_task_definition(meta: Mapping[str, Any]) -> tuple:
    """Return the parts of a data set's `metainfo` that scores depend on, except frame counts."""
    keys = ("classes", "labelled", "movable", "lidar")
    return Grid(**meta["grid"]), *(tuple(meta.get(key, ())) for key in keys)


class WindowDataset(BaseDataset):
    """All windows of `history + future` consecutive frames, scene by scene and in time order.

    Args:
        split: its name; None reads every scene.
        release: a directory of nuScenes tables, if the root contains several.
        scenes: keep only these scenes of the split.
        window_stride: keep only every n-th window of a scene.
        pad_edges: give every frame a window, by repeating the first and last contiguous frames.
        with_future: if not, nothing after a window's present is needed, and a drive's last frame
            has a window too. Frames after the last one with files give only their poses.
        check_poses: False skips the pose check, for a platform whose true motion it rejects.
        options: of mmengine's `BaseDataset`. `metainfo` can replace the grid and the classes.
    """

    TASK: ClassVar[Task] = OCCUPANCY
    NAME: ClassVar[str]  # in results
    TIME_UNIT: ClassVar[str] = "microseconds"  # of the timestamps in its files
    OFFICIAL: ClassVar[Mapping[str, tuple[int, int | None]]] = {}  # split → scenes and frames

    def __init__(
        self,
        data_root: str | Path = DEFAULT_ROOT,
        split: str | None = "val",
        release: str | None = None,
        history: int = 4,
        future: int = 6,
        scenes: Sequence[str] | None = None,
        window_stride: int = 1,
        pad_edges: bool = False,
        metainfo: Mapping[str, Any] | None = None,
        with_future: bool = True,
        check_poses: bool = True,
        **options: Any,
    ) -> None:
        if min(history, future, window_stride) < 1:
            raise Occ4dError("A data set's history, future and window_stride must be at least 1.")
        scenes = [scenes] if isinstance(scenes, str) else scenes
        self.root = Path(str(data_root)).expanduser()
        self.split = self.read_split(self.root, split, release)
        self.scenes = [s for s in self.split.scenes if scenes is None or s.name in scenes]
        if unknown := set(scenes or ()) - {scene.name for scene in self.scenes}:
            examples = ", ".join(scene.name for scene in self.split.scenes[:3])
            raise Occ4dError(
                f"Split {self.split.name!r} of {data_root} has no scene {min(unknown)!r}. "
                f"Name one of its scenes, such as {examples}."
            )
        self.window_stride, self.pad_edges, self.with_future = window_stride, pad_edges, with_future
        self.check_poses = check_poses
        self._cached_description: tuple[object, dict[str, Any]] = None, {}
        meta = {**self.METAINFO, **(metainfo or {}), "history": history, "future": future}
        meta["pad_edges"] = pad_edges
        shape = {key: meta[key] for key in ("grid", "history", "future", "cameras") if key in meta}
        self.layout = Layout.from_config(dict(shape, num_classes=len(meta["classes"])))
        self.layout.grid.check("The data set's metainfo.grid")
        super().__init__(data_root=str(data_root), metainfo=meta, **options)

    def read_split(self, root: Path, split: str | None, release: str | None) -> Split:
        raise NotImplementedError

    def get_files(self, scene: Any) -> list[FrameFiles]:
        """Return the files that the pipeline reads for `scene`, in addition to its index."""
        raise NotImplementedError

    def get_window_sources(self, scene: Any, frames: NDArray[np.int64]) -> dict[str, Any]:
        """Return the record fields that the pipeline needs to load `frames` of `scene`."""
        raise NotImplementedError

    def validate_poses(self) -> None:
        """Report the scenes whose poses are clearly wrong."""

    def load_data_list(self) -> list[dict[str, int]]:
        history = self.layout.history
        future = self.layout.future if self.with_future else 0
        period, windows, self.all_windows = self._metainfo["frame_period"], [], 0
        for scene_index, (scene, end) in enumerate(
            zip(self.scenes, self._count_recorded_frames(), strict=True)
        ):
            scene.check_rate(period)
            scene_windows = [
                dict(scene=scene_index, frame=frame, before=before, after=after)
                for frame, (before, after) in enumerate(
                    scene.count_contiguous_frames(period)[:end].tolist()
                )
                if self.pad_edges or (before >= history - 1 and after >= future)
            ]
            self.all_windows += len(scene_windows)
            windows += scene_windows[:: self.window_stride]
        if not windows:
            report_issue(
                self.data_root,
                f"No scene read from split {self.split.name!r} of {self.data_root} has "
                f"{history + future} consecutive frames {period:g} s apart. Check the timestamps "
                f"({self.TIME_UNIT}).",
            )
        if self.check_poses:
            self.validate_poses()
        return windows

    def _count_recorded_frames(self) -> list[int]:
        """Return each scene's number of frames with files, and report missing files up front."""
        files = [self.get_files(scene) for scene in self.scenes]
        absent = set(
            find_missing_files(path for groups in files for group in groups for path in group.paths)
        )
        ends: list[int] = []
        missing_by_hint: dict[str, list[str]] = defaultdict(list)
        for scene, groups in zip(self.scenes, files, strict=True):
            recorded_frames = [
                n for group in groups for n, path in enumerate(group.paths) if path not in absent
            ]
            ends.append(
                len(scene.tokens)
                if self.with_future or not recorded_frames
                else max(recorded_frames) + 1
            )
            for group in groups:
                missing_by_hint[group.hint] += [
                    p for p in group.paths[: ends[-1]] if p and p in absent
                ]
        for hint, paths in missing_by_hint.items():
            report_missing_files(paths, hint)
        return ends

    def get_window(self, index: int) -> dict[str, Any]:
        """Return a window's `scene`, present `frame`, `token` and contiguous frame counts
        (`unbroken`).
        """
        return self._locate_window(index)[1]

    def _locate_window(self, index: int) -> tuple[Any, dict[str, Any]]:
        window = super().get_data_info(index)
        scene, frame = self.scenes[window["scene"]], window["frame"]
        location = dict(scene=scene.name, frame=frame, token=scene.tokens[frame])
        return scene, location | {"unbroken": (window["before"], window["after"])}

    def get_data_info(self, idx: int) -> dict[str, Any]:
        scene, window = self._locate_window(idx)
        before, after = window["unbroken"]
        future = self.layout.future if self.with_future else min(after, self.layout.future)
        steps = np.arange(1 - self.layout.history, future + 1)
        frames = window["frame"] + steps.clip(-before, after)
        times = scene.times[frames] - scene.times[window["frame"]]
        extra_offsets = (
            np.arange(1, self.layout.future - future + 1) * self._metainfo["frame_period"]
        )
        has_previous = before >= self.layout.history
        previous = (
            dict(world_from_previous=scene.world_from_ego[frames[0] - 1]) if has_previous else {}
        )
        return dict(
            window | previous,
            source=str(self.root),
            world_from_ego=scene.world_from_ego[frames],
            times=np.append(times, times[-1] + extra_offsets),
            layout=self.layout,
            in_order=self.test_mode,
            with_future=self.with_future,
            **self.get_window_sources(scene, frames),
        )

    def prepare_data(self, idx: int) -> Any:
        # Other samplers yield plain indices. The worker's global generator then draws the seed.
        seed = idx.seed if isinstance(idx, SeededIndex) else np.random.randint(2**31)  # noqa: NPY002
        return self.pipeline(self.get_data_info(idx) | dict(rng=np.random.default_rng(seed)))

    def describe(self) -> dict[str, Any]:
        """Return the description of this data that a result records."""
        self.full_init()
        windows = self.data_address if self.serialize_data else self.data_list
        if self._cached_description[0] is not windows:  # taking a subset replaces them
            self._cached_description = windows, self._build_description()
        return dict(self._cached_description[1])

    def get_scene_signature(self, scene: Any) -> list:
        """Return values that distinguish `scene` from others of its name.

        Demo worlds differ in their start positions.
        """
        return scene.world_from_ego[0, :2, 3].round().astype(int).tolist()

    def _build_description(self) -> dict[str, Any]:
        task = _get_task_definition(self._metainfo)
        official = {} if self.split.synthetic else self.OFFICIAL
        scenes, frames = official.get(self.split.name, (None, None))
        frame_count, every_window = (
            sum(len(s.tokens) for s in self.scenes),
            len(self) == self.all_windows,
        )
        windows = [self.get_window(index) for index in range(len(self))]
        identity = [(w["scene"], w["token"]) for w in windows]
        scene_signatures = [self.get_scene_signature(scene) for scene in self.scenes]
        is_complete = (
            every_window
            and len(self.scenes) == self.split.scenes_listed == (scenes or len(self.scenes))
            and frame_count == (frames or frame_count)
        )
        return {
            "dataset": "demo-world" if self.split.synthetic else self.NAME,
            "format": self.NAME,
            "synthetic": self.split.synthetic,
            "release": self.split.release,
            "split": self.split.name,
            "frame_period": self._metainfo["frame_period"],
            "scenes": len(self.scenes),
            "scenes_listed": self.split.scenes_listed,
            "scenes_official": scenes,
            "every_window": every_window,
            "whole": is_complete,
            "usual_task": task == _get_task_definition(self.METAINFO),
            "fingerprint": hashlib.sha256(
                repr((task, identity, scene_signatures)).encode()
            ).hexdigest()[:16],
        }
