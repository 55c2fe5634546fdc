"""The voxels in which objects were observed: from nuScenes-Occupancy, or from LiDAR points."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.checks.limits import MAX_SWEEP_BYTES
from occ4d.datasets.labels.tracks import Tracks
from occ4d.datasets.readers.nuscenes import SensorScene
from occ4d.datasets.readers.nuscenes_index import LIDAR, to_pose_matrices
from occ4d.errors import Occ4dError
from occ4d.fileio.archives import read_header
from occ4d.geometry.grid import Grid
from occ4d.instances import Masks
from occ4d.ops.cpu import helper
from occ4d.ops.masks import resolve_overlaps, sort_and_deduplicate, voxelise

FILE_GRID = Grid((512, 512, 40), 0.2, (-51.2, -51.2, -5.0))
FILE_CLASSES = dict(
    bicycle=2, bus=3, car=4, construction_vehicle=5, motorcycle=6, pedestrian=7, trailer=9, truck=10
)
MERGE_CELL = 0.05  # metres; a track keeps one point in each cell of this size


def find_occupancy_directory(root: Path) -> Path:
    """Find nuScenes-Occupancy/ in `root`, next to it, or next to the target of its link."""
    parents = root, root.absolute().parent, root.resolve().parent
    candidates = [parent / "nuScenes-Occupancy" for parent in parents]
    return next(filter(Path.is_dir, candidates), candidates[0])


def get_occupancy_paths(scene: SensorScene, directory: str | None) -> list[str]:
    """Return each frame's path in `directory`, by default that of `find_occupancy_directory`."""
    root = Path(directory).expanduser() if directory else find_occupancy_directory(scene.root)
    tokens = scene.get_sensor_field(LIDAR, "file_token").tolist()
    return [f"{root}/scene_{scene.token}/occupancy/{token.decode()}.npy" for token in tokens]


def build_occupancy_masks(
    paths: Sequence[str], present_from_frame: NDArray, tracks: Tracks, grid: Grid
) -> Masks:
    """Assign each voxel to the first track of its class whose inflated box contains it."""
    low, high = tracks.compute_hulls(grid)
    runs: list[list[NDArray]] = [[] for _ in tracks.ids]
    labels = [FILE_CLASSES[name] for name in tracks.classes]
    for frame, (path, pose) in enumerate(zip(paths, present_from_frame, strict=True)):
        cells, classes = read_occupancy(path, labels)
        points = (cells + 0.5) * FILE_GRID.voxel_size + FILE_GRID.origin
        voxels = voxelise(grid, points, pose)
        order = np.argsort(voxels)[np.count_nonzero(voxels < 0) :]
        voxels, classes = voxels[order], classes[order]
        x, y, z = np.unravel_index(voxels, grid.shape)
        for n, label in enumerate(labels):
            (x0, y0, z0), (x1, y1, z1) = low[n, frame], high[n, frame]
            span = (
                slice(*x.searchsorted([int(x0), int(x1) + 1]))
                if tracks.exists[n, frame]
                else slice(0)
            )
            is_inside = (y[span] >= y0) & (y[span] <= y1) & (z[span] >= z0) & (z[span] <= z1)
            runs[n].append(voxels[span][is_inside & (classes[span] == label)])
    return resolve_overlaps(sort_and_deduplicate(Masks.from_voxel_lists(runs, len(paths))))


def read_occupancy(path: str, class_ids: Sequence[int]) -> tuple[NDArray, NDArray]:
    """Return the (V, 3) x, y, z cells and (V,) classes of a file's voxels of `class_ids`."""
    try:
        with Path(path).open("rb") as file:
            read_header(file)
        rows = np.asarray(np.load(path, mmap_mode="r"))
    except FileNotFoundError:
        raise Occ4dError(f"{path} is missing. Restore it from the download.") from None
    except (OSError, ValueError, EOFError, OverflowError) as error:
        raise Occ4dError(f"{path} is truncated or corrupt ({error}). Download it again.") from None
    is_table = rows.ndim == 2 and rows.shape[1] in (4, 7) and rows.dtype.kind in "iuf"
    if is_table and len(rows) <= math.prod(FILE_GRID.shape):
        classes = rows[:, -1].astype(np.uint8)
        rows = rows[np.isin(np.arange(256), class_ids)[classes].nonzero()[0]]
        cells = rows[:, 2::-1]
        if ((cells >= 0) & (cells < FILE_GRID.shape)).all():
            return cells.astype(np.int64), rows[:, -1]
    raise Occ4dError(
        f"{path} does not list voxels of a 512 x 512 x 40 grid as rows of z, y, x, class. "
        "Use nuScenes-Occupancy v0.1."
    )


