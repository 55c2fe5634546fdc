"""The reader of nuScenes: keyframes with their cameras, LiDAR sweeps and boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.checks.issues import find_missing_files, report_issue
from occ4d.datasets.readers.nuscenes_index import LIDAR, Index, open_index
from occ4d.datasets.readers.nuscenes_tables import choose_release
from occ4d.datasets.readers.scenes import Scene, Split, choose_split
from occ4d.errors import Occ4dError

CAMERAS = (
    *("CAM_FRONT_LEFT", "CAM_FRONT", "CAM_FRONT_RIGHT"),
    *("CAM_BACK_LEFT", "CAM_BACK", "CAM_BACK_RIGHT"),
)
DEMO_RELEASE = "v1.0-demo"


@dataclass(frozen=True)
class SensorScene(Scene):
    """A drive whose ego frame is the LiDAR's: x right, y forward, z up.

    Attributes:
        frames, boxes: its rows of the `Index`; `first_frame` is the row number of `frames[0]`.
        index: the `Index` that `frames` and `boxes` are views of. None for a recording.
    """

    root: Path
    token: str
    first_frame: int
    frames: NDArray | Mapping[str, NDArray]
    boxes: NDArray
    channels: list[str]
    categories: list[str]
    index: Index | None = None

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Pickle by reference to the index, which every data loader worker would otherwise copy."""
        if self.index is not None:
            return build_scene, (self.root, self.index, self.name)
        return super().__reduce_ex__(protocol)

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def get_sensor_field(self, channel: str, field: str) -> NDArray:
        """Return `field` of the sensor `channel` in every frame."""
        return self.frames[field][:, self.channels.index(channel)]

    def get_files(self, channel: str) -> list[str]:
        """Return the file path of the sensor `channel` in every frame."""
        names = self.get_sensor_field(channel, "file").tolist()
        for token in (token for token, name in zip(self.tokens, names, strict=True) if not name):
            report_issue(
                token,
                f"sample_data.json has no {channel} keyframe for sample {token}. Restore it, or "
                f"list {channel} in the data set's missing_cameras.",
            )
        return [f"{self.root}/{name.decode()}" if name else "" for name in names]

    def get_boxes(self, frames: slice) -> NDArray:
        """Return the `BOX` records of `frames`, with frame numbers relative to `frames.start`."""
        first = self.first_frame + frames.start
        start, end = np.searchsorted(self.boxes["frame"], [first, self.first_frame + frames.stop])
        boxes = self.boxes[start:end].copy()
        boxes["frame"] -= first
        return boxes


def read_split(
    root: Path, split: str | None, release: str | None, cameras: Sequence[str]
) -> Split[SensorScene]:
    """Index one split. In a partial download, scenes without any image are omitted."""
    tables = root / choose_release(root, release, split)
    index = open_index(tables)
    if unknown := [camera for camera in cameras if camera not in index.channels]:
        raise Occ4dError(
            f"{tables} has no camera {unknown[0]}. Set the data set's `cameras` to some of "
            f"{', '.join(channel for channel in index.channels if channel != LIDAR)}."
        )
    split, names, listed = choose_split(index.splits, index.scenes, split, tables)
    scenes = [build_scene(root, index, name) for name in names]
    images = [[path for camera in cameras for path in scene.get_files(camera)] for scene in scenes]
    absent = set(find_missing_files(path for paths in images for path in paths))
    available = [s for s, paths in zip(scenes, images, strict=True) if not absent.issuperset(paths)]
    return Split(split, tables.name, available or scenes, listed, tables.name == DEMO_RELEASE)


def build_scene(root: Path, index: Index, name: str) -> SensorScene:
    spans = index.scenes[name]
    frames = index.frames[slice(*spans["frames"])]
    return SensorScene(
        name=name,
        tokens=[token.decode() for token in frames["token"]],
        times=frames["time"],
        world_from_ego=frames["world_from_sensor"][:, index.channels.index(LIDAR)],
        root=root,
        token=spans["token"],
        first_frame=spans["frames"][0],
        frames=frames,
        boxes=index.boxes[slice(*spans["boxes"])],
        channels=index.channels,
        categories=index.categories,
        index=index,
    )
