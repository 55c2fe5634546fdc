"""The sizes and shapes of vehicles, people and other movable objects."""

from collections.abc import Mapping

from numpy.random import Generator

from occ4d.synthetic.scene import Body, Solid

# A part is a box: (rear, front, width, bottom, top) as fractions of the body's size.
_FULL_BOX = [(0, 1, 1, 0, 1)]
_BIKE = [(0, 1, 0.3, 0, 0.8), (0.7, 0.8, 1, 0.8, 1)]
_RIDDEN = [(0, 1, 0.4, 0, 0.5), (0.3, 0.65, 0.9, 0.5, 1)]

# Model: class, typical length, width and height in metres, parts.
_MODELS: dict[str, tuple[str, tuple[float, float, float], list]] = {
    "saloon": ("car", (4.6, 1.85, 1.5), [(0, 1, 1, 0.12, 0.62), (0.18, 0.7, 0.85, 0.62, 1)]),
    "estate": ("car", (4.5, 1.9, 1.75), [(0, 1, 1, 0.12, 0.6), (0.02, 0.72, 0.9, 0.6, 1)]),
    "van": ("truck", (5.6, 2.0, 2.3), [(0, 0.82, 1, 0.12, 1), (0.82, 1, 1, 0.12, 0.55)]),
    "lorry": ("truck", (7.2, 2.4, 3.2), [(0, 0.72, 1, 0.2, 1), (0.75, 1, 0.92, 0.1, 0.78)]),
    "tractor": ("truck", (5.8, 2.5, 3.3), [(0, 0.55, 1, 0.05, 0.33), (0.55, 1, 1, 0.1, 1)]),
    "trailer": ("trailer", (11.0, 2.55, 3.7), [(0, 1, 1, 0.3, 1), (0.08, 0.35, 1, 0, 0.3)]),
    "bus": ("bus", (11.2, 2.65, 3.3), [(0, 1, 1, 0.1, 1)]),
    "digger": (
        "construction_vehicle",
        (6.2, 2.4, 3.0),
        [(0, 0.6, 1, 0, 0.55), (0.25, 0.6, 0.6, 0.55, 1), (0.6, 1, 0.2, 0.65, 0.85),
         (0.88, 1, 0.5, 0.1, 0.65)],
    ),
    "bicycle": ("bicycle", (1.7, 0.55, 1.1), _BIKE),
    "cyclist": ("bicycle", (1.75, 0.6, 1.7), _RIDDEN),
    "motorcycle": ("motorcycle", (2.1, 0.75, 1.25), [(0, 1, 0.6, 0, 0.75), _BIKE[1]]),
    "motorcyclist": ("motorcycle", (2.1, 0.8, 1.6), _RIDDEN),
    "pedestrian": ("pedestrian", (0.55, 0.6, 1.72), [(0, 1, 1, 0, 0.85), (0.3, 0.7, 0.4, 0.85, 1)]),
    "barrier": ("barrier", (2.2, 0.5, 1.0), _FULL_BOX),
    "cone": ("traffic_cone", (0.4, 0.4, 0.85), [(0, 1, 1, 0, 0.3), (0.3, 0.7, 0.4, 0.3, 1)]),
    "bin": ("others", (0.75, 0.7, 1.1), _FULL_BOX),
}  # fmt: skip

_SIZE_SPREADS = (0.1, 0.05, 0.08)
# Class: the lowest and highest factors of a varied length, width and height.
_SIZE_FACTORS = {
    "car": ((0.75, 1.35), (0.84, 1.3), (0.88, 1.4)),
    "truck": ((0.7, 1.8), (0.85, 1.25), (0.7, 1.35)),
    "bus": ((0.55, 1.25), (0.78, 1.15), (0.75, 1.4)),
    "trailer": ((0.25, 1.45), (0.65, 1.2), (0.5, 1.25)),
    "construction_vehicle": ((0.35, 1.7), (0.6, 1.25), (0.55, 1.6)),
    "pedestrian": ((0.7, 2.0), (0.7, 1.7), (0.65, 1.2)),
}
_OTHER_SIZE_FACTORS = ((0.7, 1.3), (0.65, 1.5), (0.75, 1.3))


def make_body(rng: Generator, model: str, has_varied_size: bool = False) -> Body:
    """Create a body of type `model`, with a random size around the typical one."""
    label, typical, part_fractions = _MODELS[model]
    if has_varied_size:
        bounds = _SIZE_FACTORS.get(label, _OTHER_SIZE_FACTORS)
        factors = [rng.triangular(low, 1, high) for low, high in bounds]
    else:
        factors = [rng.uniform(1 - spread, 1 + spread) for spread in _SIZE_SPREADS]
    length, width, height = (size * factor for size, factor in zip(typical, factors, strict=True))
    parts = tuple(
        Solid(
            label,
            centre=(length * (rear + front - 1) / 2, 0.0, height * (bottom + top) / 2),
            size=(length * (front - rear), width * width_fraction, height * (top - bottom)),
        )
        for rear, front, width_fraction, bottom, top in part_fractions
    )
    return Body(label, (length, width, height), parts)


def choose_weighted(rng: Generator, weights: Mapping[str, float]) -> str:
    """Return a random key, with a probability proportional to its weight."""
    remainder = rng.uniform(0, sum(weights.values()))
    for key, weight in weights.items():  # noqa: B007
        remainder -= weight
        if remainder < 0:
            break
    return key
