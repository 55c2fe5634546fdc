"""Generation of a scene from a seed."""

import zlib

import numpy as np
from numpy.random import Generator
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from occ4d.datasets.readers.occ3d_classes import FRAME_PERIOD
from occ4d.synthetic.driving import WARM_UP, Traveller, simulate_traffic
from occ4d.synthetic.irregularity import add_drift, sample_position_noise
from occ4d.synthetic.routes import STEP
from occ4d.synthetic.scene import Actor, Scene, Terrain
from occ4d.synthetic.scenery import Scenery
from occ4d.synthetic.styles import DEFAULT_TRAFFIC, TrafficStyle, get_style, sample_uniform
from occ4d.synthetic.town import Town
from occ4d.synthetic.traffic import TOP_SPEED, make_ego, make_traffic

_MAX_ACTOR_DISTANCE = (
    60.0  # metres; a scene leaves out actors that never come this close to the ego
)
_EPOCH = 1_600_000_000_000_000  # microseconds
_YEAR = 365 * 86_400 * 1_000_000
_REAR_AXLE = 0.2  # fraction of the ego's length ahead of its tail, where nuScenes has the origin


def generate_scene(
    seed: int,
    split: str,
    index: int,
    frames: int = 40,
    period: float = FRAME_PERIOD,
    traffic: str = DEFAULT_TRAFFIC,
) -> Scene:
    """Generate scene `index` of a split. The result depends only on these arguments.

    Its frames are about `period` seconds apart. `traffic` is `regular` or `varied`.
    """
    style = get_style(traffic)
    rng = np.random.default_rng([seed, zlib.crc32(split.encode()), index])
    # Keyframes are selected from a 20 Hz LiDAR, occasionally one sweep early or late. At a higher
    # frame rate, every sweep is a frame.
    jitter = rng.choice([-0.05, 0, 0.05], frames, p=[0.03, 0.94, 0.03])
    periods = period + (jitter if period >= FRAME_PERIOD else 0) + rng.normal(0, 4e-4, frames)
    times = (periods.cumsum() - periods[0]).round(6)
    duration = frames * period

    speed_factor = sample_uniform(rng, style.speed_factor)
    extent = TOP_SPEED * (WARM_UP + duration) + 2 * _MAX_ACTOR_DISTANCE
    town = Town(rng, extent, style.block_length)
    terrain = _make_terrain(rng)
    ego = make_ego(rng, town, style, speed_factor, duration)
    travellers = [ego, *make_traffic(rng, town, style, speed_factor, ego, duration)]
    progress = simulate_traffic(travellers, times)
    town_from_ego = _compute_ego_poses(rng, terrain, ego, progress[0])
    route = town_from_ego[:, :2, 3]

    actors, swept = [], []
    for traveller, metres in zip(travellers, progress, strict=True):
        if np.isnan(metres[0]):
            continue
        if traveller.bodies[0].label not in ("pedestrian", "bicycle"):
            first, last = int(metres[0] / STEP), int((metres[-1] + traveller.length) / STEP)
            swept.append(traveller.route.xy[first : last + 1])
        if traveller is not ego:
            tracks = _compute_tracks(rng, style, traveller, metres, times)
            for body, (xy, yaw) in zip(traveller.bodies, tracks, strict=True):
                if np.hypot(*(xy - route).T).min() < _MAX_ACTOR_DISTANCE:
                    actors.append(Actor(body, terrain.compute_ground_poses(xy, yaw)))
    scenery = Scenery(rng, town, terrain, route, style)
    actors += _select_parked_actors(scenery, terrain, np.concatenate(swept), route)

    world_from_town = np.eye(4)
    world_from_town[:3, :3] = Rotation.from_euler("z", rng.uniform(-np.pi, np.pi)).as_matrix()
    world_from_town[:2, 3] = rng.uniform(600, 2400, 2)
    return Scene(
        name=f"demo-{split}-{index:04d}",
        seed=int(rng.integers(2**63)),
        timestamps=_EPOCH + rng.integers(_YEAR) + np.rint(times * 1e6).astype(np.int64),
        world_from_town=world_from_town,
        town_from_ego=town_from_ego,
        terrain=terrain,
        ground_class=town.classify_ground,
        map_value=town.classify_map,
        solids=tuple(scenery.solids),
        actors=tuple(actors),
    )


def _compute_tracks(
    rng: Generator,
    style: TrafficStyle,
    traveller: Traveller,
    progress: np.ndarray,
    times: np.ndarray,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return `Traveller.compute_tracks`, with the irregularities of `style`."""
    if not style.has_irregular_paths:
        return traveller.compute_tracks(progress)
    tracks = add_drift(rng, traveller).compute_tracks(progress)
    # One sample for all bodies, or a trailer would overlap its tractor.
    noise = sample_position_noise(rng, tracks[0][0], times)
    return [(xy + noise, yaw) for xy, yaw in tracks]


def _make_terrain(rng: Generator) -> Terrain:
    wavenumbers = 2 * np.pi / (np.array([400, 180, 90, 35]) * rng.uniform(0.8, 1.25, 4))
    slopes = np.array([0.03, 0.018, 0.009, 0.004]) * rng.uniform(0.25, 1.3)
    headings, phases = rng.uniform(0, 2 * np.pi, (2, 4))
    wave_vectors = wavenumbers[:, None] * np.stack([np.cos(headings), np.sin(headings)], axis=1)
    return Terrain(wave_vectors, slopes / wavenumbers, phases)


def _compute_ego_poses(
    rng: Generator, terrain: Terrain, ego: Traveller, progress: np.ndarray
) -> np.ndarray:
    """Return (frames, 4, 4) `town_from_ego`, with slight suspension pitch and roll while moving."""
    axle = progress + _REAR_AXLE * ego.length
    behind, position, ahead = ego.route.interpolate(axle + np.array([[-STEP], [0], [STEP]]))
    town_from_ego = terrain.compute_ground_poses(position, np.arctan2(*(ahead - behind).T[::-1]))
    moving = np.minimum(np.diff(progress, prepend=progress[0]) / (5 * FRAME_PERIOD), 1)
    rocking = rng.normal(0, np.radians(0.08), (len(progress), 2)) * moving[:, None]
    town_from_ego[:, :3, :3] @= Rotation.from_euler("xy", rocking).as_matrix()
    return town_from_ego


def _select_parked_actors(
    scenery: Scenery, terrain: Terrain, swept: np.ndarray, route: np.ndarray
) -> list[Actor]:
    """Return the parked objects near `route`, except those near the (n, 2) `swept` points."""
    if not scenery.parked:
        return []
    bodies, xy, yaw = zip(*scenery.parked, strict=True)
    poses = terrain.compute_ground_poses(np.array(xy), yaw)
    length, width, _ = np.array([body.size for body in bodies]).T
    spine = np.linspace(-0.5, 0.5, 7)[:, None, None] * length[:, None] * poses[:, :2, 0] + xy
    is_clear = KDTree(swept).query(spine, distance_upper_bound=5)[0].min(axis=0) > width / 2 + 1.4
    is_selected = is_clear & (KDTree(route).query(xy)[0] < _MAX_ACTOR_DISTANCE)
    return [
        Actor(bodies[i], np.broadcast_to(poses[i], (len(route), 4, 4)))
        for i in np.flatnonzero(is_selected)
    ]
