"""`assess_paths` against exact geometry at every 5 ms, in seeded random worlds."""

import os

import numpy as np
import shapely

from occ4d.apis.queries.scene import CAR as EGO_BOX
from tests.support.query_scenes import CAR, MANMADE, MOTORCYCLE, TIMES, Obstacle, World

WORLD_COUNT = int(os.environ.get("OCC4D_QUERY_WORLDS", 40))
PATH_COUNT = 40
DENSE_TIMES = np.linspace(0, 3, 601)  # 0.2 m apart at 40 m/s
SIZES = [
    (0.4, 0.4, 0.4),
    (0.4, 0.4, 2.5),
    (0.6, 0.6, 1.7),
    (2, 0.8, 1.4),
    (4.4, 1.9, 1.6),
    (9, 2.5, 3),
]


def draw_ego(rng):
    speed = rng.uniform(0, 11)
    return Obstacle(0, 0, (), 0, 0, speed, rng.uniform(-1, 1) * min(0.6, speed / 6, 4 / speed))


def draw_obstacle(rng):
    """It passes near a random ego path at a random time, at up to 29 m/s: 40 m/s head on."""
    time, speed = rng.uniform(0, 3), rng.choice([0, rng.uniform(0, 29)], p=[0.3, 0.7])
    x, y, _ = draw_ego(rng).get_state(time)
    yaw_rate = rng.uniform(-1, 1) * min(0.4, speed / 6, 4 / max(speed, 1))
    label = rng.choice([CAR, MOTORCYCLE]) if speed else rng.choice([CAR, MANMADE])
    size, yaw = SIZES[rng.integers(len(SIZES))], rng.uniform(-np.pi, np.pi)
    passing = Obstacle(
        x + rng.normal(3, 3), y + rng.normal(0, 4), size, label, yaw, speed, yaw_rate
    )
    x, y, yaw = passing.get_state(-time)
    return Obstacle(x, y, size, label, yaw, speed, yaw_rate)


def build_outlines(body, low, high):
    """Return a rectangle's polygon at each of `DENSE_TIMES`."""
    x, y, yaw = (values[:, None] for values in body.get_state(DENSE_TIMES))
    along, across = np.array(
        [[low[0], high[0], high[0], low[0]], [low[1], low[1], high[1], high[1]]]
    )
    cos, sin = np.cos(yaw), np.sin(yaw)
    return shapely.polygons(
        np.dstack([x + cos * along - sin * across, y + sin * along + cos * across])
    )


def draw_obstacles(rng):
    """Return up to four obstacles that do not pass through each other, and their outlines."""
    obstacles, outlines = [], []
    for obstacle in [draw_obstacle(rng) for _ in range(rng.integers(1, 5))]:
        half_size = np.divide(obstacle.size, 2)
        outline = build_outlines(obstacle, -half_size, half_size)
        if not any(shapely.intersects(outline, other).any() for other in outlines):
            obstacles.append(obstacle)
            outlines.append(outline)
    return obstacles, outlines


def test_no_collision_is_missed_and_few_clear_paths_are_flagged():
    missed, late, overestimated, collision_count, is_clear_flagged = [], [], [], 0, []
    for seed in range(WORLD_COUNT):
        rng = np.random.default_rng(seed)
        (obstacles, outlines), egos = (
            draw_obstacles(rng),
            [draw_ego(rng) for _ in range(PATH_COUNT)],
        )
        world = World(obstacles, grade=rng.choice([0.1, -0.1, *rng.uniform(-0.1, 0.1, 3)]))
        prediction = world.build_prediction(egos[0].speed, egos[0].yaw_rate)
        assessment = prediction.assess_paths([np.transpose(ego.get_state(TIMES)) for ego in egos])
        for index, ego in enumerate(egos):
            distances = shapely.distance(build_outlines(ego, *EGO_BOX), outlines).min(0)
            time = assessment.first_collision_time[index]
            if distances.min() == 0:
                collision_count += 1
                missed += [(seed, index)] * int(time == np.inf)
                late += [(seed, index)] * int(time > DENSE_TIMES[distances.argmin()] + 0.05)
            elif distances.min() >= 2:
                is_clear_flagged.append(time < np.inf)
            if distances.min() < 3 and assessment.clearance[index] > distances.min() + 0.7:
                overestimated.append((seed, index))
    print(
        f"{len(missed)} of {collision_count} collisions missed, {len(late)} late; "
        f"{sum(is_clear_flagged)} of {len(is_clear_flagged)} clear paths flagged"
    )
    assert min(collision_count, len(is_clear_flagged)) > 5 * WORLD_COUNT
    assert (missed, late, overestimated) == ([], [], [])
    assert np.mean(is_clear_flagged) < 0.05
