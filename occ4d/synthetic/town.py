"""The street plan.

Streets form a square grid in *plan* coordinates, where lanes and lots are easy to lay out. Two
smooth shears bend the plan into the town frame, which gives curves and skewed junctions.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from occ4d.datasets.readers.occ3d_classes import CLASSES
from occ4d.structures.raster_map import MAP_VALUES

LANE = 3.5  # metres wide
CYCLE_LANE = 1.4
PARKING = 2.6
SIGNAL_CYCLE = 28.0  # seconds
_KERB_RADIUS = 3.0
_LOT_SIZE = 24.0
_DIVIDER = 1.0  # metres wide on a map

# For each land use: its ground class and its relative frequency.
_USES = {
    "house": ("terrain", 3.0),
    "office": ("sidewalk", 2.5),
    "park": ("terrain", 3.0),
    "car_park": ("driveable_surface", 1.0),
    "depot": ("driveable_surface", 0.4),
    "plaza": ("other_flat", 0.3),
}
USES = tuple(_USES)


@dataclass(frozen=True)
class Street:
    """A two-way street along plan axis `axis`, at `centre` on the other axis.

    From the centre line outwards, each side has the widths `median`, `lanes` lanes, a cycle lane,
    `parking`, `verge` and `pavement`, in metres.
    """

    axis: int
    centre: float
    median: float
    lanes: int
    parking: float
    verge: float
    pavement: float

    @property
    def kerb(self) -> float:
        return self.median + self.lanes * LANE + CYCLE_LANE + self.parking

    @property
    def edge(self) -> float:
        return self.kerb + self.verge + self.pavement

    def get_point(self, along: float, across: float) -> tuple[float, float]:
        """Return the plan position at `along`, `across` metres from the centre line."""
        return (self.centre + across, along) if self.axis else (along, self.centre + across)


class Town:
    """Streets, signals and lots, out to `extent` metres from the origin.

    `block_length` bounds the distance between parallel streets, in metres.

    Attributes:
        streets: for each plan axis, the streets along it, in order.
        hand: 1 where traffic keeps right, -1 where it keeps left.
        lots: for each plan axis, the (n, 2) starts and ends of the lots along it.
        uses: for each lot, an index into `USES`.
    """

    def __init__(self, rng: Generator, extent: float, block_length: tuple[float, float]) -> None:
        self.streets = [_generate_streets(rng, axis, extent, block_length) for axis in (0, 1)]
        self.hand = int(rng.choice([-1, 1]))
        self.lots = [_divide_blocks(self.streets[1 - axis]) for axis in (0, 1)]
        probabilities = rng.dirichlet([3 * weight for _, weight in _USES.values()])
        self.uses = rng.choice(len(USES), size=[len(lots) for lots in self.lots], p=probabilities)

        junctions = [len(streets) for streets in self.streets]
        self._signals = rng.uniform(0, SIGNAL_CYCLE, junctions)
        self._signals[rng.random(junctions) < 0.65] = np.nan
        wavenumbers = 2 * np.pi / rng.uniform(140, 320, 2)
        amplitudes = rng.uniform(0, [0.1, 0.35]) / wavenumbers
        self._bends = np.stack([amplitudes, wavenumbers, rng.uniform(0, 2 * np.pi, 2)], 1).tolist()
        self._profiles = [
            np.array([(s.centre, s.median, s.kerb, s.kerb + s.verge, s.edge) for s in streets]).T
            for streets in self.streets
        ]

    def to_town(self, plan: ArrayLike) -> np.ndarray:
        """Bend (..., 2) plan positions into the town frame."""
        xy = np.array(plan, dtype=float)
        xy[..., 0] += self._compute_shear(0, xy[..., 1])
        xy[..., 1] += self._compute_shear(1, xy[..., 0])
        return xy

    def to_plan(self, xy: np.ndarray) -> np.ndarray:
        """Map (..., 2) town positions to the plan; the inverse of `to_town`."""
        plan = xy.copy()
        plan[..., 1] -= self._compute_shear(1, plan[..., 0])
        plan[..., 0] -= self._compute_shear(0, plan[..., 1])
        return plan

    def to_town_pose(self, plan: ArrayLike, yaw: float) -> tuple[np.ndarray, float]:
        """Convert one plan position and yaw to a town position and yaw."""
        position, ahead = self.to_town(np.add(plan, [(0, 0), (np.cos(yaw), np.sin(yaw))]))
        return position, float(np.arctan2(ahead[1] - position[1], ahead[0] - position[0]))

    def get_side(self, street: Street, direction: int) -> int:
        """Return the sign of `across` for traffic that goes up (1) or down (-1) the street."""
        return self.hand * direction * (1 if street.axis else -1)

    def is_in_junction(self, plan: np.ndarray) -> np.ndarray:
        """Return whether (n, 2) plan positions lie between the stop lines of a junction."""
        offset, _, _, _, edge = self._get_cross_sections(plan)
        return (offset < edge + 1).all(axis=0)

    def compute_kerb_distance(self, plan: np.ndarray) -> np.ndarray:
        """Return the distance of (n, 2) plan positions from the road; negative on it."""
        offset, _, kerb, _, _ = self._get_cross_sections(plan)
        return _round_corners(offset - kerb)

    def get_signal_phase(self, plan: np.ndarray, axis: np.ndarray) -> np.ndarray:
        """Return the nearest signal's phase at time 0, in seconds, for travel along (n,) `axis`.

        A cycle starts with green. The phase is NaN where the junction has no signals.
        """
        return self._signals[
            self._find_nearest_street(plan, 0), self._find_nearest_street(plan, 1)
        ] + (axis * SIGNAL_CYCLE / 2)

    def classify_ground(self, xy: np.ndarray) -> np.ndarray:
        """Return the (n,) class indices of the ground at (n, 2) town positions."""
        plan = self.to_plan(xy)
        offset, median, kerb, verge, edge = self._get_cross_sections(plan)
        between_junctions = (offset > edge + 1)[::-1]
        lot = tuple(np.searchsorted(self.lots[axis][1:, 0], plan[:, axis]) for axis in (0, 1))
        lot_ground = np.array([CLASSES.index(ground) for ground, _ in _USES.values()])
        layers = {
            "other_flat": ((offset < median) & between_junctions).any(axis=0),
            "driveable_surface": _round_corners(offset - kerb) < 0,
            "terrain": ((offset < verge) & between_junctions).any(axis=0),
            "sidewalk": (offset < edge).any(axis=0),
        }
        labels = [CLASSES.index(name) for name in layers]
        return np.select(list(layers.values()), labels, lot_ground[self.uses[lot]])

    def classify_map(self, xy: np.ndarray) -> np.ndarray:
        """Return the (n,) indices into `MAP_VALUES` at (n, 2) town positions."""
        plan, ground = self.to_plan(xy), self.classify_ground(xy)
        offset, median, kerb, verge, edge = self._get_cross_sections(plan)
        is_road = ground == CLASSES.index("driveable_surface")
        is_marked = is_road & (offset > edge + 1)[::-1]
        lane_counts = np.stack(
            [
                np.take([street.lanes for street in streets], self._find_nearest_street(plan, axis))
                for axis, streets in enumerate(self.streets)
            ]
        )
        is_between_lanes = (lane_counts > 1) & (np.abs(offset - median - LANE) < _DIVIDER / 2)
        layers = {
            "road divider": (is_marked & (offset < _DIVIDER / 2)).any(axis=0),
            "lane divider": (is_marked & is_between_lanes).any(axis=0),
            # Where one street's pavement continues across the other street.
            "crossing": ((offset > verge) & (offset < edge) & (offset < kerb)[::-1]).any(axis=0),
            "road": is_road,
            "walkway": ground == CLASSES.index("sidewalk"),
        }
        return np.select(list(layers.values()), [MAP_VALUES.index(name) for name in layers])

    def _compute_shear(self, axis: int, other: np.ndarray) -> np.ndarray:
        amplitude, wavenumber, phase = self._bends[axis]
        return amplitude * np.sin(wavenumber * other + phase)

    def _find_nearest_street(self, plan: np.ndarray, axis: int) -> np.ndarray:
        centres = self._profiles[axis][0]
        return np.searchsorted((centres[1:] + centres[:-1]) / 2, plan[:, 1 - axis])

    def _get_cross_sections(self, plan: np.ndarray) -> np.ndarray:
        """Return (5, 2 axes, n) distances from the nearest street's centre line.

        They are those of the point itself, and of the outer edges of the median, road, verge and
        pavement.
        """
        sections = np.stack(
            [
                self._profiles[axis].take(self._find_nearest_street(plan, axis), axis=1)
                for axis in (0, 1)
            ],
            1,
        )
        sections[0] = np.abs(plan.T[::-1] - sections[0])
        return sections


def _round_corners(beyond_kerbs: np.ndarray) -> np.ndarray:
    """Return the distance to the road, from (2, n) distances past two streets' straight kerbs."""
    inside = np.maximum(_KERB_RADIUS - beyond_kerbs, 0)
    return np.minimum(beyond_kerbs.min(axis=0), _KERB_RADIUS - np.sqrt((inside**2).sum(axis=0)))


def _generate_streets(
    rng: Generator, axis: int, extent: float, block_length: tuple[float, float]
) -> list[Street]:
    streets: list[Street] = []
    centre = -extent - rng.uniform(0, 100)
    while not streets or streets[-1].centre < extent:
        avenue = rng.random() < 0.35
        streets.append(
            Street(
                axis,
                centre,
                median=rng.uniform(0.6, 1.4) if avenue and rng.random() < 0.7 else 0.0,
                lanes=2 if avenue else 1,
                parking=PARKING if rng.random() < (0.4 if avenue else 0.75) else 0.0,
                verge=rng.uniform(1.2, 3.0) if rng.random() < 0.55 else 0.0,
                pavement=rng.uniform(2.8, 4.0),
            )
        )
        centre += rng.uniform(*block_length)
    return streets


def _divide_blocks(streets: list[Street]) -> np.ndarray:
    """Return the (n, 2) starts and ends of the lots between parallel streets."""
    lots: list[tuple[float, float]] = []
    for before, after in pairwise(streets):
        start, end = before.centre + before.edge, after.centre - after.edge
        lots += pairwise(np.linspace(start, end, round((end - start) / _LOT_SIZE) + 1))
    return np.array(lots)
