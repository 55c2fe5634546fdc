"""Read and write the saved forecast of one window. docs/reference/files.md describes the arrays."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from occ4d.fileio.archives import NUMBERS, Archive, open_archive, read_header, write_archive
from occ4d.fileio.flow_grouping import group_by_flow
from occ4d.geometry.grid import Grid
from occ4d.instances import Instances, Masks
from occ4d.structures import UNKNOWN_LABEL, Forecast, Layout

HINT = "Save it again, as docs/reference/files.md describes."
MAX_INSTANCES = 20_000
MAX_SPARSE_VOXELS = 50_000_000  # in one window; 900 confident queries have a tenth of that
# For the fields of `Forecast` whose arrays have another name in a file.
_ARRAY_NAMES = dict(future="semantics", past="past_semantics")
MAX_DENSE_VOXELS = 1_000_000  # occupied in one frame; heavy traffic fills a fifth of that


def get_forecast_path(directory: str | Path, scene: str, token: str) -> Path:
    return Path(directory, scene, f"{token}.npz")


def save_forecast(directory: str | Path, sample: Any, grid: Grid) -> Path:
    """Write a data sample's forecast under its scene and token."""
    path = get_forecast_path(directory, sample.scene, sample.token)
    write_archive(path, serialise_forecast(Forecast.from_sample(sample), grid))
    return path


def serialise_forecast(forecast: Forecast, grid: Grid) -> dict[str, Any]:
    """Return a window's arrays by their names in a file."""
    if forecast.instances is not None:
        return _serialise_instances(forecast, forecast.instances, grid)
    tensors = {_ARRAY_NAMES.get(name, name): value for name, value in forecast.get_fields().items()}
    if (poses := tensors.pop("present_from_future", None)) is not None:
        tensors["waypoints"] = poses[:, :2, 3]
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def has_instances(path: Path) -> bool:
    with open_archive(path, HINT) as archive:
        return "semantics" not in archive and ("voxels" in archive or "flow" in archive)


def read_label_array(archive: Archive, name: str, frame_count: int, layout: Layout) -> NDArray:
    """Return (frame_count, X, Y, Z) uint8 labels. Unlike input grids, they need no free voxel."""
    array = archive.read(name, (frame_count, *layout.grid.shape))
    low, high = array.min(), array.max()
    if high == UNKNOWN_LABEL:
        high = array.max(where=array != UNKNOWN_LABEL, initial=0)
    # OpenOcc has one class fewer, so its free space would be misread as the last occupied class.
    if low < 0 or high > layout.free or (high == layout.free - 1 and np.median(array) == high):
        raise archive.build_error(
            f"has `{name}` from {low} to {high}, but labels run from 0 to "
            f"{layout.free}, which is free space"
        )
    return array.astype(np.uint8, copy=False)


def read_semantic_forecast(archive: Archive, layout: Layout) -> Forecast:
    future = layout.future
    arrays = dict(future=read_label_array(archive, "semantics", future, layout))
    if "past_semantics" in archive:
        arrays["past"] = read_label_array(archive, "past_semantics", layout.history, layout)
    if "probabilities" in archive:
        probabilities = _read_probabilities(archive, "probabilities", (future, *layout.grid.shape))
        arrays["probabilities"] = probabilities.astype(np.float32, copy=False)
    if "paths" in archive or "path_probabilities" in archive:
        weights = _read_probabilities(archive, "path_probabilities", (None,))
        paths = _read_finite(archive, "paths", (len(weights), future, 4, 4))
        arrays.update(paths=paths.astype(np.float32), path_probabilities=weights)
    if "waypoints" in archive:
        poses = arrays["present_from_future"] = np.tile(np.eye(4), (future, 1, 1))
        poses[:, :2, 3] = _read_finite(archive, "waypoints", (future, 2))
    tensors: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return Forecast(**tensors)


def _serialise_instances(forecast: Forecast, instances: Instances, grid: Grid) -> dict[str, Any]:
    arrays = dict(
        ids=instances.ids,
        confidences=instances.scores,
        centres=instances.centres,
        voxels=np.stack(np.unravel_index(instances.masks.voxels, grid.shape), -1).astype(np.int16),
        voxel_counts=instances.masks.counts,
    )
    groups = dict(
        gaussian=forecast.gaussians or {},
        query=forecast.queries or {},
        grid=asdict(grid),
    )
    return arrays | {
        f"{prefix}_{name}": array
        for prefix, group in groups.items()
        for name, array in group.items()
    }


def read_instance_forecast(archive: Archive, layout: Layout) -> Forecast:
    grid, steps = layout.grid, 1 + layout.future
    for key, expected in asdict(grid).items():
        name = f"grid_{key}"
        if name in archive and not np.allclose(
            archive.read(name, np.shape(expected), NUMBERS), expected
        ):
            raise archive.build_error(f"has another `{name}` than the labels' {expected}")
    masks, scores = (_read_dense_masks if "flow" in archive else _read_sparse_masks)(
        archive, grid, steps
    )
    if "centres" in archive and "flow" not in archive:
        centres = archive.read("centres", (len(scores), steps, 3), NUMBERS)
        if not np.isfinite(centres[masks.counts > 0]).all():
            raise archive.build_error(
                "has `centres` that are not finite where an instance has voxels"
            )
    else:
        centres = _compute_box_centres(masks, grid)
    instances, queries = Instances(np.arange(len(scores)), scores, centres, masks), None
    if "query_scores" in archive:
        _check_instances(archive, _read_length(archive, "query_scores"))
        query_scores = _read_probabilities(archive, "query_scores", (None,))
        points = _read_finite(archive, "query_centres", (len(query_scores), 3))
        queries = dict(scores=query_scores, centres=points)
    return Forecast(instances=instances, queries=queries)


