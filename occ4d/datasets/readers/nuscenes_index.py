"""The nuScenes tables, parsed once into two arrays that every process maps from the cache."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray

from occ4d.datasets.checks import limits
from occ4d.datasets.checks.issues import count_collected_issues, report_issue
from occ4d.datasets.readers.nuscenes_tables import (
    BOX_TABLES,
    POSE_TABLES,
    Row,
    read_keyframe_rows,
    read_rows,
    read_splits,
    require_tables,
)
from occ4d.datasets.readers.scenes import NO_MOTION, check_names
from occ4d.errors import Occ4dError
from occ4d.fileio.caches import VERSION, get_cache_directory, get_file_signature
from occ4d.fileio.files import atomic_path, read_json, write_json
from occ4d.geometry.poses import build_pose_matrix

LIDAR = "LIDAR_TOP"
BOX = [
    ("frame", "i4"),
    ("track", "i4"),
    ("category", "i2"),
    ("visibility", "i1"),
    ("size", "f4", 3),  # length, width, height
    ("pose", "f8", 7),  # translation and quaternion, in the world
]


@dataclass(frozen=True)
class Index:
    """Every keyframe of a release, scene by scene and in time order.

    Attributes:
        frames: records of `token`, `time` in seconds and, for each of `channels`: `file` (empty if
            the tables have none), `file_token`, `world_from_sensor`, `world_from_ego` (the
            vehicle's, with x forward), `intrinsics` and `image_size`.
        boxes: `BOX` records, in the order of their frames.
        scenes: name → `token`, and the [start, end] rows of the scene's `frames` and `boxes`.
        cache_entry: the directory and the signature of the memory-mapped files, if any.
    """

    frames: NDArray
    boxes: NDArray
    scenes: dict[str, Any]
    channels: list[str]
    categories: list[str]
    splits: dict[str, list[str]]
    cache_entry: tuple[Path, list] | None = None

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Let a data loader worker map the same files, unless they have since been replaced."""
        if self.cache_entry and _load_cached_index(*self.cache_entry):
            return _load_cached_index, self.cache_entry
        return super().__reduce_ex__(protocol)


def open_index(tables: Path) -> Index:
    """Memory-map a release's index, building it first if its tables are new or have changed."""
    directory = get_cache_directory(tables)
    signature = [VERSION, get_file_signature(tables)]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "lock"):  # one rank parses while the others wait
            if index := _load_cached_index(directory, signature):
                return index
            issue_count, index = count_collected_issues(), _parse_tables(tables)
            # A run trusts the cache, so don't store an index for which `occ4d check` collected
            # issues.
            return (
                index
                if count_collected_issues() > issue_count
                else _store_index(directory, signature, index)
            )
    except OSError as error:
        raise Occ4dError(
            f"Can't write to {directory.parent} ({error}). Set OCC4D_CACHE to a writable directory."
        ) from None


def to_pose_matrices(vectors: NDArray) -> NDArray[np.float64]:
    """Convert (..., 7) translations and quaternions to (..., 4, 4) matrices."""
    return build_pose_matrix(
        *torch.from_numpy(np.array(vectors, float)).split([3, 4], dim=-1)
    ).numpy()


def is_pinhole(intrinsics: NDArray) -> NDArray[np.bool_]:
    """Return (...) whether (..., 3, 3) intrinsics are in pixels and in the form `Cameras` needs."""
    values = intrinsics.reshape(*intrinsics.shape[:-2], 9)
    has_no_skew = np.isclose(values[..., [1, 3, 6, 7, 8]], (0, 0, 0, 0, 1), atol=1e-3).all(-1)
    return (
        has_no_skew
        & (abs(values) <= limits.MAX_INTRINSIC).all(-1)
        & (values[..., [0, 4]] > 1).all(-1)
    )


def _load_cached_index(directory: Path, signature: list) -> Index | None:
    try:
        parts = read_json(directory / "index.json")
        if parts.pop("stamp") != signature:
            return None
        return Index(*_map_arrays(directory), **parts, cache_entry=(directory, signature))
    except Exception:  # absent, or damaged in any way
        return None


def _store_index(directory: Path, signature: list, index: Index) -> Index:
    parts = {name: value for name, value in vars(index).items() if name != "cache_entry"}
    (directory / "index.json").unlink(
        missing_ok=True
    )  # `index.json` marks the arrays as valid, so it is removed first and written last.
    for name in ("frames", "boxes"):
        with atomic_path(directory / f"{name}.npy") as temporary_path:
            np.save(temporary_path, parts.pop(name))
    write_json(directory / "index.json", dict(parts, stamp=signature))
    return Index(*_map_arrays(directory), **parts, cache_entry=(directory, signature))


