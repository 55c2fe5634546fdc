"""Simulation of the camera and LiDAR measurements of a scene."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from occ4d.synthetic.rays import GROUND, Hits, cast
from occ4d.synthetic.rig import LIDAR, Sensor
from occ4d.synthetic.scene import Scene
from occ4d.synthetic.stage import GROUND_CELLS, SHADOW, RenderScene

_RANGE = 70.0  # metres
_RANGE_NOISE = 0.015  # metres


@dataclass(frozen=True)
class Scan:
    """One LiDAR sweep, without motion distortion.

    Attributes:
        points: (n, 5) float32 x, y, z in the LiDAR frame, intensity from 0 to 255, and ring.
        owners, labels: (n,) each return's owner, as in `stack_owner_poses`, and its class index.
    """

    points: np.ndarray
    owners: np.ndarray
    labels: np.ndarray


def cast_sensor_rays(
    scene: Scene, stage: RenderScene, sensor: Sensor
) -> Iterator[tuple[np.ndarray, Hits]]:
    """Yield each frame's `town_from_fan` and hits, with all poses at the sensor's timestamp."""
    # Shadows do not block LiDAR. They come last, so the other solids keep their indices.
    solids = stage.solids if sensor.is_camera else stage.solids[stage.solids["finish"] != SHADOW]
    egos, owners = (
        sensor.interpolate_poses(scene, p) for p in (scene.town_from_ego, stage.town_from_owner)
    )
    for town_from_fan, town_from_owner in zip(egos @ sensor.ego_from_fan, owners, strict=True):
        yield town_from_fan, cast(sensor.fan, town_from_fan, scene.terrain, solids, town_from_owner)


def count_pixels(stage: RenderScene, hits: Hits) -> np.ndarray:
    """Count each owner's visible pixels, and its pixels without occlusion: (2, owners)."""
    shown = np.bincount(hits.solid.ravel() + 2, minlength=len(stage.solids) + 2)[2:]
    return np.stack([np.bincount(stage.solids["owner"], shown), hits.outline])


def simulate_lidar(scene: Scene, stage: RenderScene) -> list[Scan]:
    """Return each frame's LiDAR returns."""
    rng, fan, scans = np.random.default_rng([scene.seed, 2]), LIDAR.fan, []
    solids = stage.solids
    for town_from_lidar, hits in cast_sensor_rays(scene, stage, LIDAR):
        column, ring = np.nonzero(hits.depth * np.hypot(1, fan.slopes) < _RANGE)
        depth = hits.depth[column, ring] + rng.normal(0, _RANGE_NOISE, len(ring))
        xyz = np.column_stack([fan.headings[column], fan.slopes[ring]]) * depth[:, None]
        xy = xyz @ town_from_lidar[:2, :3].T + town_from_lidar[:2, 3]
        ground = stage.ground[tuple(((xy - stage.corner) * GROUND_CELLS).astype(int).T)]
        solid = hits.solid[column, ring]
        on_solid = solid != GROUND
        brightness = np.where(
            on_solid,
            solids["colour"].mean(axis=1)[solid],
            stage.ground_colours.mean(axis=1)[ground],
        )
        intensity = np.rint(60 * brightness * rng.uniform(0.7, 1.3, len(ring)))
        scans.append(
            Scan(
                points=np.column_stack([xyz, intensity, ring]).astype(np.float32),
                owners=np.where(on_solid, solids["owner"][solid], 0),
                labels=np.where(on_solid, solids["label"][solid], ground),
            )
        )
    return scans
