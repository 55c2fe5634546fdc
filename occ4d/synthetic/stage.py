"""A scene's appearance: colours, wheels, windows, shadows, lighting and a ground map."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from occ4d.datasets.readers.occ3d_classes import CLASSES
from occ4d.synthetic.rasters import rasterise_classes
from occ4d.synthetic.scene import Body, Scene, Solid, Vector
from occ4d.synthetic.surfaces import SOLID, stack_owner_poses, to_solid_record

SMOOTH, ROUGH, FACADE, LEAVES, SHADOW = range(5)  # finishes
GROUND_CELLS = 8  # per metre

_COLOURED_SOLID = np.dtype(
    [*SOLID.descr, ("colour", np.float32, 3), ("finish", np.uint8)], align=True
)
# A solid, its RGB colour from 0 to 1, and its finish.
_ColouredSolid = tuple[Solid, np.ndarray | Vector, int]

_GROUNDS = {
    "driveable_surface": (0.36, 0.36, 0.38),
    "other_flat": (0.55, 0.5, 0.45),
    "sidewalk": (0.6, 0.59, 0.56),
    "terrain": (0.36, 0.44, 0.24),
}
_WALLS = [
    (0.75, 0.72, 0.65),
    (0.6, 0.36, 0.28),
    (0.55, 0.57, 0.6),
    (0.85, 0.83, 0.8),
    (0.4, 0.4, 0.42),
]
_GLASS, _TYRE, _BARK = (0.1, 0.13, 0.17), (0.07, 0.07, 0.07), (0.33, 0.26, 0.2)
_LEAF, _SKIN, _ORANGE = (0.25, 0.4, 0.18), (0.85, 0.66, 0.54), (0.9, 0.42, 0.15)
_LAMPS = {1: (0.95, 0.95, 0.85), -1: (0.65, 0.08, 0.06)}  # front and rear
# Class: wheel diameter in metres, and axles as fractions of the length ahead of the centre.
_WHEELS = {
    "car": (0.68, (-0.3, 0.31)),
    "truck": (0.9, (-0.3, 0.36)),
    "bus": (1.0, (-0.27, 0.3)),
    "trailer": (1.0, (-0.34, -0.23)),
    "construction_vehicle": (1.2, (-0.38, -0.03)),
    "bicycle": (0.66, (-0.29, 0.29)),
    "motorcycle": (0.62, (-0.33, 0.33)),
}


@dataclass(frozen=True)
class RenderScene:
    """The geometry and appearance that the sensors render.

    Attributes:
        solids: as in `build_solid_table`, with a `colour` and a `finish`.
        town_from_owner: `stack_owner_poses`, then one more owner for each actor's shadow.
        ground: (x, y) class indices, in cells of 1 / `GROUND_CELLS` metres.
        corner: (2,) town position at which that map starts.
        ground_colours: (classes, 3) RGB from 0 to 1.
        sun: (3,) unit vector towards the sun, in the town frame.
        sky: (2, 3) RGB at the horizon and high up.
    """

    solids: np.ndarray
    town_from_owner: np.ndarray
    ground: np.ndarray
    corner: np.ndarray
    ground_colours: np.ndarray
    sun: np.ndarray
    sky: np.ndarray


def build_render_scene(scene: Scene) -> RenderScene:
    """Choose a scene's appearance, which depends only on its seed."""
    rng = np.random.default_rng([scene.seed, 1])
    groups = [
        [_assign_scenery_colour(rng, solid) for solid in scene.solids],
        *(list(_iter_body_solids(rng, actor.body)) for actor in scene.actors),
        *([_make_shadow(actor.body)] for actor in scene.actors),
    ]
    rows = [
        (*to_solid_record(owner, solid), colour, finish)
        for owner, group in enumerate(groups)
        for solid, colour, finish in group
    ]
    ground_colours = np.zeros((len(CLASSES), 3), np.float32)
    for name, colour in _GROUNDS.items():
        ground_colours[CLASSES.index(name)] = _randomise_colour(rng, colour, 0.015)
    bearing, height = rng.uniform((0, 0.5), (2 * np.pi, 1.2))
    sun = np.append(np.cos(height) * np.array([np.cos(bearing), np.sin(bearing)]), np.sin(height))
    clear, overcast = np.array(
        [[(0.78, 0.85, 0.92), (0.35, 0.55, 0.88)], [(0.8,) * 3, (0.68,) * 3]]
    )
    sky = clear + rng.random() ** 2 * (overcast - clear)
    poses = stack_owner_poses(scene)
    poses = np.concatenate([poses, poses[:, 1:]], axis=1)
    ground = rasterise_classes(scene.ground_class, scene.town_from_ego[:, :2, 3], GROUND_CELLS)
    return RenderScene(np.array(rows, _COLOURED_SOLID), poses, *ground, ground_colours, sun, sky)