def _map_arrays(directory: Path) -> tuple[NDArray, NDArray]:
    frames, boxes = (np.load(directory / f"{name}.npy", "r") for name in ("frames", "boxes"))
    return np.asarray(frames), np.asarray(boxes)


def _parse_tables(tables: Path) -> Index:
    require_tables(tables, POSE_TABLES + BOX_TABLES)
    try:
        scenes = read_rows(tables, "scene")
        samples, times = _read_sorted_samples(tables, scenes)
        order = {row["token"]: frame for frame, row in enumerate(samples)}
        channels, frames = _read_frames(tables, samples, times, order)
        categories, boxes = _read_boxes(tables, order)
        frames_by_scene = defaultdict(list)
        for frame, row in enumerate(samples):
            frames_by_scene[row["scene_token"]].append(frame)
        spans: dict[str, Any] = {}
        for token, (first, *rest) in frames_by_scene.items():
            spans[scenes[token]["name"]] = dict(token=token, frames=[first, first + len(rest) + 1])
        ends = np.searchsorted(boxes["frame"], [span["frames"] for span in spans.values()])
        for span, pair in zip(spans.values(), ends.tolist(), strict=True):
            span["boxes"] = pair
        check_names(*spans, *order)
        return Index(frames, boxes, spans, channels, categories, read_splits(tables))
    except (LookupError, TypeError, ValueError, AttributeError, OSError) as error:
        problem = f"{error} is referred to but absent" if isinstance(error, KeyError) else error
        raise Occ4dError(f"The tables in {tables} are invalid: {problem}. Restore them.") from None


def _read_sorted_samples(
    tables: Path, scenes: dict[str, Row]
) -> tuple[list[Row], NDArray[np.float64]]:
    """Return the samples sorted by scene and time, and their times in seconds."""
    rows = list(read_rows(tables, "sample").values())
    names = np.array([scenes[row["scene_token"]]["name"] for row in rows], str)
    times = _to_float_array([row["timestamp"] for row in rows]) / 1e6
    order = np.lexsort([times, names])
    samples, names, times = [rows[row] for row in order], names[order], times[order]
    is_valid = np.isfinite(times)
    is_valid[1:] &= (times[1:] != times[:-1]) | (names[1:] != names[:-1])
    _report_invalid_rows(is_valid, samples, tables / "sample.json", "a finite, unique timestamp")
    return samples, times


def _read_frames(
    tables: Path, samples: list[Row], times: NDArray, order: dict[str, int]
) -> tuple[list[str], NDArray]:
    sensors, calibrations, sample_data, ego_poses = read_keyframe_rows(
        tables, lambda sensor: sensor["channel"] == LIDAR or sensor["modality"] == "camera"
    )
    channels = sorted({LIDAR, *(sensor["channel"] for sensor in sensors.values())})
    if len(channels) > limits.MAX_CAMERAS + 1:
        raise ValueError(f"sensor.json has more than {limits.MAX_CAMERAS} cameras")
    rows = list(sample_data.values())
    row_calibrations = [calibrations[row["calibrated_sensor_token"]] for row in rows]
    row_ego_poses = [ego_poses[row["ego_pose_token"]] for row in rows]
    world_from_ego = to_pose_matrices(_read_pose_vectors(row_ego_poses, tables / "ego_pose.json"))
    calibration_table = tables / "calibrated_sensor.json"
    ego_from_sensor = to_pose_matrices(
        _read_pose_vectors(row_calibrations, calibration_table, limits.MAX_SENSOR_OFFSET)
    )
    sizes = _to_float_array([(row["height"], row["width"]) for row in rows], 2)
    columns = dict(
        file=np.array([row["filename"].replace("\\", "/").encode() for row in rows]),
        file_token=np.array([token.encode() for token in sample_data]),
        world_from_sensor=world_from_ego @ ego_from_sensor,
        intrinsics=_to_float_array(
            [m["camera_intrinsic"] or np.eye(3) for m in row_calibrations], 3, 3
        ),
        world_from_ego=world_from_ego,
        image_size=np.where(limits.is_valid_image_size(sizes)[:, None], sizes, 0).astype(np.int32),
    )
    lidar = np.array(
        [
            sensors[calibration["sensor_token"]]["channel"] == LIDAR
            for calibration in row_calibrations
        ],
        bool,
    )
    has_intrinsics = lidar | is_pinhole(columns["intrinsics"])
    requirement = "a camera_intrinsic in pixels, without skew"
    _report_invalid_rows(
        has_intrinsics, row_calibrations, tables / "calibrated_sensor.json", requirement
    )
    has_size = lidar | (columns["image_size"] > 0).all(-1)
    _report_invalid_rows(
        has_size,
        rows,
        tables / "sample_data.json",
        f"its image's size, of {limits.IMAGE_SIZE_LIMITS}",
    )
    tokens = np.array([token.encode() for token in order])
    per_sensor = [(k, v.dtype, (len(channels), *v.shape[1:])) for k, v in columns.items()]
    frames = np.zeros(len(samples), [("token", tokens.dtype), ("time", "f8"), *per_sensor])
    frames["token"], frames["time"] = tokens, times
    frame = [order[row["sample_token"]] for row in rows]
    channel = [
        channels.index(sensors[calibration["sensor_token"]]["channel"])
        for calibration in row_calibrations
    ]
    for name, column in columns.items():
        frames[name][frame, channel] = column
    has_lidar = frames["file"][:, channels.index(LIDAR)] != b""
    _report_invalid_rows(
        has_lidar, samples, tables / "sample.json", f"a {LIDAR} keyframe in sample_data.json"
    )
    return channels, frames


