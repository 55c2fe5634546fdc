"""Validation of the arrays that a caller passes. Every error names its argument."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from occ4d.errors import ArgumentError
from occ4d.geometry.poses import is_rigid
from occ4d.structures import UNKNOWN_LABEL, Layout, describe_invalid_labels

MAX_DISTANCE = 1e4  # metres from the present pose


def _to_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.double() if value.is_floating_point() else value).numpy(force=True)
    return [_to_host(item) for item in value] if isinstance(value, list | tuple) else value


def parse_array(
    name: str, value: Any, shape: Sequence[int | None], kinds: str = "iuf"
) -> NDArray[Any]:
    """Return a finite array of `shape`, where None is any length, and of a dtype in `kinds`."""
    expected_shape = str(tuple(shape)).replace("None", "any")
    if value is None:
        raise ArgumentError(f"`{name}` is missing. Give an array of shape {expected_shape}.")
    try:
        parsed = np.asarray(_to_host(value))
    except ValueError:
        raise ArgumentError(
            f"`{name}` is ragged. Give an array of shape {expected_shape}."
        ) from None
    if parsed.ndim != len(shape) or any(
        expected not in (None, length) for expected, length in zip(shape, parsed.shape, strict=True)
    ):
        raise ArgumentError(f"`{name}` has shape {parsed.shape}, where {expected_shape} is needed.")
    if parsed.dtype.kind not in kinds:
        expected = "numbers" if "f" in kinds else "integers"
        raise ArgumentError(f"`{name}` holds {parsed.dtype}, where {expected} are needed.")
    if parsed.dtype.kind == "f" and not np.isfinite(parsed).all():
        index = np.argwhere(~np.isfinite(parsed))[0].tolist()
        raise ArgumentError(f"`{name}` is NaN or infinite{f' at {index}' * bool(index)}.")
    return parsed


def count_axes(value: Any) -> int:
    """Return the number of axes of an array, or of nested lists of arrays."""
    if isinstance(value, list | tuple):
        return 1 + (count_axes(value[0]) if value else 0)
    return getattr(value, "ndim", 0)


def parse_poses(name: str, value: Any, leading: Sequence[int | None]) -> NDArray[np.float64]:
    parsed = parse_array(name, value, (*leading, 4, 4)).astype(np.float64)
    if not (rigid := is_rigid(parsed)).all():
        index = np.argwhere(~rigid)[0].tolist()
        raise ArgumentError(
            f"`{name}{index or ''}` is not a rigid pose. Give a rotation without scale or mirror, "
            "the translation in the last column, and a last row of 0, 0, 0, 1."
        )
    return parsed


def parse_times(name: str, value: Any, length: int | None) -> NDArray[np.float64]:
    """Return strictly increasing times, in seconds."""
    parsed = parse_array(name, value, (length,)).astype(np.float64)
    if not len(parsed) or (np.diff(parsed) <= 0).any():
        raise ArgumentError(f"`{name}` must rise from each entry to the next, but is {parsed}.")
    return parsed


def parse_labels(
    name: str, value: Any, layout: Layout, leading: Sequence[int]
) -> NDArray[np.uint8]:
    parsed = parse_array(name, value, (*leading, *layout.grid.shape), "iu")
    if problem := describe_invalid_labels(parsed, layout.free):
        raise ArgumentError(f"`{name}` has {problem}.")
    return parsed.astype(np.uint8)


def parse_points(name: str, value: Any) -> NDArray[np.float32]:
    """Return the (P, 3) coordinates of rows that may have further columns, such as intensity."""
    points = parse_array(name, value, (None, None))
    if points.shape[1] < 3 or abs(points[:, :3]).max(initial=0) > MAX_DISTANCE:
        raise ArgumentError(f"`{name}` needs rows of x, y and z in metres, in the sensor's frame.")
    return points[:, :3].astype(np.float32)


def parse_point_labels(name: str, value: Any, count: int, layout: Layout) -> NDArray[np.uint8]:
    labels = parse_array(name, value, (count,), "iu")
    if not ((labels == UNKNOWN_LABEL) | ((labels >= 0) & (labels < layout.free))).all():
        raise ArgumentError(f"`{name}` must be from 0 to {layout.free - 1}, or {UNKNOWN_LABEL}.")
    return labels.astype(np.uint8)


def parse_path(name: str, value: Any, length: int) -> NDArray[np.float64]:
    """Return (N, 4, 4) poses, from as many poses or from (N, 3) rows of x, y and yaw."""
    if count_axes(value) != 2:
        return parse_poses(name, value, (length,))
    x, y, yaw = parse_array(name, value, (length, 3)).T
    path = np.tile(np.eye(4), (length, 1, 1))
    path[:, 0, 0], path[:, 0, 1], path[:, 0, 3] = np.cos(yaw), -np.sin(yaw), x
    path[:, 1, 0], path[:, 1, 1], path[:, 1, 3] = np.sin(yaw), np.cos(yaw), y
    return path


def parse_waypoints(name: str, value: Any, leading: Sequence[int | None]) -> NDArray[np.float64]:
    """Return (..., 4) x, y, yaw and z, from (..., 4, 4) poses or, with a NaN z, (..., 3) rows."""
    if count_axes(value) <= len(leading) + 1:
        rows = parse_array(name, value, (*leading, 3))
        waypoints = np.concatenate([rows, np.full((*rows.shape[:-1], 1), np.nan)], axis=-1)
    else:
        matrices = parse_poses(name, value, leading)
        x, y, z = np.moveaxis(matrices[..., :3, 3], -1, 0)
        waypoints = np.stack([x, y, np.arctan2(matrices[..., 1, 0], matrices[..., 0, 0]), z], -1)
    if (np.abs(waypoints) > MAX_DISTANCE).any():
        raise ArgumentError(
            f"`{name}` has a coordinate above {MAX_DISTANCE:g}. Give metres in the present frame."
        )
    return waypoints
