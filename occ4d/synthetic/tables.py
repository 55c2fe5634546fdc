"""The rows of the nuScenes tables."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from occ4d.synthetic.records import (
    make_sample_tokens,
    make_scene_token,
    make_token,
    serialise_poses,
)
from occ4d.synthetic.rig import HEIGHT, LIDAR, SENSORS, WIDTH, Sensor
from occ4d.synthetic.scene import Scene
from occ4d.synthetic.sensors import Scan

Row = dict[str, Any]
Tables = dict[str, list[Row]]

MAP = "maps/demo-blank.png"
BOX_RANGE = 65.0  # metres from the ego within which actors are annotated
_MARGIN = 0.06  # metres around a body's sides and top, so that its box contains noisy returns
_LEVELS = ("v0-40", "v40-60", "v60-80", "v80-100")
_CATEGORIES = {
    "barrier": "movable_object.barrier",
    "bicycle": "vehicle.bicycle",
    "bus": "vehicle.bus.rigid",
    "car": "vehicle.car",
    "construction_vehicle": "vehicle.construction",
    "motorcycle": "vehicle.motorcycle",
    "others": "movable_object.pushable_pullable",
    "pedestrian": "human.pedestrian.adult",
    "traffic_cone": "movable_object.trafficcone",
    "trailer": "vehicle.trailer",
    "truck": "vehicle.truck",
}


def build_shared_tables(logs: list[Row]) -> Tables:
    """Return the tables that all scenes share."""
    return {
        "attribute": [],
        "category": [
            {"token": make_token(name), "name": name, "description": ""}
            for name in _CATEGORIES.values()
        ],
        "visibility": [
            {"token": str(number), "level": level, "description": ""}
            for number, level in enumerate(_LEVELS, 1)
        ],
        "sensor": [
            {
                "token": make_token(sensor.channel),
                "channel": sensor.channel,
                "modality": "camera" if sensor.is_camera else "lidar",
            }
            for sensor in SENSORS
        ],
        "calibrated_sensor": [
            {
                "token": make_token(sensor.channel, "calibration"),
                "sensor_token": make_token(sensor.channel),
                **serialise_poses(sensor.ego_from_sensor[None])[0],
                "camera_intrinsic": sensor.intrinsic.tolist() if sensor.is_camera else [],
            }
            for sensor in SENSORS
        ],
        "map": [
            {
                "token": make_token(MAP),
                "log_tokens": [log["token"] for log in logs],
                "category": "semantic_prior",
                "filename": MAP,
            }
        ],
    }


def build_scene_tables(scene: Scene, scans: list[Scan], visible: np.ndarray) -> Tables:
    """Return one scene's rows. `visible` is the (frames, actors) fraction of unoccluded pixels."""
    samples, log = make_sample_tokens(scene), make_token(scene.seed, "log")
    date = datetime.fromtimestamp(scene.timestamps[0] / 1e6, UTC).date()
    tracks = list(_iter_tracks(scene, scans, visible))
    return {
        "log": [
            {
                "token": log,
                "logfile": scene.name,
                "vehicle": "demo",
                "date_captured": date.isoformat(),
                "location": "demo-town",
            }
        ],
        "scene": [
            {
                "token": make_scene_token(scene),
                "log_token": log,
                "nbr_samples": len(samples),
                "first_sample_token": samples[0],
                "last_sample_token": samples[-1],
                "name": scene.name,
                "description": "Synthetic",
            }
        ],
        "sample": _add_links(
            [
                {"token": sample, "timestamp": time, "scene_token": make_scene_token(scene)}
                for sample, time in zip(samples, scene.timestamps.tolist(), strict=True)
            ]
        ),
        "sample_data": [row for sensor in SENSORS for row in build_sample_data(scene, sensor)],
        "ego_pose": [row for sensor in SENSORS for row in _build_ego_poses(scene, sensor)],
        "instance": [instance for instance, _ in tracks],
        "sample_annotation": [row for _, rows in tracks for row in rows],
    }


