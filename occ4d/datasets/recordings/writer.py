"""Write a recording. Each argument is validated by the same rule as in the reader."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from occ4d.datasets.labels.semantic import OCC3D
from occ4d.datasets.readers.occ3d import ANNOTATIONS, to_pose_record
from occ4d.datasets.recordings import description as files
from occ4d.datasets.recordings import reader
from occ4d.datasets.recordings.csv_files import parse_row, write_csv
from occ4d.datasets.recordings.description import Description
from occ4d.datasets.recordings.map_writer import validate_map, write_map
from occ4d.datasets.recordings.points import voxelise_by_majority
from occ4d.datasets.recordings.pose_files import POSE_COLUMNS
from occ4d.datasets.recordings.scans import write_scan
from occ4d.errors import Occ4dError
from occ4d.fileio.archives import write_archive
from occ4d.fileio.files import write_json
from occ4d.geometry.grid import Grid
from occ4d.structures import UNKNOWN_LABEL, describe_invalid_labels
from occ4d.structures.raster_map import RasterMap

JPEG_QUALITY = 95
_LOCK = ".lock"


class RecordingWriter:
    """Creates a recording in `root`, or adds to one with the same description.

    Args:
        grid: `shape`, `voxel_size` and `origin`, in metres with x forward, y left and z up.
        classes: names in the order of their labels. The last is `free`.
        frame_rate: in Hz.
        optional: `movable`, `colours`, `lidar` and `cameras`, as in `recording.json`.
    """

    def __init__(
        self,
        root: str | Path,
        grid: Grid | Mapping[str, Any],
        classes: Sequence[str],
        frame_rate: float,
        **optional: Any,
    ) -> None:
        self.root = Path(root).expanduser()
        shape = asdict(grid) if isinstance(grid, Grid) else grid
        fields = dict(grid=shape, classes=classes, frame_rate=frame_rate, **optional)
        json_fields = json.loads(json.dumps(fields, default=_to_json_value))
        self.description = files.parse_description(json_fields, "RecordingWriter")
        if not files.is_recording_root(self.root):
            if (index := next(filter(Path.exists, self._iter_other_indices()), None)) is not None:
                raise Occ4dError(f"{index} belongs to another data set. Choose a new `root`.")
            write_json(self.root / files.DESCRIPTION, self.description.model_dump(mode="json"))
        elif files.read_description(self.root) != self.description:
            raise Occ4dError(
                f"{self.root} contains a recording with another description. Choose a new `root`."
            )

    def _iter_other_indices(self) -> Iterator[Path]:
        """Yield the paths of other data sets, which a `recording.json` in the root would hide."""
        return chain([self.root / ANNOTATIONS, self.root / "gts"], self.root.glob("v1.0-*"))

    @contextmanager
    def scene(
        self,
        name: str,
        split: str = "train",
        raster_map: RasterMap | None = None,
        resumable: bool = False,
    ) -> Iterator["SceneWriter"]:
        """Yield a writer for one drive, which is committed atomically when the block ends.

        `raster_map` is the map around the drive, in the world frame of its poses. If a `resumable`
        block fails, its files stay hidden in the writer's `directory`, and the next such block can
        add those frames by their poses alone.
        """
        try:
            directory = self.root / files.validate_file_name(split) / files.validate_file_name(name)
        except ValueError as error:
            raise Occ4dError(f"`name` is {name!r} and `split` is {split!r}, but {error}.") from None
        if raster_map is not None:
            validate_map(name, raster_map)
        is_occupied = directory.is_file() or any(directory.glob("*"))
        if existing := directory if is_occupied else reader.find_drives(self.root).get(name):
            raise Occ4dError(f"{existing} exists. Remove it, or choose another `name`.")
        with (_lock_directory if resumable else _reserve_temporary_directory)(directory) as hidden:
            scene = SceneWriter(hidden, self.description)
            yield scene
            scene.finish(name)
            if raster_map is not None:  # first, so that no scene is ever without its map
                write_map(self.root, name, raster_map)
            hidden.rename(directory)

    def voxelise(self, points: ArrayLike, labels: ArrayLike) -> NDArray[np.uint8]:
        """Return a frame's (X, Y, Z) labels, from (P, 3) ego-frame points and their (P,) labels."""
        points = np.asarray(points, np.float32)
        if points.ndim != 2 or points.shape[1] != 3:
            raise Occ4dError(f"`points` has shape {points.shape}. Give (P, 3): x, y, z in metres.")
        free = len(self.description.classes) - 1
        return voxelise_by_majority(
            self.description.grid, points, _validate_labels(labels, points.shape[:1], free), free
        )


