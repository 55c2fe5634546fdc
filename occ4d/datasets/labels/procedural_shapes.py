"""Built-in class shapes, each a union of side profiles extruded across its width.

Lengths are in metres: x from the rear, y from the centre line, z from the ground.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Outline = Sequence[tuple[float, float]]  # (x, z) from rear to front


@dataclass(frozen=True)
class Part:
    """The solid between two outlines, mirrored about the centre line.

    Attributes:
        width: overall, at the part's lowest point.
        gap: the width of what is left out of the middle, to make a pair of wheels or legs.
        taper: the width at the highest point, as a fraction of `width`.
        roundness: of the plan, from 0 (a rectangle) to 1 (an ellipse).
    """

    top: Outline
    bottom: Outline
    width: float
    gap: float = 0
    taper: float = 1
    roundness: float = 0

    def contains(self, x: NDArray, y: NDArray, z: NDArray) -> NDArray[np.bool_]:
        (top_x, top_z), (bottom_x, bottom_z) = np.transpose(self.top), np.transpose(self.bottom)
        profile = (z <= np.interp(x, top_x, top_z, -1, -1)) & (
            z >= np.interp(x, bottom_x, bottom_z)
        )
        half = np.interp(z, [bottom_z.min(), top_z.max()], [1, self.taper]) * self.width / 2
        if self.roundness:
            along = abs(np.interp(x, top_x[[0, -1]], [-1, 1]))
            half = half * (1 - along ** (2 / self.roundness)) ** (self.roundness / 2)
        return profile & (abs(y) <= half) & (abs(y) >= self.gap / 2)


def voxelise_parts(
    parts: Sequence[Part], cells: tuple[int, int, int]
) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """Return the union of `parts` on `cells` over their bounding box, and that box's (3,) size."""
    length, height = np.concatenate([part.top for part in parts]).max(0)
    width = max(part.width for part in parts)
    x, y, z = np.ix_(*((np.arange(count) + 0.5) / count for count in cells))
    inside = [part.contains(x * length, (y - 0.5) * width, z * height) for part in parts]
    return np.logical_or.reduce(inside), np.array([length, width, height])


def _build_body(top: Outline, floor: float, width: float, **options: float) -> Part:
    return Part(top, [(0, floor)], width, **options)


def _build_block(
    rear: float, front: float, floor: float, roof: float, width: float, **options: float
) -> Part:
    return _build_body([(rear, roof), (front, roof)], floor, width, **options)


def _build_wheels(
    axles: Sequence[float], radius: float, width: float, gap: float = 0
) -> list[Part]:
    rim = radius * np.exp(1j * np.linspace(np.pi, 0, 13))
    return [
        Part(
            [(axle + p.real, radius + p.imag) for p in rim],
            [(axle + p.real, radius - p.imag) for p in rim],
            width,
            gap,
        )
        for axle in axles
    ]


def _build_car(
    body: Outline, cabin: Outline, width: float, axles: Sequence[float], radius: float
) -> list[Part]:
    return [
        _build_body(body, 0.6 * radius, width, roundness=0.2),
        _build_body(cabin, min(cabin[0][1], cabin[-1][1]) - 0.1, 0.95 * width, taper=0.75),
        *_build_wheels(axles, radius, 0.98 * width, width - 0.5),
    ]


def _build_lorry(length: float, axles: Sequence[float], cab_height: float) -> list[Part]:
    """Return a chassis with a flat-fronted cab on its last 1.9 m."""
    cab = [(length - 1.9, cab_height), (length - 0.35, cab_height), (length, 1.6)]
    return [
        _build_body(cab, 0.45, 2.35, taper=0.9),
        _build_block(0, length - 1.9, 0.5, 1.1, 1.2),
        *_build_wheels(axles, 0.5, 2.4, 1.3),
    ]


def _build_rider(seat_x: float, seat_z: float, handlebar_distance: float) -> list[Part]:
    """Return a person seated at (x, z), leaning to handlebars `handlebar_distance` ahead."""

    def translate(*outline: tuple[float, float]) -> Outline:
        return [(seat_x + x, seat_z + z) for x, z in outline]

    return [
        _build_body(translate((-0.15, 0.15), (0.05, 0.55), (0.3, 0.55)), seat_z, 0.42),
        _build_body(
            translate((0.12, 0.72), (0.22, 0.8), (0.34, 0.72)), seat_z + 0.55, 0.2, roundness=1
        ),
        Part(
            translate((0.15, 0.55), (handlebar_distance, 0.2)),
            translate((0.15, 0.4), (handlebar_distance, 0.1)),
            0.56,
            0.36,
        ),
        Part(translate((0, 0.1), (0.42, -0.05)), translate((0, -0.1), (0.25, -0.6)), 0.48, 0.18),
    ]


def _build_person(stride: float) -> list[Part]:
    """Return an upright person, whose feet span `stride` from heel to toe."""
    x = stride / 2
    legs = [(0, 0.08), (x - 0.12, 0.9), (x + 0.12, 0.9), (stride, 0.08)]
    crotch = [(0.2, 0), (x, 1.6 * max(x - 0.2, 0)), (stride - 0.2, 0)] if x > 0.2 else [(0, 0)]
    return [
        Part(legs, crotch, 0.4, gap=0.05),
        _build_block(x - 0.14, x + 0.14, 0.8, 1.48, 0.44, roundness=0.6),
        _build_block(x - 0.07, x + 0.07, 0.78, 1.44, 0.6, taper=0.85),
        _build_body([(x - 0.1, 1.67), (x, 1.75), (x + 0.12, 1.67)], 1.48, 0.18, roundness=1),
    ]