def build_sample_data(scene: Scene, sensor: Sensor) -> list[Row]:
    """Return a sensor's `build_sample_data` row for each frame."""
    channel, camera, rows = sensor.channel, sensor.is_camera, []
    for sample, time in zip(
        make_sample_tokens(scene), (scene.timestamps + sensor.delay).tolist(), strict=True
    ):
        name = f"{scene.name}__{channel}__{time}.{'jpg' if camera else 'pcd.bin'}"
        rows.append(
            {
                "token": make_token(sample, channel),
                "sample_token": sample,
                "ego_pose_token": make_token(sample, channel),
                "calibrated_sensor_token": make_token(channel, "calibration"),
                "timestamp": time,
                "fileformat": "jpg" if camera else "pcd",
                "is_key_frame": True,
                "height": HEIGHT if camera else 0,
                "width": WIDTH if camera else 0,
                "filename": f"samples/{channel}/{name}",
            }
        )
    return _add_links(rows)


def _build_ego_poses(scene: Scene, sensor: Sensor) -> list[Row]:
    poses = serialise_poses(
        scene.world_from_town @ sensor.interpolate_poses(scene, scene.town_from_ego)
    )
    return [
        {"token": row["ego_pose_token"], "timestamp": row["timestamp"], **pose}
        for row, pose in zip(build_sample_data(scene, sensor), poses, strict=True)
    ]


def _iter_tracks(
    scene: Scene, scans: list[Scan], visible: np.ndarray
) -> Iterator[tuple[Row, list]]:
    """Yield each actor's instance row and annotations, from its first to last frame in range."""
    samples = make_sample_tokens(scene)
    levels = np.digitize(visible, (0.4, 0.6, 0.8)) + 1
    lidar_from_town = np.linalg.inv(scene.town_from_ego @ LIDAR.ego_from_sensor)
    clouds = [KDTree(scan.points[:, :3], 64, balanced_tree=False) for scan in scans]
    for index, actor in enumerate(scene.actors):
        offsets = (actor.town_from_actor - scene.town_from_ego)[:, :2, 3]
        near = np.flatnonzero(np.hypot(*offsets.T) < BOX_RANGE)
        size = np.add(actor.body.size, (2 * _MARGIN, 2 * _MARGIN, _MARGIN)).round(3)
        town_from_box = actor.town_from_actor.copy()
        town_from_box[..., 3] += town_from_box[..., 2] * size[2] / 2
        poses = serialise_poses(scene.world_from_town @ town_from_box, decimals=6)
        lidar_from_box = lidar_from_town @ town_from_box
        instance = make_token(scene.seed, "actor", index)
        rows = [
            {
                "token": make_token(instance, frame),
                "sample_token": samples[frame],
                "instance_token": instance,
                "visibility_token": str(levels[frame, index]),
                "attribute_tokens": [],
                **poses[frame],
                "size": size[[1, 0, 2]].tolist(),
                "num_lidar_pts": _count_inside(clouds[frame], lidar_from_box[frame], size / 2),
                "num_radar_pts": 0,
            }
            for frame in range(near[0], near[-1] + 1)
        ]
        summary = {
            "token": instance,
            "category_token": make_token(_CATEGORIES[actor.body.label]),
            "nbr_annotations": len(rows),
            "first_annotation_token": rows[0]["token"],
            "last_annotation_token": rows[-1]["token"],
        }
        yield summary, _add_links(rows)


def _count_inside(cloud: KDTree, cloud_from_box: np.ndarray, half: np.ndarray) -> int:
    centre = cloud_from_box[:3, 3]
    near = cloud.data[cloud.query_ball_point(centre, np.sqrt(half @ half))]
    return int((abs((near - centre) @ cloud_from_box[:3, :3]) <= half).all(axis=1).sum())


def _add_links(rows: list[Row]) -> list[Row]:
    """Return the rows with `prev` and `next` tokens that link them in order."""
    tokens = ["", *(row["token"] for row in rows), ""]
    return [row | {"prev": tokens[i], "next": tokens[i + 2]} for i, row in enumerate(rows)]