def _read_boxes(tables: Path, order: dict[str, int]) -> tuple[list[str], NDArray]:
    categories = read_rows(tables, "category")
    if len(categories) > limits.MAX_CATEGORIES:
        raise ValueError(f"category.json has more than {limits.MAX_CATEGORIES:,} rows")
    numbers = {token: number for number, token in enumerate(categories)}
    tracks = {
        token: (track, numbers[row["category_token"]])
        for track, (token, row) in enumerate(read_rows(tables, "instance").items())
    }
    rows = list(read_rows(tables, "sample_annotation").values())
    boxes, table = np.zeros(len(rows), BOX), tables / "sample_annotation.json"
    if rows:
        boxes["frame"] = [order[row["sample_token"]] for row in rows]
        boxes["track"], boxes["category"] = np.array([tracks[r["instance_token"]] for r in rows]).T
        levels = _to_float_array(
            [row["visibility_token"] or 4 for row in rows]
        )  # an empty token counts as fully visible
        boxes["visibility"] = np.where(np.isin(levels, (1, 2, 3, 4)), levels, 0)
        boxes["size"] = _to_float_array([row["size"] for row in rows], 3)[:, [1, 0, 2]]
        boxes["pose"] = _read_pose_vectors(rows, table)
    has_valid_size = ((boxes["size"] > 0) & (boxes["size"] <= limits.MAX_BOX_SIDE)).all(-1)
    _report_invalid_rows(
        has_valid_size, rows, table, f"a finite, positive size of at most {limits.MAX_BOX_SIDE:g} m"
    )
    has_visibility = boxes["visibility"] > 0
    _report_invalid_rows(has_visibility, rows, table, "a visibility_token from 1 to 4")
    names = [row["name"] for row in categories.values()]
    return names, boxes[np.argsort(boxes["frame"], kind="stable")]


def _to_float_array(values: list[Any], *shape: int) -> NDArray[np.float64]:
    """Return an (N, *shape) array, with NaN for each malformed value, so its row is reported."""
    with suppress(TypeError, ValueError, OverflowError):
        if (array := np.array(values, float)).shape[1:] == shape:
            return array
    if len(values) < 2:
        return np.full((len(values), *shape), np.nan)
    half = len(values) // 2
    return np.concatenate(
        [_to_float_array(values[:half], *shape), _to_float_array(values[half:], *shape)]
    )


def _read_pose_vectors(
    rows: list[Row], table: Path, max_position: float = limits.MAX_POSITION
) -> NDArray[np.float64]:
    parts = dict(translation=3, rotation=4).items()
    vectors = np.hstack(
        [_to_float_array([row.get(key) for row in rows], size) for key, size in parts]
    )
    is_valid = abs(np.linalg.norm(vectors[:, 3:], axis=-1) - 1) < 0.01
    is_valid &= (abs(vectors[:, :3]) <= max_position).all(-1)
    _report_invalid_rows(
        is_valid, rows, table, f"a finite position within {max_position:g} m and a unit quaternion"
    )
    return np.where(is_valid[:, None], vectors, NO_MOTION)


def _report_invalid_rows(
    is_valid: NDArray[np.bool_], rows: list[Row], table: Path, requirement: str
) -> None:
    for token in dict.fromkeys(rows[row]["token"] for row in np.flatnonzero(~is_valid)):
        report_issue(
            token,
            f"{token} in {table.name} needs {requirement}. Restore the tables in {table.parent}.",
        )
