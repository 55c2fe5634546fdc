"""How road users move along their routes.

Each road user claims the section of its route from its tail to where it could stop, and never
drives past that claim. Claims cannot overlap, so following, queueing and giving way follow from one
rule. No road user enters a shared section, such as a junction, at a red signal or across another's
reservation. A vehicle that enters reserves its route to the far side, which prevents deadlock in
junctions.
"""

from dataclasses import dataclass

import numpy as np
from numba import njit

from occ4d.synthetic.routes import STEP, Route
from occ4d.synthetic.scene import Body
from occ4d.synthetic.town import SIGNAL_CYCLE

WARM_UP = 8.0  # seconds simulated before the first frame
_TICK = 0.125  # seconds
_GREEN = 0.45 * SIGNAL_CYCLE
_CLEARANCE = 0.1  # metres on each side
_PEDESTRIAN_LOOKAHEAD = 3.0  # metres of a crossing that a pedestrian claims ahead
_COUPLING = 0.2  # metres between a tractor and its trailer

_TRAVELLER_DTYPE = np.dtype(
    [
        (name, float)
        for name in ("length", "radius", "acceleration", "brake", "rest_from", "rest_until")
    ]
    + [("on_foot", bool), ("first", int), ("last", int)]
)


@dataclass(frozen=True)
class Traveller:
    """A road user, whose tail starts at the start of its route.

    Attributes:
        bodies: from front to rear; a lorry may tow a trailer.
        cruise: preferred speed, in m/s.
        acceleration, brake: acceleration from rest and deceleration, in m/s².
        rest: the start and end of a voluntary stop, in seconds.
        cornering: lateral acceleration in bends, in m/s².
        cruise_factors: of `cruise`, for all stations or for each.
    """

    bodies: tuple[Body, ...]
    route: Route
    cruise: float
    acceleration: float
    brake: float
    rest: tuple[float, float]
    cornering: float
    cruise_factors: np.ndarray | float = 1.0

    @property
    def length(self) -> float:
        return sum(body.size[0] + _COUPLING for body in self.bodies) - _COUPLING

    def compute_tracks(self, progress: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each body's (n, 2) centres and (n,) yaws after (n,) metres of progress."""
        tracks, front = [], progress + self.length
        for body in self.bodies:
            length = body.size[0]
            # Both axles stay on the route.
            fore, aft = self.route.interpolate(front - np.array([[0.2], [0.8]]) * length)
            tracks.append(((fore + aft) / 2, np.arctan2(*(fore - aft).T[::-1])))
            front = front - length - _COUPLING
        return tracks


def simulate_traffic(travellers: list[Traveller], times: np.ndarray) -> np.ndarray:
    """Return (travellers, times) progress in metres.

    It is NaN for a traveller that starts in a junction or overlaps another.
    """
    ends = np.cumsum([len(traveller.route.xy) for traveller in travellers])
    parameters = np.array(
        [
            (
                traveller.length,
                max(body.size[1] for body in traveller.bodies) / 2 + _CLEARANCE,
                traveller.acceleration,
                traveller.brake,
                *traveller.rest,
                traveller.bodies[0].label == "pedestrian",
                end - len(traveller.route.xy),
                end - 4,  # `_find_last_free_station` looks three stations further
            )
            for traveller, end in zip(travellers, ends, strict=True)
        ],
        dtype=_TRAVELLER_DTYPE,
    )
    ticks = np.arange(-WARM_UP, times[-1] + 2 * _TICK, _TICK)
    progress = np.full((len(travellers), len(ticks)), np.nan)
    _simulate(
        parameters,
        np.concatenate([traveller.route.xy for traveller in travellers]),
        np.concatenate([traveller.route.shared for traveller in travellers]),
        np.concatenate([traveller.route.signal_phase for traveller in travellers]),
        np.concatenate([_compute_speed_limits(traveller) for traveller in travellers]),
        ticks,
        np.full((len(travellers), 3), -1),
        np.zeros(len(travellers)),
        progress,
    )
    return np.array([np.interp(times, ticks, row) for row in progress])


def _compute_speed_limits(traveller: Traveller) -> np.ndarray:
    """Return the highest speed at each station that allows braking for the bends ahead."""
    xy = traveller.route.xy
    curvature = np.full(len(xy), 1e-9)
    curvature[1:-1] += np.hypot(*np.diff(xy, 2, axis=0).T) / STEP**2
    cruise = traveller.cruise * traveller.cruise_factors
    squared = np.minimum(cruise**2, traveller.cornering / curvature)
    slack = traveller.brake * STEP * np.arange(len(xy))  # at half the nominal deceleration
    return np.sqrt(np.minimum.accumulate((squared + slack)[::-1])[::-1] - slack)


@njit(cache=True, nogil=True)
def _compute_squared_distance(xy: np.ndarray, one: int, other: int) -> float:
    """Return the squared distance between two stations."""
    return (xy[one, 0] - xy[other, 0]) ** 2 + (xy[one, 1] - xy[other, 1]) ** 2


@njit(cache=True, nogil=True)
def _find_last_free_station(
    parameters: np.ndarray, xy: np.ndarray, claims: np.ndarray, index: int, start: int, end: int
) -> tuple[int, bool]:
    """Return the last station from `start` to `end` before another's claim, or `start - 1`.

    Also return whether the range is reserved by a traveller that is not just ahead in the same
    lane.
    """
    free, crossed = end, False
    for other in range(len(parameters)):
        tail, tip, reserved = claims[other, 0], claims[other, 1], claims[other, 2]
        if other == index or tail < 0 or (parameters[index].on_foot and parameters[other].on_foot):
            continue
        gap = parameters[index].radius + parameters[other].radius
        if (
            _compute_squared_distance(xy, start, tail)
            > ((end - start + reserved - tail) * STEP + gap) ** 2
        ):
            continue
        blocked, ahead = False, False
        for station in range(start, end + 1):
            for other_station in range(tail, reserved + 1):
                if _compute_squared_distance(xy, station, other_station) < gap**2:
                    blocked = True
                    if other_station <= tip or parameters[index].on_foot:
                        free = min(free, station - 1)
                    break
            if (
                _compute_squared_distance(xy, station, tail) < STEP**2
                and _compute_squared_distance(xy, station + 3, tail + 3) < STEP**2
            ):
                ahead = not parameters[other].on_foot
        crossed |= blocked and not ahead
    return free, crossed


@njit(cache=True, nogil=True)
def _simulate(
    parameters: np.ndarray,
    xy: np.ndarray,
    shared: np.ndarray,
    signal_phase: np.ndarray,
    limits: np.ndarray,
    ticks: np.ndarray,
    claims: np.ndarray,
    speeds: np.ndarray,
    progress: np.ndarray,
) -> None:
    """Fill (travellers, ticks) `progress`.

    Stations index the joined routes. A row of `claims` is a traveller's first claimed, last claimed
    and last reserved station, or -1 if it is not simulated.
    """
    for index in range(len(parameters)):
        tail = parameters[index].first
        nose = tail + int(parameters[index].length / STEP) + 1
        if (
            not shared[nose]
            and _find_last_free_station(parameters, xy, claims, index, tail, nose)[0] == nose
        ):
            claims[index, 0], claims[index, 1], claims[index, 2], progress[index, 0] = (
                tail,
                nose,
                nose,
                0.0,
            )

    for tick in range(1, len(ticks)):
        for index in range(len(parameters)):
            if claims[index, 0] < 0:
                continue
            traveller, speed, tip = parameters[index], speeds[index], claims[index, 1]
            nose = traveller.first + (progress[index, tick - 1] + traveller.length) / STEP
            resting = (
                traveller.rest_from < ticks[tick] < traveller.rest_until and not shared[int(nose)]
            )
            margin = 0.1 if traveller.on_foot else 1.0

            target = nose + (speed**2 / (2 * traveller.brake) + 0.5 * speed + margin + 1) / STEP
            end = min(int(target), traveller.last)
            if end > tip and not resting:
                entry = tip + 1
                while shared[end] and end < traveller.last:
                    end += 1
                while entry <= end and not (shared[entry] and not shared[entry - 1]):
                    entry += 1
                free, crossed = _find_last_free_station(parameters, xy, claims, index, tip + 1, end)
                red = (ticks[tick] + signal_phase[entry]) % SIGNAL_CYCLE > _GREEN
                tip = min(free, entry - 1) if crossed or red else free
                if traveller.on_foot:  # a slow pedestrian would otherwise block the street
                    tip = min(tip, int(target + _PEDESTRIAN_LOOKAHEAD / STEP))
                reserved = end if tip >= entry and not traveller.on_foot else tip
                claims[index, 2] = max(claims[index, 2], reserved)

            free_distance = max((tip - nose) * STEP - margin, 0.0)
            limit = limits[int(nose - traveller.length / STEP / 2)]
            slowing = traveller.brake * _TICK
            safe = np.sqrt(slowing**2 + 2 * traveller.brake * free_distance) - slowing
            desired_speed = speed + traveller.acceleration * _TICK * (1 - (speed / limit) ** 3)
            speeds[index] = min(
                max(0.0 if resting else desired_speed, speed - 0.7 * slowing, 0.0), safe
            )
            progress[index, tick] = progress[index, tick - 1] + speeds[index] * _TICK
            claims[index, 0], claims[index, 1] = (
                traveller.first + int(progress[index, tick] / STEP),
                tip,
            )
