"""Data sets of a recording, whose `metainfo` comes from `recording.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.camera_dataset import NuScenesCameraDataset
from occ4d.datasets.checks.issues import find_missing_files, report_missing_files
from occ4d.datasets.checks.poses import check_pose_plausibility, check_poses_against_grids
from occ4d.datasets.labels.instances import SPARSE_SOURCES, InstanceLabels
from occ4d.datasets.labels.semantic import OCC3D
from occ4d.datasets.occ3d_dataset import Occ3DDataset
from occ4d.datasets.readers.boxes import Boxes, read_recording_boxes
from occ4d.datasets.readers.occ3d import LabelledScene
from occ4d.datasets.readers.scenes import Scene, Split
from occ4d.datasets.recordings import reader, scans
from occ4d.datasets.recordings.description import (
    BOXES,
    DESCRIPTION,
    HINT,
    POSES,
    get_label_path,
    get_scan_path,
    read_description,
)
from occ4d.datasets.transforms.cameras import LoadBoxes, LoadInstances
from occ4d.datasets.window_dataset import FrameFiles, WindowDataset
from occ4d.errors import Occ4dError
from occ4d.registry import DATASETS


class _RecordingMixin(WindowDataset):
    NAME, TIME_UNIT = "recording", "seconds"
    OFFICIAL: ClassVar[Mapping[str, tuple[int, int | None]]] = {}

    def get_scene_signature(self, scene: Scene) -> list:
        """Return all positions, as recordings often share their names and start at the origin."""
        return (scene.world_from_ego[:, :3, 3] * 100).round().astype(int).tolist()


@DATASETS.register_module()
class RecordingDataset(_RecordingMixin, Occ3DDataset):
    """A recording's semantic grids.

    It takes `Occ3DDataset`'s arguments, except `ann_file` and `labels_root`.
    """

    LABELS = replace(OCC3D, hint=f"Write it on the grid and classes of {DESCRIPTION}.")
    LABELS_HINT = "Write the labels of every frame, or remove its row from poses.csv."

    def __init__(
        self, data_root: str | Path, metainfo: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        if options.get("ann_file"):
            raise Occ4dError("A recording lists its frames in poses.csv. Remove ann_file.")
        if options.get("labels_root"):
            raise Occ4dError("A recording has its labels in each scene. Remove labels_root.")
        self.description = read_description(data_root)
        metainfo = self.description.get_metainfo() | dict(metainfo or {})
        super().__init__(data_root, metainfo=metainfo, **options)

    def read_split(self, root: Path, split: str | None, release: str | None) -> Split:
        return reader.read_split(root, split, self.description)

    @cached_property
    def scan_paths(self) -> dict[str, list[str]]:
        """Each frame's scan, for the scenes that have scans."""
        return {
            scene.name: [f"{scene.directory}/{get_scan_path(token)}" for token in scene.tokens]
            for scene in self.scenes
            if any(scene.directory.glob(get_scan_path("[0-9]*")))
        }

    def get_files(self, scene: LabelledScene) -> list[FrameFiles]:
        files = super().get_files(scene)
        if scene.name in self.scan_paths:
            files.append(
                FrameFiles(self.scan_paths[scene.name], scans.read_scored_rays, scans.HINT)
            )
        return files

    def get_window_sources(self, scene: LabelledScene, frames: NDArray[np.int64]) -> dict[str, Any]:
        record = super().get_window_sources(scene, frames)
        if self.test_mode and self.with_future and (paths := self.scan_paths.get(scene.name)):
            record["scan_paths"] = [paths[frame] for frame in frames[self.layout.history :]]
        return record

    def read_boxes(self) -> tuple[Boxes, Boxes]:
        # The collision rate is defined for nuScenes' car.
        drives = self.scenes if self._metainfo["movable"] else []
        return {}, read_recording_boxes(drives, self.description)


@DATASETS.register_module()
class RecordingCameraDataset(_RecordingMixin, NuScenesCameraDataset):
    """A recording's images, with its boxes as labels, in the present ego frame.

    It takes `NuScenesCameraDataset`'s arguments. By default it has all cameras, and labels of the
    movable classes.
    """

    IMAGES_HINT = "Write every frame's images, or list the camera in missing_cameras."

    def __init__(
        self,
        data_root: str | Path,
        cameras: Sequence[str] | None = None,
        metainfo: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.description = read_description(data_root)
        recorded = self.description.get_metainfo()
        metainfo = dict(grid=recorded["grid"], frame_period=recorded["frame_period"]) | dict(
            metainfo or {}
        )
        metainfo["ego_frame"] = True  # and not the LiDAR's, whose y is forward
        cameras = cameras or list(self.description.cameras)
        super().__init__(data_root, cameras=cameras, metainfo=metainfo, **options)

    def build_labels(self, **options: Any) -> InstanceLabels:
        if (source := options.get("source")) in SPARSE_SOURCES:
            raise Occ4dError(f"A recording has no {source} labels. Set labels.source=boxes.")
        options.setdefault("classes", self.description.objects)
        return InstanceLabels(self.description.classes[:-1], **options)

    def read_split(self, root: Path, split: str | None, release: str | None) -> Split:
        if not (rig := self.description.cameras):
            raise Occ4dError(
                f"{root / DESCRIPTION} has no cameras. Use a config such as gast-tiny."
            )
        if unknown := [camera for camera in self.working_cameras if camera not in rig]:
            raise Occ4dError(f"{root} has no camera {unknown[0]}. Use some of {', '.join(rig)}.")
        drives = reader.read_split(root, split, self.description)
        scenes = [reader.build_sensor_scene(drive, self.description) for drive in drives.scenes]
        return Split(drives.name, None, scenes, drives.scenes_listed, drives.synthetic)

    def validate_poses(self) -> None:
        """Check poses against the semantic grids, or only for plausibility if a scene has none."""
        description, labelled = self.description, []
        for scene in self.scenes:
            if (scene.root / "labels").is_dir():
                paths = [f"{scene.root}/{get_label_path(token)}" for token in scene.tokens]
                fields = scene.name, scene.tokens, scene.times, scene.world_from_ego
                labelled.append(LabelledScene(*fields, paths, scene.root / POSES))
            else:
                check_pose_plausibility(
                    scene.root / POSES, scene.name, scene.times, scene.world_from_ego
                )
        layout = replace(self.layout, grid=description.grid, num_classes=len(description.classes))
        check_poses_against_grids(labelled, layout, OCC3D, 1 / description.frame_rate)

    def load_data_list(self) -> list[dict[str, int]]:
        box_transforms = (LoadBoxes, LoadInstances) if self.with_future else LoadBoxes
        if any(isinstance(step, box_transforms) for step in self.pipeline.transforms):
            paths = find_missing_files(f"{scene.root}/{BOXES}" for scene in self.scenes)
            report_missing_files(paths, f"Training and scoring need boxes. {HINT}")
        return super().load_data_list()
