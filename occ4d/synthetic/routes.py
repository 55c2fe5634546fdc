"""Paths along the lanes and pavements of a town."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy.ndimage import uniform_filter1d

from occ4d.synthetic.styles import sample_event
from occ4d.synthetic.town import CYCLE_LANE, LANE, PARKING, Street, Town

STEP = 0.5  # metres between the stations of a route
_MERGE = 11.0  # metres that a parked vehicle takes to reach its lane
_LANE_CHANGE = (18.0, 45.0)  # the shortest and longest, in metres
_JUNCTION_GAP = 12.0  # metres between a lane change and a junction

Point = tuple[float, float]


@dataclass(frozen=True)
class Way:
    """The part of the street that a road user travels on.

    Attributes:
        category: `lane`, `cycle` or `pavement`.
        lane: counted from the centre line. On a pavement, 0 walks with the traffic and 1 against.
        turning: the probability of turning at a junction.
        lane_changing: the probability of changing lane between two junctions.
    """

    category: str
    lane: int = 0
    turning: float = 0.0
    lane_changing: float = 0.0

    def get_lateral_offset(self, town: Town, street: Street, direction: int) -> float:
        """Return the signed distance from the centre line."""
        side = town.get_side(street, direction)
        if self.category == "lane":
            return side * (street.median + (min(self.lane, street.lanes - 1) + 0.5) * LANE)
        if self.category == "cycle":
            return side * (street.kerb - street.parking - CYCLE_LANE / 2)
        return -side * (street.edge - 0.55) if self.lane else side * (street.edge - 1.4)

    def can_turn(self, street: Street, kerbwards: bool) -> bool:
        """Return whether this way can turn towards its kerb (`kerbwards`) or across the street."""
        if self.category == "lane":
            return self.lane >= street.lanes - 1 if kerbwards else self.lane == 0
        return kerbwards or self.category == "pavement"


@dataclass(frozen=True)
class Route:
    """Stations `STEP` apart.

    Attributes:
        xy: (n, 2) town positions.
        shared: (n,) true on sections that other routes cross, where nobody should stand.
        signal_phase: (n,) see `Town.get_signal_phase`.
    """

    xy: np.ndarray
    shared: np.ndarray
    signal_phase: np.ndarray

    def interpolate(self, distance: np.ndarray) -> np.ndarray:
        """Return (..., 2) town positions at (...) metres from the start."""
        stations = np.arange(len(self.xy)) * STEP
        return np.stack([np.interp(distance, stations, axis) for axis in self.xy.T], axis=-1)


def plan_route(
    rng: Generator,
    town: Town,
    way: Way,
    street: Street,
    direction: int,
    along: float,
    length: float,
    parked: float = 0.0,
) -> Route:
    """Plan a random route of about `length` metres, from `along` up (1) or down (-1) a street.

    Its first `parked` metres lie in the parking strip.
    """
    across = way.get_lateral_offset(town, street, direction)
    corners = [street.get_point(along, across)]
    if parked:
        bay = town.get_side(street, direction) * (street.kerb - PARKING / 2)
        corners = [
            street.get_point(along, bay),
            street.get_point(along + direction * (parked + 3), bay),
        ]
        along += direction * (parked + _MERGE)
        corners.append(street.get_point(along, across))
    onward, lane_changes = _sample_corners(rng, town, way, street, direction, along, length)
    corners += onward

    # A moving average rounds the corners.
    radius = round({"lane": 8.0, "cycle": 4.0, "pavement": 1.0}[way.category] / STEP)
    plan = np.pad(
        _resample(np.array(corners)), ((radius, radius), (0, 0)), "reflect", reflect_type="odd"
    )
    plan = uniform_filter1d(plan, 2 * radius + 1, axis=0)[radius:-radius]
    xy = _resample(town.to_town(plan))

    plan = town.to_plan(xy)
    shared = (
        town.compute_kerb_distance(plan) < 0.7
        if way.category == "pavement"
        else town.is_in_junction(plan)
    )
    phase = town.get_signal_phase(plan, axis=np.abs(np.gradient(plan, axis=0)).argmax(axis=1))
    if parked:
        merge = slice(round(parked / STEP) + 2, round((parked + _MERGE + 4) / STEP))
        shared[merge], phase[merge] = True, np.nan
    for ends in lane_changes:  # shared, so that two vehicles cannot block each other halfway
        first, last = (np.hypot(*(plan - end).T).argmin() for end in ends)
        shared[first:last], phase[first:last] = True, np.nan
    return Route(xy, shared, phase)


def _sample_corners(
    rng: Generator,
    town: Town,
    way: Way,
    street: Street,
    direction: int,
    along: float,
    length: float,
) -> tuple[list[Point], list[tuple[Point, Point]]]:
    """Return the plan positions of a random route's corners, and the ends of its lane changes."""
    corners: list[Point] = []
    lane_changes = []
    while True:
        across = way.get_lateral_offset(town, street, direction)
        clear_from = 2 * _JUNCTION_GAP  # metres ahead of `along`
        for crossing in town.streets[1 - street.axis][::direction]:
            distance = (crossing.centre - along) * direction
            block = clear_from, distance - crossing.edge - _JUNCTION_GAP
            clear_from = max(clear_from, distance + crossing.edge + _JUNCTION_GAP)
            if not crossing.edge + 5 < distance < length:
                continue
            if street.lanes > 1 and (section := _sample_lane_change(rng, way, *block)):
                start = street.get_point(along + direction * section[0], across)
                way = replace(way, lane=1 - way.lane)
                across = way.get_lateral_offset(town, street, direction)
                end = street.get_point(along + direction * section[1], across)
                corners += [start, end]
                lane_changes.append((start, end))
            onward = 1 if rng.random() < 0.5 else -1
            if way.can_turn(street, onward * across > 0) and rng.random() < 2 * way.turning:
                break
        else:
            corners.append(street.get_point(along + direction * max(length, 20), across))
            return corners, lane_changes
        corner = crossing.centre + way.get_lateral_offset(town, crossing, onward)
        corners.append(street.get_point(corner, across))
        length -= abs(corner - along)
        street, direction, along = crossing, onward, street.centre + across


def _sample_lane_change(
    rng: Generator, way: Way, start: float, end: float
) -> tuple[float, float] | None:
    """Return the start and end of a lane change within `start` to `end` metres, if there is one."""
    if not sample_event(rng, way.lane_changing):
        return None
    if (length := rng.uniform(*_LANE_CHANGE)) > end - start:
        return None
    start = rng.uniform(start, end - length)
    return start, start + length


def _resample(line: np.ndarray) -> np.ndarray:
    """Return points `STEP` apart on an (n, 2) polyline."""
    distance = np.append(0, np.hypot(*np.diff(line, axis=0).T).cumsum())
    stations = np.arange(0, distance[-1], STEP)
    return np.stack([np.interp(stations, distance, axis) for axis in line.T], axis=1)
