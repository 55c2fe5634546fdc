"""The reader of nuScenes' LiDAR keyframes, whose points take the classes of their boxes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ4d.datasets.labels.observed import find_points_in_boxes
from occ4d.datasets.labels.tracks import CLASS_OF_CATEGORY
from occ4d.datasets.lidar.log import Cloud, Log, ReaderOptions, read_records
from occ4d.datasets.readers.nuscenes import SensorScene, build_scene
from occ4d.datasets.readers.nuscenes_index import LIDAR, open_index, to_pose_matrices
from occ4d.datasets.readers.nuscenes_tables import choose_release
from occ4d.datasets.readers.occ3d_classes import CLASSES
from occ4d.structures import UNKNOWN_LABEL

# From the LiDAR to the front, rear, left and right of nuScenes' car. Many scenes stand still, so
# that it could not be inferred.
EXTENT = (2.4, 1.8, 1.0, 1.0)
BOX_MARGIN = 0.1  # metres around a box in which points still belong to it
_CLASS_OF_CATEGORY = {
    **{
        category: dict(other_vehicle="car", other_pedestrian="pedestrian").get(name, name)
        for category, name in CLASS_OF_CATEGORY.items()
    },
    "movable_object.barrier": "barrier",
    "movable_object.trafficcone": "traffic_cone",
}


def find_scenes(root: Path, release: str | None) -> list[SensorScene]:
    """Return a release's scenes. Those of which a partial download has no scan are left out."""
    index = open_index(root / choose_release(root, release))
    scenes = [build_scene(root, index, name) for name in index.scenes]
    return [s for s in scenes if any(Path(path).exists() for path in s.get_files(LIDAR))] or scenes


def read_scene(scene: SensorScene, options: ReaderOptions) -> Log:
    paths, world_from_sensor = scene.get_files(LIDAR), np.array(scene.world_from_ego)
    has_boxes = not options.no_labels and len(scene.boxes) > 0
    classes = [_CLASS_OF_CATEGORY.get(category, "others") for category in scene.categories]
    category_labels = np.array(list(map(CLASSES.index, classes)), np.uint8)

    def read_boxes(frame: int, dst_from_world: NDArray) -> tuple[NDArray, NDArray]:
        boxes = scene.get_boxes(slice(frame, frame + 1))
        return boxes, dst_from_world @ to_pose_matrices(boxes["pose"])

    def read_clouds(indices: Sequence[int]) -> Iterator[Cloud]:
        for index in indices:
            points, labels = read_records(Path(paths[index]), index, "<f4", 5)[:, :3], None
            if has_boxes:
                boxes, poses = read_boxes(index, np.linalg.inv(world_from_sensor[index]))
                owners = _find_owners(points, poses, boxes["size"] / 2 + BOX_MARGIN)
                labels = np.append(category_labels[boxes["category"]], np.uint8(UNKNOWN_LABEL))
                labels = labels[owners]
            yield Cloud(paths[index], points, labels)

    def get_boxes(frame: int, ego_from_world: NDArray) -> list[dict[str, Any]]:
        return [
            dict(
                track=box["track"],
                label=classes[box["category"]],
                centre=pose[:3, 3],
                size=box["size"],
                yaw=np.arctan2(pose[1, 0], pose[0, 0]),
            )
            for box, pose in zip(*read_boxes(frame, ego_from_world), strict=True)
        ]

    world_from_car = scene.get_sensor_field(LIDAR, "world_from_ego")[0]
    forward, _, up = (car_from_sensor := np.linalg.inv(world_from_car) @ world_from_sensor[0])[
        :3, :3
    ]
    return Log(
        scene.name,
        np.array(scene.times),
        world_from_sensor,
        read_clouds,
        pose_source="ego_pose.json",
        label_source="boxes" * has_boxes,
        calibration=dict(
            forward=forward.round(4).tolist(),
            up=up.round(4).tolist(),
            height=round(float(car_from_sensor[2, 3]), 3),
            extent=EXTENT,
        ),
        get_boxes=get_boxes if has_boxes else None,
    )


def _find_owners(points: NDArray, sensor_from_box: NDArray, half_sizes: NDArray) -> NDArray:
    """Return (P,) the first of N boxes that contains each point, or -1."""
    rows, boxes, _ = find_points_in_boxes(
        points, np.linalg.inv(sensor_from_box), sensor_from_box[:, :3, 3], half_sizes
    )
    owners = np.full(len(points), -1)
    owners[rows] = boxes
    return owners
