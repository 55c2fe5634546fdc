"""From a program's arguments to what a model's preprocessor takes, one frame at a time."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from occ4d.apis import arguments
from occ4d.datasets.transforms.cameras import LoadImages
from occ4d.errors import ArgumentError
from occ4d.structures import Layout

# The arguments of each kind of model, and how many axes each has for one frame.
SENSORS: dict[str, dict[str, int | None]] = {
    "occupancy": dict(occupancy=None),
    "cameras": dict(images=None, intrinsics=3, ego_from_camera=3),
    "true-boxes": dict(boxes=None),
}


@dataclass(frozen=True)
class Frame:
    """One moment's checked input: `time` in seconds, `world_from_ego`, and its sensors' arrays."""

    time: float
    world_from_ego: NDArray[np.float64]
    arrays: dict[str, NDArray]


def split_window(kind: str, sensors: Mapping[str, Any], history: int) -> list[dict[str, Any]]:
    """Each frame's arguments. A calibration may be given once for all frames."""
    check_names(kind, sensors)
    frames: list[dict[str, Any]] = [{} for _ in range(history)]
    for name, shared_axes in SENSORS[kind].items():
        value = sensors[name]
        if arguments.count_axes(value) == shared_axes:
            value = [value] * history
        if arguments.count_axes(value) == 0 or len(value) != history:
            found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else "another length"
            raise ArgumentError(f"`{name}` has {found}, but the model takes {history} frames.")
        for frame, frame_value in zip(frames, value, strict=True):
            frame[name] = frame_value
    return frames


def check_names(kind: str, sensors: Mapping[str, Any]) -> None:
    needed = ", ".join(f"`{name}`" for name in SENSORS[kind])
    if kind == "occupancy" and "points" in sensors:
        raise ArgumentError("`points` need a stream that knows its LiDAR: use stream(mounting).")
    if unknown := sensors.keys() - SENSORS[kind].keys():
        raise ArgumentError(f"`{min(unknown)}` is no input of this model, which takes {needed}.")
    if absent := [name for name in SENSORS[kind] if sensors.get(name) is None]:
        raise ArgumentError(f"`{absent[0]}` is missing. This model takes {needed}.")


def read_frame(
    time: float, pose: NDArray, sensors: Mapping[str, Any], layout: Layout, crop: LoadImages | None
) -> Frame:
    if "occupancy" in sensors:
        arrays = dict(
            occupancy=arguments.parse_labels("occupancy", sensors["occupancy"], layout, ())
        )
    elif "boxes" in sensors:
        arrays = dict(boxes=arguments.parse_array("boxes", sensors["boxes"], (None, 8)))
    else:
        assert crop is not None
        arrays = _read_cameras(pose, layout, crop, **sensors)
    return Frame(time, pose, arrays)


def _read_cameras(
    pose: NDArray,
    layout: Layout,
    crop: LoadImages,
    images: Any,
    intrinsics: Any,
    ego_from_camera: Any,
) -> dict[str, NDArray]:
    count = len(layout.cameras)
    if arguments.count_axes(images) == 0 or len(images) != count or all(i is None for i in images):
        raise ArgumentError(
            f"`images` needs an entry for each of {', '.join(layout.cameras)} in every frame: an "
            "array, a path, or for all but one of them None."
        )
    matrices = arguments.parse_array("intrinsics", intrinsics, (count, 3, 3)).astype(np.float64)
    focal = matrices[:, [0, 1], [0, 1]]
    if (focal <= 0).any() or not np.allclose(matrices[:, 2], (0, 0, 1)):
        raise ArgumentError("`intrinsics` must each be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]].")
    world_from_camera = pose @ arguments.parse_poses("ego_from_camera", ego_from_camera, (count,))
    fitted = np.zeros((count, *crop.size[::-1], 3), np.uint8)
    for camera, image in enumerate(images):
        if image is None:
            matrices[camera], world_from_camera[camera] = np.eye(3), pose
            continue
        if not isinstance(image, str | os.PathLike):
            image = arguments.parse_array("images", image, (None, None, 3), "iu")
            if image.dtype != np.uint8:
                raise ArgumentError(f"`images` holds {image.dtype}, where uint8 RGB is needed.")
        matrices[camera] = crop.fit(image, fitted[camera]) @ matrices[camera]
    valid = np.array([image is not None for image in images])
    return dict(
        images=fitted, intrinsics=matrices, world_from_camera=world_from_camera, valid=valid
    )


def build_window_inputs(frames: Sequence[Frame]) -> dict[str, torch.Tensor]:
    """One sample's `inputs`, of frames from the oldest to the present."""
    if "boxes" in frames[0].arrays:
        arrays = _build_box_tracks(frames)
    else:
        arrays = {key: np.stack([f.arrays[key] for f in frames]) for key in frames[0].arrays}
    arrays["world_from_ego"] = np.stack([frame.world_from_ego for frame in frames])
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


def _build_box_tracks(frames: Sequence[Frame]) -> dict[str, NDArray]:
    """The present boxes in all frames, from rows of id, x, y, z, length, width, height, yaw."""
    present = frames[-1].arrays["boxes"]
    poses = np.tile(np.eye(4), (len(present), len(frames), 1, 1))
    exists = np.zeros(poses.shape[:2], bool)
    for step, frame in enumerate(frames):
        boxes = frame.arrays["boxes"]
        if len(set(boxes[:, 0])) < len(boxes):
            raise ArgumentError("`boxes` has one id twice in a frame.")
        tracks, row = (present[:, None, 0] == boxes[:, 0]).nonzero()
        exists[tracks, step], poses[tracks, step, :3, 3] = True, boxes[row, 1:4]
        for track, yaw in zip(tracks, boxes[row, 7], strict=True):
            poses[track, step, :3, :3] = Rotation.from_euler("z", yaw).as_matrix()
        poses[tracks, step] = np.linalg.inv(frames[-1].world_from_ego) @ (
            frame.world_from_ego @ poses[tracks, step]
        )
    sizes = present[:, 4:7].astype(np.float64)
    return dict(ids=present[:, 0].astype(np.int64), sizes=sizes, poses=poses, exists=exists)
