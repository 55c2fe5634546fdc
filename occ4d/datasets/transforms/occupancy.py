"""Transforms from a record of semantic grids to a model's input.

A record starts with `source` (the data root), `scene`, `frame`, `token`, `unbroken`, `layout`,
`world_from_ego` (H + F, 4, 4), `times` (H + F,) in seconds from the present, `label_paths`,
`label_format`, `mask`, `commands` (F,) and `rng`, the sample's random generator. It may also
have `history_paths`, `scan_paths` (F,), `world_from_previous` (4, 4) of the frame before the
history, and for scoring the `SCORING_KEYS`, which `OccupancySample` describes. Unless it is
`with_future`, it has labels only for the history, and poses, times and commands for as many future
frames as the drive has.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from occ4d.datasets.labels.semantic import read_labels, read_mask
from occ4d.datasets.recordings.scans import read_scored_rays
from occ4d.errors import Occ4dError
from occ4d.geometry.poses import extrapolate_previous_pose
from occ4d.registry import TRANSFORMS
from occ4d.structures import LEFT, RIGHT, STRAIGHT, OccupancySample

Record = dict[str, Any]
WINDOW_KEYS = ("source", "scene", "frame", "token")  # which identify a window
POSE_KEYS = ("world_from_ego", "world_from_previous")
# Each with the signs by which `RandomMirror` multiplies its columns.
SCORING_KEYS = dict(
    lidar_positions=[1, -1, 1],
    lidar_rays=[1, 1, -1, 1, 1, -1, 1],
    footprints=[1, 1, -1, -1, 1, 1],
    stationary_boxes=[1, 1, -1, -1, 1, 1],
    moving_vehicles=[1, 1, -1],
    vehicle_labels=[1],
)
MAP_KEYS = ("raster_map", "pixel_from_world")  # the results of `RasterMap.crop`


@TRANSFORMS.register_module()
class LoadOccupancy:
    """Add `occupancy`, (H + F, X, Y, Z) uint8. Frames of the previous window are not read again.

    If the record specifies them, also add `history` (H, X, Y, Z), which replaces the labels as the
    model's input, the masks `observed` (H + F, X, Y, Z), and the future scans' `lidar_rays`.
    """

    def __init__(self) -> None:
        self.last_window: dict[str, dict[str, NDArray]] = {}

    def __call__(self, record: Record) -> Record:
        layout, label_format, paths = (
            record["layout"],
            record["label_format"],
            record["label_paths"],
        )
        sources = dict(
            occupancy=(paths, partial(read_labels, layout=layout, label_format=label_format))
        )
        if "history_paths" in record:
            sources["history"] = record["history_paths"], partial(read_labels, layout=layout)
        if record["mask"] and record["with_future"]:
            read: Any = partial(
                read_mask, layout=layout, label_format=label_format, sensor=record["mask"]
            )
            sources["observed"] = paths, read
        arrays = {key: np.stack(self._read_frames(key, *source)) for key, source in sources.items()}
        if "scan_paths" in record:
            scans = self._read_frames("scans", record["scan_paths"], read_scored_rays)
            rays = [np.insert(scan, 0, step, axis=1) for step, scan in enumerate(scans)]
            arrays["lidar_rays"] = np.concatenate(rays)
        return record | arrays

    def _read_frames(
        self, key: str, paths: Sequence[str], read: Callable[[str], NDArray]
    ) -> list[NDArray]:
        cached_frames = self.last_window.get(key, {})
        frames = {
            path: cached_frames[path] if path in cached_frames else read(path)
            for path in set(paths)
        }
        self.last_window[key] = frames
        return [frames[path] for path in paths]


@TRANSFORMS.register_module()
class RandomMirror:
    """Swap left and right in all grids, poses and commands of a training window."""

    def __init__(self, probability: float = 0.5) -> None:
        self.probability = probability

    def __call__(self, record: Record) -> Record:
        grid = record["layout"].grid
        if not math.isclose(grid.origin[1], -grid.extent[1] / 2):
            raise Occ4dError(
                "RandomMirror needs a grid centred on y = 0. Remove it from the pipeline."
            )
        if record["rng"].random() >= self.probability:
            return record
        mirror, commands = np.diag([1.0, -1.0, 1.0, 1.0]), record["commands"]
        grids = [key for key in ("occupancy", "history", "observed") if key in record]
        mirrored: Record = {key: np.ascontiguousarray(record[key][:, :, ::-1]) for key in grids}
        mirrored |= {key: mirror @ record[key] @ mirror for key in POSE_KEYS if key in record}
        if "pixel_from_world" in record:
            mirrored["pixel_from_world"] = record["pixel_from_world"] @ mirror
        mirrored["commands"] = np.where(commands == STRAIGHT, STRAIGHT, LEFT + RIGHT - commands)
        for key, signs in SCORING_KEYS.items():
            mirrored |= {key: record[key] * signs} if key in record else {}
        return record | mirrored


@TRANSFORMS.register_module()
class PackOccupancyInputs:
    """Split a record into the model's `inputs` and a data sample with the ground truth."""

    def __call__(self, record: Record) -> Record:
        occupancy, history = torch.from_numpy(record["occupancy"]), record["layout"].history
        sample = OccupancySample(
            metainfo={key: record[key] for key in (*WINDOW_KEYS, "unbroken") if key in record},
            gt_past=occupancy[:history],
        )
        if len(occupancy) > history:
            sample.gt_future = occupancy[history:]
        sample.set_metainfo(dict(turned=record.get("turned", False)))
        if "observed" in record:
            sample.gt_past_observed, sample.gt_observed = np.split(record["observed"], [history])
        sample.set_data({f"gt_{key}": record[key] for key in SCORING_KEYS if key in record})
        previous = record.get("world_from_previous")
        if previous is None:
            previous = extrapolate_previous_pose(record["world_from_ego"][:history])
        inputs = dict(
            occupancy=torch.from_numpy(record.get("history", record["occupancy"][:history])),
            world_from_ego=torch.from_numpy(record["world_from_ego"]),
            world_from_previous=torch.from_numpy(previous),
            commands=torch.from_numpy(record["commands"]),
            times=torch.from_numpy(record["times"]).float(),
        )
        inputs |= {key: torch.from_numpy(record[key]) for key in MAP_KEYS if key in record}
        return dict(inputs=inputs, data_samples=sample)
