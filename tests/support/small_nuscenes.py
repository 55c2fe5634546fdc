"""Small nuScenes roots with explicit objects, and a slow reference implementation of labels."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from itertools import product

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from occ4d.datasets.camera_dataset import NuScenesCameraDataset
from occ4d.geometry.grid import Grid

RELEASE, FRAMES, PRESENT = "v1.0-small", 7, 2
GRID = Grid((80, 50, 14), 0.2, (-8.0, -5.0, -1.4))
FILE_ORIGIN = np.array([-51.2, -51.2, -5.0])
FILE_CLASSES = {"vehicle.car": 4, "vehicle.truck": 10}
INTRINSICS = [[1200.0, 0, 810], [0, 1190.0, 470], [0, 0, 1]]


def build_pose(x=0.0, y=0.0, z=0.0, yaw=0.0, pitch=0.0):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = Rotation.from_euler("ZY", [yaw, pitch]).as_matrix(), (x, y, z)
    return matrix


def move(matrix, points):
    return np.reshape(points, (-1, 3)) @ matrix[:3, :3].T + matrix[:3, 3]


@dataclass
class Thing:
    """`poses` are in the world, None where it is not annotated. `size` is l, w, h."""

    poses: list
    size: tuple = (2.0, 1.2, 0.8)
    visibility: tuple = (4,) * FRAMES
    category: str = "vehicle.car"


def build_parked_object(*pose_parameters, **options):
    return Thing([build_pose(*pose_parameters)] * FRAMES, **options)


def write_root(root, things=(), egos=None, points=None, voxels=None, cameras=(), scenes="a"):
    """Write one drive under each name of `scenes`. The LiDAR's poses are `egos`.

    `points` and `voxels` list each frame's sweep (x, y, z) and occupancy rows (z, y, x, class).
    """
    tables = defaultdict(list, instance=[], sample_annotation=[])

    def add(table, token, placed=None, **row):
        if placed is not None:
            x, y, z, w = Rotation.from_matrix(placed[:3, :3]).as_quat()
            row |= dict(translation=placed[:3, 3].tolist(), rotation=[w, x, y, z])
        tables[table].append(dict(row, token=token))

    def prepare_path(name):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    channels = dict.fromkeys(cameras, "camera") | dict(LIDAR_TOP="lidar")
    for channel, modality in channels.items():
        add("sensor", channel, channel=channel, modality=modality)
        lens = INTRINSICS if channel in cameras else []
        add("calibrated_sensor", channel, build_pose(), sensor_token=channel, camera_intrinsic=lens)
    for name in sorted({"animal", *(thing.category for thing in things)}):
        add("category", name, name=name)
    for scene in scenes:
        add("scene", scene, name=scene)
        for t, ego in enumerate(egos or [build_pose()] * FRAMES):
            sample = f"{scene}{t}"
            add("sample", sample, scene_token=scene, timestamp=500_000 * t)
            add("ego_pose", sample, ego)
            links = dict(sample_token=sample, ego_pose_token=sample, is_key_frame=True)
            for channel in channels:
                name = f"samples/{channel}/{sample}.{'jpg' if channel in cameras else 'bin'}"
                file = dict(filename=name, width=1600, height=900, calibrated_sensor_token=channel)
                add("sample_data", f"{channel}-{sample}", **links, **file)
                if channel in cameras:
                    Image.new("RGB", (1600, 900), (200, 100, 30)).save(prepare_path(name))
                elif points is not None:
                    sweep = np.pad(np.reshape(points[t], (-1, 3)), [(0, 0), (0, 2)])
                    sweep.astype(np.float32).tofile(prepare_path(name))
            if voxels is not None:
                directory = f"nuScenes-Occupancy/scene_{scene}/occupancy"
                np.save(prepare_path(f"{directory}/LIDAR_TOP-{sample}.npy"), voxels[t])
        for n, thing in enumerate(things):
            add("instance", f"{scene}-{n}", category_token=thing.category)
            length, width, height = thing.size
            for t, (placed, level) in enumerate(zip(thing.poses, thing.visibility, strict=True)):
                row = dict(sample_token=f"{scene}{t}", instance_token=f"{scene}-{n}")
                row |= dict(size=[width, length, height], visibility_token=str(level))
                if placed is not None:
                    add("sample_annotation", f"{scene}-{n}-{t}", placed, **row)
    for name, rows in tables.items():
        prepare_path(f"{RELEASE}/{name}.json").write_text(json.dumps(rows))
    prepare_path(f"{RELEASE}/splits.json").write_text(json.dumps(dict(val=list(scenes))))
    return root


def build_occupancy_rows(points, label):
    """The rows of an occupancy file for points in its LiDAR frame."""
    cells = np.floor((np.reshape(points, (-1, 3)) - FILE_ORIGIN) / 0.2).astype(np.int64)
    return np.column_stack([cells[:, ::-1], np.full(len(cells), label)])


def open_root(root, grid=GRID, cameras=(), pipeline=(), **options):
    options["serialize_data"] = False  # it runs the garbage collector, which is slow
    return NuScenesCameraDataset(
        root, cameras=cameras, metainfo=dict(grid=asdict(grid)), pipeline=list(pipeline), **options
    )


def get_window_arguments(dataset, index=0):
    record = dataset.get_data_info(index)
    return record["drive"], record["frames"], record["layout"]


def generate_traffic(seed):
    """The arguments of `write_root` for a crowd that overlaps, flickers and leaves the grid."""
    rng = np.random.default_rng(seed)
    start = build_pose(600, 1500, 1, 2.0)
    egos = [
        start @ build_pose(0.4 * (t - 2), 0.1 * t, 0, 0.05 * t, 0.01 * t) for t in range(FRAMES)
    ]
    things = []
    for _ in range(24):
        pose_parameters = rng.uniform((-7, -4, -0.3, -3, -0.1), (7, 4, 0.3, 3, 0.1))
        step = rng.choice([0, 0.3, 1]) * rng.uniform(-1, 1, 5) * (1.6, 1, 0, 0.1, 0)
        poses = [start @ build_pose(*pose_parameters + (t - 2) * step) for t in range(FRAMES)]
        poses = [None if rng.random() < 0.2 else placed for placed in poses]
        size = tuple(rng.uniform((1, 0.6, 0.6), (3, 1.6, 1.2)).astype(np.float32).tolist())
        category = rng.choice([*FILE_CLASSES, "human.pedestrian.adult"], p=(0.6, 0.3, 0.1))
        things.append(Thing(poses, size, tuple(rng.integers(1, 5, FRAMES)), str(category)))
    points = rng.uniform((-9, -6, -1), (9, 6, 1), (FRAMES, 1500, 3)).astype(np.float32)
    voxels = [
        np.vstack([build_occupancy_rows(p[k::3], c) for k, c in enumerate((4, 10, 11))])
        for p in points
    ]
    return dict(things=things, egos=egos, points=points, voxels=voxels)


def compute_reference_boxes(things, egos, rules):
    """Thing's number → frame → pose in the present frame, in the order of the labels."""
    held, tracks = rules in ("cam4docc", "observed"), {}
    first_seen = sorted(
        (t, n) for n, thing in enumerate(things) for t, p in enumerate(thing.poses) if p is not None
    )
    for t, n in product(range(FRAMES), dict.fromkeys(n for _, n in first_seen)):
        thing, placed = things[n], things[n].poses[t]
        if n in tracks:
            before = tracks[n].get(t - 1)
            if held and (placed is None or max(abs(placed - before)[:2, 3]) <= 1):
                placed = before
        elif placed is None or thing.category not in FILE_CLASSES:
            continue
        elif rules != "all":
            late = rules == "observed" and any(p is not None for p in thing.poses[:t])
            if t > PRESENT or thing.visibility[t] == 1 or late:
                continue
        if placed is not None:
            tracks.setdefault(n, {})[t] = placed
    drawn = {}
    for n, track in tracks.items():
        for t, placed in track.items():
            placed = np.linalg.inv(egos[PRESENT]) @ placed
            needed = _get_corners(placed, things[n].size) if held else placed[None, :3, 3]
            if (_get_voxel_indices(needed) >= 0).all() and (
                rules == "all" or t <= PRESENT or n in drawn
            ):
                drawn.setdefault(n, {})[t] = placed
    return drawn