def _randomise_colour(rng: Generator, colour: Vector, tint: float = 0.03) -> np.ndarray:
    return np.clip(np.multiply(colour, rng.uniform(0.8, 1.15)) + rng.normal(0, tint, 3), 0, 1)


def _sample_colour(rng: Generator) -> np.ndarray:
    """Sample a paint or clothing colour: mostly grey levels, as in a real street."""
    return np.clip(rng.uniform(0.1, 0.9) + rng.normal(0, rng.choice([0.015, 0.22]), 3), 0.04, 0.95)


def _assign_scenery_colour(rng: Generator, solid: Solid) -> _ColouredSolid:
    girth = min(solid.size[:2])
    if solid.label == "vegetation":
        return (
            (solid, _randomise_colour(rng, _LEAF), LEAVES) if girth > 0.5 else (solid, _BARK, ROUGH)
        )
    return (
        solid,
        _randomise_colour(rng, _WALLS[rng.integers(len(_WALLS))]),
        FACADE if girth > 2 else ROUGH,
    )


def _iter_body_solids(rng: Generator, body: Body) -> Iterator[_ColouredSolid]:
    """Yield a body's parts and trim. All classes but the cone use the same colour distribution."""
    label, (length, width, _), first = body.label, body.size, body.parts[0]
    paint = _randomise_colour(rng, _ORANGE) if label == "traffic_cone" else _sample_colour(rng)
    if label == "pedestrian":
        yield first, paint, ROUGH
        yield _make_band(first, 0.0, 0.55), 0.6 * _sample_colour(rng), ROUGH
        yield body.parts[1], np.multiply(_SKIN, rng.uniform(0.35, 1.05)), SMOOTH
    else:
        for part in body.parts:
            two_tone = label in ("truck", "bicycle", "motorcycle") and rng.random() < 0.6
            yield part, _sample_colour(rng) if two_tone else paint, SMOOTH
    if label in _WHEELS:
        diameter, axles = _WHEELS[label]
        side = first.size[1] / 2 - 0.05
        for x in axles:
            for y in (-side, side):
                centre = (x * length, y, diameter / 2)
                yield (
                    Solid(label, centre, (diameter, 0.18, diameter), ellipsoid=True),
                    _TYRE,
                    SMOOTH,
                )
    if label in ("car", "truck", "bus", "construction_vehicle"):
        yield from _iter_windows(body)
    if label in ("car", "truck", "bus"):
        for end, part in ((-1, first), (1, first if label == "car" else body.parts[-1])):
            z = part.centre[2] - part.size[2] / 2 + 0.5
            for y in (-0.34 * width, 0.34 * width):
                lamp = Solid(label, (end * length / 2, y, z), (0.03, 0.18 * width, 0.16))
                yield lamp, _LAMPS[end], SMOOTH


def _make_shadow(body: Body) -> _ColouredSolid:
    """Return a thin slab under a body, which is rendered as darkened ground."""
    length, width, _ = body.size
    return Solid(body.label, (0, 0, 0), (length + 0.5, width + 0.5, 0.06)), (0, 0, 0), SHADOW


def _iter_windows(body: Body) -> Iterator[_ColouredSolid]:
    """Yield two crossed slabs of glass through the cabin, which leave its corners as pillars."""
    cabin = body.parts[min(1, len(body.parts) - 1)]
    if body.label == "truck" and cabin.centre[2] < 0.4 * body.size[2]:  # a van's bonnet
        (x, y, z), (length, width, height) = body.parts[0].centre, body.parts[0].size
        cabin = Solid("truck", (x + 0.35 * length, y, z), (0.3 * length, width, height))
    glass = _make_band(cabin, 0.1, 0.85) if body.label == "car" else _make_band(cabin, 0.52, 0.88)
    length, width, height = glass.size
    for size in ((length - 0.3, width, height), (length, width - 0.25, height)):
        yield replace(glass, size=size), _GLASS, SMOOTH


def _make_band(part: Solid, bottom: float, top: float) -> Solid:
    """Return a layer 1 cm thick round a box, between two fractions of its height."""
    (x, y, z), (length, width, height) = part.centre, part.size
    centre = (x, y, z + height * (bottom + top - 1) / 2)
    return Solid(part.label, centre, (length + 0.02, width + 0.02, height * (top - bottom)))