_BICYCLE = [
    *_build_wheels([0.34, 1.41], 0.34, 0.08),
    Part([(0.35, 0.4), (0.6, 0.85), (1.3, 0.9)], [(0.35, 0.3), (0.8, 0.28), (1.3, 0.7)], 0.1),
    _build_block(0.45, 0.72, 0.85, 0.98, 0.18),
    _build_block(1.2, 1.3, 0.6, 1.0, 0.1),
    _build_block(1.18, 1.3, 0.98, 1.06, 0.58),
]
_MOTORCYCLE = [
    *_build_wheels([0.32, 1.78], 0.32, 0.18),
    Part(
        [(0.05, 0.92), (0.8, 0.8), (1.2, 1.0), (1.6, 1.05), (1.68, 1.25), (1.9, 0.85)],
        [(0.05, 0.7), (0.65, 0.2), (1.35, 0.2), (1.9, 0.7)],
        0.55,
        roundness=0.6,
    ),
    _build_block(1.38, 1.52, 1.0, 1.1, 0.78),
]

# The box of a two-wheeler includes its rider, if any, so its height selects the variant.
PARTS: dict[str, dict[str, list[Part]]] = {
    "bicycle": dict(parked=_BICYCLE, ridden=[*_BICYCLE, *_build_rider(0.6, 0.95, 0.65)]),
    "bus": dict(
        city=[
            _build_body([(0, 3.0), (0.3, 3.2), (11.5, 3.2), (12, 1.4)], 0.35, 2.55, taper=0.94),
            *_build_wheels([3.3, 9.3], 0.5, 2.5, 1.4),
        ],
        minibus=[
            _build_body([(0, 2.7), (5.4, 2.7), (6.2, 1.45), (7, 1.05)], 0.35, 2.1, taper=0.88),
            *_build_wheels([1.7, 5.9], 0.38, 2.05, 1.4),
        ],
    ),
    "car": dict(
        saloon=_build_car(
            [(0, 0.85), (0.2, 1.02), (3.5, 0.98), (4.45, 0.8), (4.7, 0.58)],
            [(0.55, 1.0), (1.4, 1.42), (2.1, 1.46), (2.75, 1.42), (3.55, 0.97)],
            1.82,
            [1.0, 3.8],
            0.33,
        ),
        hatchback=_build_car(
            [(0, 0.8), (0.1, 1.0), (3.15, 0.98), (3.8, 0.82), (4.0, 0.6)],
            [(0.1, 1.0), (0.55, 1.45), (1.7, 1.52), (2.4, 1.46), (3.2, 0.97)],
            1.74,
            [0.68, 3.2],
            0.31,
        ),
        suv=_build_car(
            [(0, 0.95), (0.1, 1.18), (3.5, 1.15), (4.5, 1.02), (4.7, 0.75)],
            [(0.1, 1.16), (0.5, 1.74), (2.0, 1.8), (2.85, 1.74), (3.55, 1.14)],
            1.92,
            [0.98, 3.78],
            0.38,
        ),
    ),
    "construction_vehicle": dict(
        loader=[
            _build_body([(0, 1.9), (2.2, 2.2), (4.6, 1.5)], 0.5, 1.9),
            _build_body([(2.2, 3.3), (3.5, 3.3), (3.8, 2.0)], 1.7, 1.6, taper=0.9),
            Part([(4.2, 2.1), (6.0, 1.0)], [(4.2, 1.3), (6.0, 0.3)], 1.2),
            _build_body([(5.8, 1.2), (6.2, 1.3), (7.0, 0.15)], 0, 2.7),
            *_build_wheels([1.6, 4.5], 0.75, 2.6, 1.4),
        ],
        crane=[
            *_build_lorry(9.5, [1.5, 2.8, 7.9], 2.7),
            _build_block(0, 7.6, 1.0, 1.5, 2.5),
            _build_block(0.4, 3.4, 1.5, 2.8, 2.3),
            Part([(0.6, 3.3), (9.5, 3.6)], [(0.6, 2.5), (9.5, 3.0)], 0.9),
        ],
    ),
    "motorcycle": dict(parked=_MOTORCYCLE, ridden=[*_MOTORCYCLE, *_build_rider(0.8, 0.85, 0.65)]),
    "pedestrian": dict(standing=_build_person(0.32), walking=_build_person(0.75)),
    "trailer": dict(
        semi=[
            _build_block(0, 13, 1.15, 4.0, 2.55),
            _build_block(0.2, 9.5, 0.7, 1.15, 1.2),
            *_build_wheels([1.9, 3.2, 4.5], 0.52, 2.5, 1.4),
        ],
        small=[
            _build_block(0, 3.2, 0.45, 2.2, 1.8),
            _build_block(3.2, 4.2, 0.4, 0.58, 0.3),
            *_build_wheels([1.4], 0.33, 2.1, 1.6),
        ],
    ),
    "truck": dict(
        pickup=_build_car(
            [(0, 1.35), (4.3, 1.3), (5.55, 1.2), (5.7, 0.85)],
            [(1.9, 1.3), (2.1, 1.92), (3.6, 1.92), (4.35, 1.28)],
            2.03,
            [1.2, 4.75],
            0.42,
        ),
        box=[*_build_lorry(7.5, [1.9, 6.3], 2.6), _build_block(0, 5.5, 1.0, 3.4, 2.45)],
        tipper=[*_build_lorry(9.0, [1.5, 2.8, 7.6], 3.0), _build_block(0, 6.9, 1.1, 2.7, 2.5)],
    ),
}