def compute_reference_labels(source, rules, things, egos, points, voxels):
    """Thing's number → frame → its voxels, from one dense grid after another."""
    boxes = compute_reference_boxes(things, egos, rules)
    cells = np.indices(GRID.shape).reshape(3, -1).T
    centres = (cells + 0.5) * 0.2 + GRID.origin
    gathered = _gather_points(things, egos, points) if source == "lidar" else {}
    labels = {n: {} for n in boxes}
    for t in range(FRAMES):
        taken = np.zeros(len(cells), bool)
        for n in [n for n in boxes if t in boxes[n]][:: -1 if source == "inflated" else 1]:
            placed, size = boxes[n][t], things[n].size
            ends = np.round((_get_corners(placed, size) - GRID.origin) / 0.2)
            mask = ((cells >= ends.min(0)) & (cells <= ends.max(0))).all(1)
            if source == "boxes":
                mask = _is_inside(placed, size, centres)
            elif source == "lidar":
                mask = np.isin(np.arange(len(cells)), _get_voxel_indices(move(placed, gathered[n])))
            elif source == "occupancy":
                rows = voxels[t][voxels[t][:, 3] == FILE_CLASSES[things[n].category]]
                present_from_frame = np.linalg.inv(egos[PRESENT]) @ egos[t]
                moved = move(present_from_frame, (rows[:, 2::-1] + 0.5) * 0.2 + FILE_ORIGIN)
                mask &= np.isin(np.arange(len(cells)), _get_voxel_indices(moved))
            if source != "boxes":
                mask &= ~taken
                taken |= mask
            if mask.any():
                labels[n][t] = np.flatnonzero(mask).tolist()
    if rules == "observed":
        return {n: masks for n, masks in labels.items() if {0, 1, 2} <= set(masks)}
    return labels


def _gather_points(things, egos, points):
    """Each thing's points in its own frame: the first in each 5 cm cell."""
    kept = [{} for _ in things]
    for t, ego in enumerate(egos):
        left = move(ego, points[t])
        for object_points, thing in zip(kept, things, strict=True):
            if thing.poses[t] is not None:
                inside = _is_inside(thing.poses[t], thing.size, left)
                for point in move(np.linalg.inv(thing.poses[t]), left[inside]):
                    object_points.setdefault(tuple(point // 0.05), point)
                left = left[~inside]
    return [list(object_points.values()) for object_points in kept]


def _get_corners(placed, size):
    return move(placed, np.array(list(product((-0.5, 0.5), repeat=3))) * size)


def _is_inside(placed, size, points):
    return (abs(move(np.linalg.inv(placed), points)) <= np.divide(size, 2)).all(1)


def _get_voxel_indices(points):
    """Flat voxel indices; -1 outside the grid."""
    cells = np.floor((points - GRID.origin) / 0.2).astype(int)
    inside = ((cells >= 0) & (cells < GRID.shape)).all(1)
    return np.where(inside, np.ravel_multi_index(cells.T, GRID.shape, mode="clip"), -1)
