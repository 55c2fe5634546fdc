"""Windows of camera images with instance labels."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.checks.poses import check_pose_plausibility
from occ4d.datasets.labels.instances import InstanceLabels
from occ4d.datasets.labels.observed import FILE_GRID
from occ4d.datasets.readers.images import read_image
from occ4d.datasets.readers.nuscenes import CAMERAS, SensorScene, read_split
from occ4d.datasets.readers.nuscenes_index import LIDAR
from occ4d.datasets.readers.nuscenes_tables import OFFICIAL_SPLITS
from occ4d.datasets.readers.scenes import Split
from occ4d.datasets.transforms.cameras import LoadImages
from occ4d.datasets.window_dataset import DEFAULT_ROOT, FrameFiles, WindowDataset
from occ4d.errors import Occ4dError
from occ4d.registry import DATASETS
from occ4d.tasks import INSTANCES


@DATASETS.register_module()
class NuScenesCameraDataset(WindowDataset):
    """Windows of nuScenes keyframes. Records add `drive`, `frames`, `missing_cameras`, `labels`.

    Args:
        cameras: any of the rig's, in the order in which the model numbers them.
        missing_cameras: those of `cameras` that are not read, and that the model ignores.
        labels: the arguments of `InstanceLabels`.
    """

    TASK = INSTANCES
    NAME = "nuscenes"
    OFFICIAL: ClassVar[Mapping[str, tuple[int, int | None]]] = OFFICIAL_SPLITS
    IMAGES_HINT = "Unpack all of samples/, or list the camera in the data set's missing_cameras."
    METAINFO: ClassVar[dict[str, Any]] = dict(
        classes=("movable", "free"),
        grid=asdict(FILE_GRID),
        frame_period=0.5,
    )

    def __init__(
        self,
        data_root: str | Path = DEFAULT_ROOT,
        history: int = 3,
        future: int = 4,
        cameras: Sequence[str] = CAMERAS,
        missing_cameras: Sequence[str] = (),
        labels: Mapping[str, Any] | None = None,
        metainfo: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        cameras = [cameras] if isinstance(cameras, str) else cameras
        missing = [missing_cameras] if isinstance(missing_cameras, str) else list(missing_cameras)
        self.working_cameras = [camera for camera in cameras if camera not in missing]
        if set(missing) - set(cameras) or (cameras and not self.working_cameras):
            raise Occ4dError(
                f"missing_cameras is {missing}. Name some, but not all, of {', '.join(cameras)}."
            )
        if options.get("pad_edges"):
            raise Occ4dError("pad_edges is for data sets of semantic grids. Remove it.")
        self.missing_cameras = missing
        self.labels = self.build_labels(**labels or {})
        metainfo = dict(metainfo or {}, cameras=tuple(cameras))
        super().__init__(data_root, history=history, future=future, metainfo=metainfo, **options)

    def build_labels(self, **options: Any) -> InstanceLabels:
        return InstanceLabels(**options)

    def read_split(self, root: Path, split: str | None, release: str | None) -> Split:
        return read_split(root, split, release, self.working_cameras)

    def validate_poses(self) -> None:
        path = self.root / str(self.split.release) / "ego_pose.json"
        for scene in self.scenes:
            check_pose_plausibility(
                path, scene.name, scene.times, scene.get_sensor_field(LIDAR, "world_from_ego")
            )

    def get_image_paths(self, scene: SensorScene) -> list[str]:
        return [path for camera in self.working_cameras for path in scene.get_files(camera)]

    def get_files(self, scene: SensorScene) -> list[FrameFiles]:
        files = []
        if any(isinstance(step, LoadImages) for step in self.pipeline.transforms):
            files += [self._get_image_files(scene, camera) for camera in self.working_cameras]
        if self.with_future:
            hint = (
                f"Labels from {self.labels.source!r} need it. Unpack it, or choose another source, "
                "as in --cfg-options labels.source=boxes."
            )
            files.append(FrameFiles(self.labels.get_files(scene), self.labels.read_file, hint))
        return files

    def _get_image_files(self, scene: SensorScene, camera: str) -> FrameFiles:
        paths, sizes = scene.get_files(camera), scene.get_sensor_field(camera, "image_size")

        def read(path: str) -> None:
            rows, columns = sizes[paths.index(path)]
            # The fastest scale that still decodes every byte.
            read_image(path, (columns, rows), scale=1 / 8)

        return FrameFiles(paths, read, self.IMAGES_HINT)

    def get_window_sources(self, scene: SensorScene, frames: NDArray[np.int64]) -> dict[str, Any]:
        last = frames[-1 if self.with_future else self.layout.history - 1]
        span = slice(int(frames[0]), int(last) + 1)
        return dict(
            drive=scene, frames=span, missing_cameras=self.missing_cameras, labels=self.labels
        )

    def describe(self) -> dict[str, Any]:
        rig = dict(cameras=list(self.layout.cameras), missing_cameras=self.missing_cameras)
        return super().describe() | rig | dict(labels=self.labels.describe())