@contextmanager
def _reserve_temporary_directory(scene_directory: Path) -> Iterator[Path]:
    """Yield a hidden directory beside a scene's, which is removed afterwards."""
    hidden = scene_directory.with_name(f".{scene_directory.name}.{os.getpid()}")
    try:
        yield hidden
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


@contextmanager
def _lock_directory(scene_directory: Path) -> Iterator[Path]:
    """Yield a hidden directory beside a scene's, which persists and has one writer at a time."""
    hidden = scene_directory.with_name(f".{scene_directory.name}.unfinished")
    hidden.mkdir(parents=True, exist_ok=True)
    lock = FileLock(hidden / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise Occ4dError(f"Another process is writing {scene_directory}. Wait for it.") from None
    try:
        yield hidden
    finally:
        lock.release()
    (scene_directory / _LOCK).unlink(missing_ok=True)


class SceneWriter:
    """Writes a drive's frames, oldest first."""

    def __init__(self, directory: Path, description: Description) -> None:
        self.directory, self.description = directory, description
        self.poses: list[list[float]] = []
        self.boxes: list[list[Any]] = []
        self.annotated: set[bool] = set()  # whether frames with images have come with boxes

    def add(
        self,
        world_from_ego: ArrayLike,
        time: float | None = None,
        labels: ArrayLike | None = None,
        images: Mapping[str, ArrayLike] | None = None,
        boxes: Iterable[Mapping[str, Any]] | None = None,
        points: ArrayLike | None = None,
        origin: ArrayLike | None = None,
    ) -> None:
        """Write one frame. A frame with only a pose, after the last observed one, is a planned
        pose.

        Args:
            world_from_ego: (4, 4), in metres.
            time: in seconds; by default one period after the frame before.
            labels: (X, Y, Z) integers; 255 where they are unknown.
            images: each camera's (rows, columns, 3) uint8 RGB, without lens distortion.
            boxes: each with a `track`, a `label` (its class's name), and in the ego frame a
                `centre`, a `size` (length, width, height) and a `yaw` in radians.
            points: (P, 3) the frame's LiDAR scan in the ego frame, for the scores of depth.
            origin: (3,) where that scan's rays start; by default the recording's `lidar`.
        """
        frame, description = len(self.poses), self.description
        last = self.poses[-1][1] if self.poses else -np.inf
        if time is None:
            time = last + 1 / description.frame_rate if self.poses else 0.0
        if not last < time < np.inf:
            raise Occ4dError(f"`time` is {time} after {last}. Give finite seconds that increase.")
        try:
            pose = to_pose_record(world_from_ego)
        except ValueError as error:
            raise Occ4dError(f"`world_from_ego` of frame {frame}: {error}. Correct it.") from None
        rows: reader.BoxRows = {}
        for number, box in enumerate(boxes or ()):
            location = f"`boxes[{number}]` of frame {frame}"
            row = parse_row(location, _format_box_cells(frame, box), reader.BOX_COLUMNS)
            reader.add_box(rows, frame, row, location, description.classes[:-1])
        if labels is not None:
            self._write_labels(labels, files.format_token(frame))
        if points is not None:
            path = self.directory / files.get_scan_path(files.format_token(frame))
            write_scan(path, points, description.lidar if origin is None else origin)
        if images is not None:
            if (boxes is None) in self.annotated:
                raise Occ4dError("Give `boxes` with all images or with none; [] means no objects.")
            self._write_images(images, files.format_token(frame))
            self.annotated.add(boxes is not None)
        self.poses.append([frame, *map(float, [time, *pose["translation"], *pose["rotation"]])])
        self.boxes += [list(row.values()) for row in rows.values()]

    def finish(self, name: str) -> None:
        """Write the tables, and read the poses back to detect a wrong frame rate immediately."""
        if not self.poses:
            raise Occ4dError(f"Scene {name} has no frame. Add some.")
        # An earlier, resumable block may have written more frames, or been killed within a file.
        tokens = set(map(files.format_token, range(len(self.poses))))
        for path in self.directory.glob("*/*.npz"):
            if path.stem not in tokens:
                path.unlink()
        write_csv(self.directory / files.POSES, POSE_COLUMNS, self.poses)
        reader.read_scene(self.directory, name, self.description)
        if self.boxes or True in self.annotated:
            write_csv(self.directory / files.BOXES, reader.BOX_COLUMNS, self.boxes)

    def _write_labels(self, labels: ArrayLike, token: str) -> None:
        free = len(self.description.classes) - 1
        semantics = _validate_labels(labels, self.description.grid.shape, free)
        if describe_invalid_labels(semantics, free):
            raise Occ4dError(f"`labels` has no free voxel. Give empty space the label {free}.")
        write_archive(self.directory / files.get_label_path(token), {OCC3D.labels: semantics})

    def _write_images(self, images: Mapping[str, ArrayLike], token: str) -> None:
        rig = self.description.cameras
        if set(images) != set(rig):
            raise Occ4dError(f"`images` has {sorted(images)}. Give one for each of {sorted(rig)}.")
        for name, camera in rig.items():
            pixels, shape = np.asarray(images[name]), (*camera.size[::-1], 3)
            if (pixels.shape, pixels.dtype) != (shape, np.uint8):
                actual = f"{pixels.shape} {pixels.dtype}"
                raise Occ4dError(f"`images[{name!r}]` is {actual}. Give {shape} uint8 RGB.")
            (path := self.directory / camera.get_image_path(name, token)).parent.mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(pixels).save(path, quality=JPEG_QUALITY)


def _to_json_value(value: Any) -> Any:
    """Convert an array to lists, and anything else to text, which validation rejects by its key."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _validate_labels(values: ArrayLike, shape: tuple[int, ...], free: int) -> NDArray[np.uint8]:
    labels = np.asarray(values)
    if labels.shape != shape or (labels.size and labels.dtype.kind not in "iu"):
        raise Occ4dError(f"`labels` is {labels.shape} {labels.dtype}. Give {shape} integers.")
    known = labels[labels != UNKNOWN_LABEL]
    if known.size and not 0 <= known.min() <= known.max() <= free:
        raise Occ4dError(
            f"`labels` runs from {known.min()} to {known.max()}. Map them to 0 to {free}, or to "
            f"{UNKNOWN_LABEL} for unknown."
        )
    return labels.astype(np.uint8)


def _format_box_cells(frame: int, box: Mapping[str, Any]) -> dict[str, str]:
    try:
        (x, y, z), (length, width, height) = box["centre"], box["size"]
        values = map(float, (x, y, z, length, width, height, box["yaw"]))
        row = zip(reader.BOX_COLUMNS, [frame, box["track"], box["label"], *values], strict=True)
        return {key: str(value).strip() for key, value in row if value is not None}
    except (KeyError, TypeError, ValueError):
        raise Occ4dError(
            f"`boxes` of frame {frame} contains {box!r:.100}. Give each a track, a label, a "
            "centre (x, y, z), a size (length, width, height) and a yaw."
        ) from None
