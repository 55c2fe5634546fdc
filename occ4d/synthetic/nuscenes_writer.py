"""Scenes in the nuScenes and nuScenes-Occupancy layouts."""

import json
from collections.abc import Collection
from pathlib import Path

import numpy as np
from PIL import Image

from occ4d.fileio.files import atomic_path, write_json
from occ4d.synthetic.directory import RELEASE, SETTINGS, get_occupancy_path
from occ4d.synthetic.occupancy import iter_occupancy_frames
from occ4d.synthetic.records import make_scene_token
from occ4d.synthetic.rig import CAMERAS, LIDAR
from occ4d.synthetic.scene import Scene
from occ4d.synthetic.sensors import Scan, cast_sensor_rays, count_pixels, simulate_lidar
from occ4d.synthetic.shading import shade
from occ4d.synthetic.stage import RenderScene, build_render_scene
from occ4d.synthetic.tables import (
    MAP,
    Tables,
    build_sample_data,
    build_scene_tables,
    build_shared_tables,
)

_QUALITY = 90


def write_sensors(root: Path, scene: Scene, parts: Collection[str]) -> Tables:
    """Write a scene's `cameras` and `lidar` and return its `tables`, each if it is in `parts`."""
    stage = build_render_scene(scene)
    scans = simulate_lidar(scene, stage)
    if "lidar" in parts:
        _write_lidar(root, scene, scans)
    if "cameras" not in parts and "tables" not in parts:
        return {}
    visible = _render_cameras(scene, stage, root if "cameras" in parts else None)
    return build_scene_tables(scene, scans, visible) if "tables" in parts else {}


def write_tables(
    root: Path, scenes: list[Tables], splits: dict[str, list[str]], settings: dict[str, int]
) -> None:
    """Write the tables of all scenes, the map and the splits, and last the settings."""
    tables = {name: [row for scene in scenes for row in scene[name]] for name in scenes[0]}
    for name, rows in (tables | build_shared_tables(tables["log"])).items():
        with atomic_path(root / RELEASE / f"{name}.json") as temporary_path:
            temporary_path.write_text(json.dumps(rows, separators=(",", ":"), allow_nan=False))
    with atomic_path(root / MAP) as temporary_path:
        Image.new("L", (16, 16)).save(temporary_path)
    write_json(root / RELEASE / "splits.json", splits)
    write_json(root / SETTINGS, settings)


def _render_cameras(scene: Scene, stage: RenderScene, root: Path | None) -> np.ndarray:
    """Return the (frames, actors) fractions of unoccluded pixels. Save the images under `root`."""
    pixels = np.zeros((len(scene.timestamps), 2, stage.town_from_owner.shape[1]))
    for camera in CAMERAS:
        rows = build_sample_data(scene, camera)
        for frame, (town_from_fan, hits) in enumerate(cast_sensor_rays(scene, stage, camera)):
            pixels[frame] += count_pixels(stage, hits)
            if root is not None:
                image = Image.fromarray(shade(stage, camera.fan, town_from_fan, hits))
                with atomic_path(root / rows[frame]["filename"]) as temporary_path:
                    image.save(temporary_path, quality=_QUALITY)
    return (pixels[:, 0] / np.maximum(pixels[:, 1], 1))[:, 1 : 1 + len(scene.actors)]


def _write_lidar(root: Path, scene: Scene, scans: list[Scan]) -> None:
    frames = zip(
        build_sample_data(scene, LIDAR), scans, iter_occupancy_frames(scene, scans), strict=True
    )
    for row, returns, voxels in frames:
        with atomic_path(root / row["filename"]) as temporary_path:
            returns.points.tofile(temporary_path)
        with atomic_path(
            root / get_occupancy_path(make_scene_token(scene), row["token"])
        ) as temporary_path:
            np.save(temporary_path, voxels)