def _read_sparse_masks(archive: Archive, grid: Grid, steps: int) -> tuple[Masks, NDArray]:
    _check_instances(archive, _read_length(archive, "voxel_counts"))
    if (row_count := _read_length(archive, "voxels")) > MAX_SPARSE_VOXELS:
        raise archive.build_error(
            f"has {row_count:,} `voxels`, and the limit is {MAX_SPARSE_VOXELS:,}"
        )
    counts = archive.read("voxel_counts", (None, steps)).astype(np.int64)
    if not ((counts >= 0) & (counts <= row_count)).all() or counts.sum() != row_count:
        raise archive.build_error(f"has {row_count} `voxels`, which `voxel_counts` don't add up to")
    if counts.max(initial=0) > math.prod(grid.shape):
        raise archive.build_error("has a mask in `voxel_counts` with more voxels than the grid")
    cells = archive.read("voxels", (None, 3))
    if not ((cells >= 0) & (cells < grid.shape)).all():
        raise archive.build_error(f"has `voxels` outside the grid of {grid.shape}")
    voxels = np.ravel_multi_index(tuple(cells.T.astype(np.int64)), grid.shape)
    masks = _build_masks(np.arange(counts.size).repeat(counts.ravel()), voxels, counts.shape, grid)
    return masks, _read_probabilities(archive, "confidences", (len(counts),))


def _read_dense_masks(archive: Archive, grid: Grid, steps: int) -> tuple[Masks, NDArray]:
    probabilities = _read_probabilities(archive, "occupancy", (steps, *grid.shape)).reshape(
        steps, -1
    )
    flow = archive.read("flow", (steps, None, None, None, 3), NUMBERS)
    if not flow.size or np.remainder(grid.shape, flow.shape[1:4]).any():
        raise archive.build_error(
            f"has `flow` on a grid of {flow.shape[1:4]}, no divisor of {grid.shape}"
        )
    voxels = [np.flatnonzero(frame > 0.5) for frame in probabilities]
    if max(map(len, voxels)) > MAX_DENSE_VOXELS:
        raise archive.build_error(f"has over {MAX_DENSE_VOXELS:,} movable voxels in a frame")
    stride = np.floor_divide(grid.shape, flow.shape[1:4])[:, None]
    flows = [
        frame[tuple(np.unravel_index(frame_voxels, grid.shape) // stride)]
        for frame, frame_voxels in zip(flow, voxels, strict=True)
    ]
    if not all(np.isfinite(frame_flow).all() for frame_flow in flows):
        raise archive.build_error("has `flow` that is not finite")
    step = np.arange(steps).repeat([len(frame_voxels) for frame_voxels in voxels])
    instance_ids, flat = np.concatenate(group_by_flow(voxels, flows, grid)), np.concatenate(voxels)
    sizes = np.bincount(instance_ids)
    _check_instances(archive, len(sizes))
    scores = np.bincount(instance_ids, probabilities[step, flat]) / sizes
    return _build_masks(
        instance_ids * steps + step, flat, (len(sizes), steps), grid
    ), scores.astype(np.float32)


def _build_masks(
    mask_indices: NDArray, voxels: NDArray, shape: tuple[int, ...], grid: Grid
) -> Masks:
    """Build (N, T) masks from voxels in any order, and the flat index of each voxel's mask."""
    size = math.prod(grid.shape)
    mask_indices, voxels = np.divmod(np.unique(mask_indices * size + voxels), size)
    counts = np.bincount(mask_indices, minlength=math.prod(shape))
    return Masks(voxels.astype(np.int32), counts.reshape(shape))


def _compute_box_centres(masks: Masks, grid: Grid) -> NDArray[np.float32]:
    """Return the (N, T, 3) centres of the masks' axis-aligned bounding boxes."""
    centres, present = np.full((*masks.counts.shape, 3), np.nan, np.float32), masks.counts > 0
    points, starts = grid.compute_voxel_centres(masks.voxels), masks.starts[present]
    ends = [side.reduceat(points, starts) for side in (np.minimum, np.maximum)]
    centres[present] = np.mean(ends, axis=0)
    return centres


def _read_length(archive: Archive, name: str) -> int:
    """Return an array's length from its header, so that a limit applies before it is unpacked."""
    if name not in archive:
        raise archive.build_error(f"has no array named `{name}`")
    with archive.members.open(f"{name}.npy") as member:
        return (*read_header(member)[0], 0)[0]


def _check_instances(archive: Archive, count: int) -> None:
    if count > MAX_INSTANCES:
        raise archive.build_error(f"gives {count:,} instances, and the limit is {MAX_INSTANCES:,}")


def _read_finite(archive: Archive, name: str, shape: tuple[int, ...]) -> NDArray:
    if not np.isfinite(array := archive.read(name, shape, NUMBERS)).all():
        raise archive.build_error(f"has `{name}` that are not finite")
    return array


def _read_probabilities(archive: Archive, name: str, shape: tuple[int | None, ...]) -> NDArray:
    array = archive.read(name, shape, NUMBERS)
    if array.size and not 0 <= array.min() <= array.max() <= 1:
        raise archive.build_error(f"has `{name}` outside 0 to 1")
    return array if array.ndim > 1 else array.astype(np.float32)
