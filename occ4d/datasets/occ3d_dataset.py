"""Windows of semantic grids."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.checks.poses import check_poses_against_grids
from occ4d.datasets.labels import driving
from occ4d.datasets.labels.motion import SceneMotion
from occ4d.datasets.labels.semantic import OCC3D, read_labels, read_mask
from occ4d.datasets.labels.tracks import CLASS_OF_CATEGORY
from occ4d.datasets.readers import infos, occ3d, occ3d_classes
from occ4d.datasets.readers.boxes import Boxes, read_root_boxes, read_table_boxes
from occ4d.datasets.readers.nuscenes_tables import OFFICIAL_SPLITS
from occ4d.datasets.readers.scenes import Split
from occ4d.datasets.window_dataset import DEFAULT_ROOT, FrameFiles, WindowDataset
from occ4d.errors import Occ4dError
from occ4d.registry import DATASETS

_HISTORY_HINT = (
    "Unpack the camera-predicted grids there, or name their directory, as in --cfg-options "
    "history_root=results."
)


@DATASETS.register_module()
class Occ3DDataset(WindowDataset):
    """Semantic grids of Occ3D-nuScenes. `transforms.occupancy` describes its records.

    Args:
        ann_file: an info pickle, in the data root or absolute. It then lists the scenes and their
            poses, and `split` only names them.
        history_root: a directory, in the data root or absolute, of grids predicted from cameras.
            They replace a model's input history, and never its targets.
        labels_root: the directory of `<scene>/<token>/labels.npz`, in the data root or absolute.
            By default it is `gts/`, or else the only subdirectory that contains labels.
        mask: score only the voxels that the `camera` or the `lidar` observed.
    """

    NAME = "occ3d-nuscenes"
    OFFICIAL: ClassVar[Mapping[str, tuple[int, int | None]]] = OFFICIAL_SPLITS
    LABELS = OCC3D
    LABELS_HINT = (
        "Unpack all of the labels in the data root, name their directory as the data set's "
        "labels_root, or name the release that the root contains, as in --release v1.0-mini."
    )
    METAINFO: ClassVar[dict[str, Any]] = dict(
        classes=occ3d_classes.CLASSES,
        movable=occ3d_classes.MOVABLE,
        palette=tuple(occ3d_classes.COLOURS.values()),
        grid=asdict(occ3d_classes.GRID),
        frame_period=occ3d_classes.FRAME_PERIOD,
        lidar=occ3d_classes.LIDAR,
    )

    def __init__(
        self,
        data_root: str | Path = DEFAULT_ROOT,
        history_root: str | Path | None = None,
        mask: str | None = None,
        ann_file: str | Path | None = None,
        labels_root: str | Path | None = None,
        **options: Any,
    ) -> None:
        if mask not in (None, *self.LABELS.masks):
            raise Occ4dError(f"The mask is {mask!r}. Use {' or '.join(self.LABELS.masks)}.")
        self.history_root, self.mask = str(history_root) if history_root else None, mask
        self.labels_root = Path(str(labels_root)).expanduser() if labels_root else None
        # Not `self.ann_file`, which mmengine sets only after the split is read.
        self.info_file = Path(str(ann_file)).expanduser() if ann_file else None
        super().__init__(data_root, ann_file=str(self.info_file or ""), **options)

    def read_split(self, root: Path, split: str | None, release: str | None) -> Split:
        labels_root = root / self.labels_root if self.labels_root else None
        excluded = [root / Path(self.history_root).expanduser()] if self.history_root else []
        if self.info_file:
            source = root / self.info_file
            return infos.read_split(root, source, split, release, labels_root, excluded)
        return occ3d.read_split(root, split, release, labels_root, excluded)

    def validate_poses(self) -> None:
        period = self._metainfo["frame_period"]
        check_poses_against_grids(self.scenes, self.layout, self.LABELS, period)

    def read_boxes(self) -> tuple[Boxes, Boxes]:
        """Return the traffic for the collision rate, and the boxes for the scores of motion.

        The `category` of the latter indexes the data set's classes, or is -1.
        """
        classes = list(self._metainfo["classes"][:-1])
        boxes, categories = read_table_boxes(self.root, self.split.release, self.scenes)
        traffic = {name: driving.select_traffic(rows, categories) for name, rows in boxes.items()}
        names = map(CLASS_OF_CATEGORY.get, categories)
        labels = np.array([classes.index(name) if name in classes else -1 for name in names], int)
        for rows in boxes.values():
            rows["category"] = labels[rows["category"]]
        # A pickle may omit frames, which `boxes.csv` counts.
        root_boxes = {} if self.info_file else read_root_boxes(self.root, self.scenes, classes)
        return traffic, boxes | {name: rows for name, rows in root_boxes.items() if len(rows)}

    def get_files(self, scene: occ3d.LabelledScene) -> list[FrameFiles]:
        paths, options = (
            scene.label_paths,
            dict[str, Any](layout=self.layout, label_format=self.LABELS),
        )
        hint = "Unpack all of the labels in the data root."
        hint = hint if self.info_file else self.LABELS_HINT
        files = [FrameFiles(paths, partial(read_labels, **options), hint)]
        if self.mask:
            read = partial(read_mask, **options, sensor=self.mask)
            files.append(FrameFiles(paths, read, f"--mask needs it. {hint}"))
        if self.history_root:
            predicted = partial(read_labels, layout=self.layout)
            files.append(FrameFiles(self.history_paths[scene.name], predicted, _HISTORY_HINT))
        return files

    def load_data_list(self) -> list[dict[str, int]]:
        windows = super().load_data_list()
        period, self.lidar = self._metainfo["frame_period"], self._metainfo["lidar"]
        self.commands = {
            s.name: driving.compute_commands(s.world_from_ego, period, self.lidar)
            for s in self.scenes
        }
        is_scored = self.test_mode and self.with_future
        self.traffic, boxes = self.read_boxes() if is_scored else ({}, {})
        self.motion = {
            name: SceneMotion(rows, self._metainfo) for name, rows in boxes.items() if len(rows)
        }
        return windows

    def get_window_sources(
        self, scene: occ3d.LabelledScene, frames: NDArray[np.int64]
    ) -> dict[str, Any]:
        past, future = np.split(frames, [self.layout.history])
        record: dict[str, Any] = dict(
            label_paths=[
                scene.label_paths[frame] for frame in (frames if self.with_future else past)
            ],
            label_format=self.LABELS,
            mask=self.mask,
            commands=self.commands[scene.name][future],
        )
        if self.history_root:
            record["history_paths"] = [self.history_paths[scene.name][frame] for frame in past]
        if self.test_mode and self.with_future:
            poses = scene.world_from_ego
            lidars = np.linalg.inv(poses[future]) @ (poses @ [*self.lidar, 1]).T
            record["lidar_positions"] = lidars[:, :3].swapaxes(1, 2)
        if self.traffic:
            record["footprints"] = driving.compute_footprints(
                self.traffic[scene.name], future, scene.world_from_ego[past[-1]]
            )
        if motion := self.motion.get(scene.name):
            scored_frames = frames[len(past) - 1 :]
            record |= motion.get_window_labels(scored_frames, scene.world_from_ego[scored_frames])
        return record

    def describe(self) -> dict[str, Any]:
        data = super().describe() | dict(mask=self.mask, history_root=self.history_root)
        if isinstance(self.split, infos.PickledSplit):
            data["ann_file"] = str(self.info_file)
            data["whole"] = data["whole"] and not self.split.misnamed
        return data

    @cached_property
    def history_paths(self) -> dict[str, list[str]]:
        """Each frame's path: `<scene>/<token>/labels.npz`, or `<scene>/<token>.npz`."""
        directory = self.root / Path(str(self.history_root)).expanduser()
        flat = any(next((directory / scene.name).glob("[!.]*.npz"), None) for scene in self.scenes)
        name = "{}.npz" if flat else "{}/labels.npz"
        return {
            scene.name: [str(directory / scene.name / name.format(token)) for token in scene.tokens]
            for scene in self.scenes
        }