def build_lidar_masks(scene: SensorScene, tracks: Tracks, grid: Grid) -> Masks:
    """Voxelise each track's points from the entire scene, posed by its box in each frame."""
    ids, points = gather_points(scene)
    ends = ids.searchsorted(tracks.ids), ids.searchsorted(tracks.ids, "right")
    runs = [
        [
            voxelise(grid, points[start:end], pose) if exists else ()
            for pose, exists in zip(tracks.poses[n], tracks.exists[n], strict=True)
        ]
        for n, (start, end) in enumerate(zip(*ends, strict=True))
    ]
    return resolve_overlaps(
        sort_and_deduplicate(Masks.from_voxel_lists(runs, tracks.exists.shape[1]))
    )


@lru_cache(maxsize=32)
def gather_points(scene: SensorScene) -> tuple[NDArray, NDArray]:
    """Return (P,) ascending track ids and (P, 3) points in box frames, from all keyframes."""
    boxes = scene.get_boxes(slice(0, len(scene.tokens)))
    box_from_lidar = (
        np.linalg.inv(to_pose_matrices(boxes["pose"])) @ scene.world_from_ego[boxes["frame"]]
    )
    centres, ids, points = np.linalg.inv(box_from_lidar)[:, :3, 3], [], []
    for frame, path in enumerate(scene.get_files(LIDAR)):
        in_frame = boxes["frame"] == frame
        half_sizes = boxes["size"][in_frame] / 2
        _, box, local = find_points_in_boxes(
            read_sweep(path), box_from_lidar[in_frame], centres[in_frame], half_sizes
        )
        ids.append(boxes["track"][in_frame][box])
        points.append(local)
    track, local = np.concatenate(ids).astype(np.int64), np.concatenate(points)
    x, y, z = (np.floor(local / MERGE_CELL).astype(np.int64) & 0xFFF).T
    _, kept = np.unique(track << 36 | x << 24 | y << 12 | z, return_index=True)
    return track[kept], local[kept]


def read_sweep(path: str) -> NDArray[np.float32]:
    """Return (P, 5) rows of x, y, z in the LiDAR frame, intensity and ring."""
    try:
        if Path(path).stat().st_size > MAX_SWEEP_BYTES:
            raise Occ4dError(f"{path} is larger than {MAX_SWEEP_BYTES >> 20} MiB. Use one sweep.")
        content = np.fromfile(path, np.uint8)
    except FileNotFoundError:
        raise Occ4dError(f"{path} is missing. Restore it from the download.") from None
    except OSError as error:
        raise Occ4dError(f"Can't read {path} ({error.strerror}). Download it again.") from None
    if content.size == 0 or content.size % 20:
        raise Occ4dError(f"{path} is truncated or is not a nuScenes sweep. Download it again.")
    return content.view(np.float32).reshape(-1, 5)


@helper
def find_points_in_boxes(
    points: NDArray, box_from_lidar: NDArray, centres: NDArray, half_sizes: NDArray
) -> tuple[NDArray, NDArray, NDArray]:
    """Return, for each point inside a box, its index, the first such box and its position in it."""
    # A spatial hash of 2 m cells lists the boxes near each point.
    nearby_boxes = np.empty((64, 64, len(centres)), np.int32)
    box_counts = np.zeros((64, 64), np.int32)
    for box, (x, y, _) in enumerate(centres):
        radius = min(np.sqrt((half_sizes[box] ** 2).sum()), 60)
        for row in range(int((x - radius) // 2), int((x + radius) // 2) + 1):
            for column in range(int((y - radius) // 2), int((y + radius) // 2) + 1):
                nearby_boxes[row & 63, column & 63, box_counts[row & 63, column & 63]] = box
                box_counts[row & 63, column & 63] += 1
    box_indices, local = np.empty(len(points), np.int32), np.empty((len(points), 3), np.float32)
    rows, point_count = np.empty_like(box_indices), 0
    for point in range(len(points)):
        x, y, z = points[point, 0], points[point, 1], points[point, 2]
        row, column = int(np.floor(x / 2)) & 63, int(np.floor(y / 2)) & 63
        for entry in range(box_counts[row, column]):
            box, m = nearby_boxes[row, column, entry], box_from_lidar
            for i in range(3):
                local[point_count, i] = (
                    m[box, i, 0] * x + m[box, i, 1] * y + m[box, i, 2] * z + m[box, i, 3]
                )
                if not abs(local[point_count, i]) <= half_sizes[box, i]:
                    break
            else:
                rows[point_count], box_indices[point_count] = point, box
                point_count += 1
                break
    return rows[:point_count], box_indices[:point_count], local[:point_count].copy()
