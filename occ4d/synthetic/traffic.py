"""Generation of road users and their starting positions."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from occ4d.synthetic.bodies import choose_weighted, make_body
from occ4d.synthetic.driving import WARM_UP, Traveller
from occ4d.synthetic.irregularity import vary_speed
from occ4d.synthetic.routes import STEP, Way, plan_route
from occ4d.synthetic.styles import RUNNING_SPEED, TrafficStyle, sample_event, sample_uniform
from occ4d.synthetic.town import Street, Town

TOP_SPEED = 13.0  # m/s, of the ego; other vehicles multiply it by the scene's `speed_factor`
_MAX_SPEED = 19.0  # m/s
_NEAR = 45.0  # metres from the ego's route within which traffic is generated
_ROUTE_MARGIN = 50.0  # metres at the end of the ego's route that it never reaches
_VEHICLES = {
    "saloon": 38,
    "estate": 32,
    "van": 6,
    "lorry": 5,
    "bus": 6,
    "tractor": 5,
    "digger": 2,
    "motorcyclist": 8,
}
_TOO_LONG_TO_TURN = ("bus", "tractor")
_MAX_TURNING_LENGTH = 9.0  # metres, for the other models
_MIN_EGO_STREET_POINTS = 8  # of the ego's route, 5 m apart; more than it takes to cross a street


def make_ego(
    rng: Generator, town: Town, style: TrafficStyle, speed_factor: float, duration: float
) -> Traveller:
    """Create a car that starts between two junctions near the origin, for `duration` seconds."""
    axis = int(rng.random() < 0.25)  # mostly along the streets that bend most
    street = min(town.streets[axis], key=lambda street: abs(street.centre))
    lots = town.lots[axis].mean(axis=1)
    along = lots[np.abs(lots).argmin()]
    way = Way("lane", int(rng.integers(street.lanes)), 0.35, style.lane_change_probability)
    cruise = min(speed_factor * rng.uniform(6.5, TOP_SPEED), TOP_SPEED)
    length = cruise * (WARM_UP + duration) + _ROUTE_MARGIN + 10
    route = plan_route(rng, town, way, street, int(rng.choice([-1, 1])), along, length)
    bodies = (make_body(rng, "saloon"),)
    acceleration, brake = rng.uniform(1.3, 2), rng.uniform(1.6, 2.2)
    cornering = sample_uniform(rng, style.cornering)
    return Traveller(bodies, route, cruise, acceleration, brake, (0, 0), cornering)


def make_traffic(
    rng: Generator,
    town: Town,
    style: TrafficStyle,
    speed_factor: float,
    ego: Traveller,
    duration: float,
) -> list[Traveller]:
    """Create the vehicles, cyclists and pedestrians that may come near the ego."""
    route = town.to_plan(ego.route.xy[: -round(_ROUTE_MARGIN / STEP) : 10])
    vehicle_density, pedestrian_density = rng.uniform(0.6, 1.5), rng.uniform(0.4, 1.6)
    travellers = []
    for street in town.streets[0] + town.streets[1]:
        is_on_street = np.abs(route[:, 1 - street.axis] - street.centre) < street.kerb
        is_side_street = is_on_street.sum() < _MIN_EGO_STREET_POINTS
        vehicle_gap = 55 / vehicle_density / (style.side_street_density if is_side_street else 1)
        # A way, the mean gap between its users in metres, and their typical speed.
        flows = [(Way("lane", lane), vehicle_gap, 8 * speed_factor) for lane in range(street.lanes)]
        flows += [(Way("cycle", turning=0.25), style.cyclist_gap, 4.0)]
        flows += [
            (Way("pavement", lane, turning=0.3), 90 / pedestrian_density, 0.5) for lane in (0, 1)
        ]
        if street.parking:
            flows += [(Way("parked"), 220, 0.0)]
        for way, gap, speed in flows:
            for direction in (-1, 1):
                travel_distance = direction * speed * (WARM_UP + duration)
                for along in _sample_start_offsets(rng, town, street, route, gap, travel_distance):
                    travellers.append(
                        _make_traveller(
                            rng, town, style, speed_factor, way, street, direction, along, duration
                        )
                    )
    return travellers


def _sample_start_offsets(
    rng: Generator,
    town: Town,
    street: Street,
    route: np.ndarray,
    gap: float,
    travel_distance: float,
) -> Iterator[float]:
    """Yield offsets along a street, outside junctions, within `travel_distance` of the route."""
    nearby = route[np.abs(route[:, 1 - street.axis] - street.centre) < _NEAR, street.axis]
    if not len(nearby):
        return
    low, high = (
        nearby.min() - _NEAR - max(travel_distance, 0),
        nearby.max() + _NEAR - min(travel_distance, 0),
    )
    crossings = town.streets[1 - street.axis]
    for along in rng.uniform(low, high, rng.poisson((high - low) / gap)):
        if all(abs(along - crossing.centre) > crossing.edge + 2 for crossing in crossings):
            yield along


def _make_traveller(
    rng: Generator,
    town: Town,
    style: TrafficStyle,
    speed_factor: float,
    way: Way,
    street: Street,
    direction: int,
    along: float,
    duration: float,
) -> Traveller:
    """Create a traveller on `way`. The way `parked` gives a car that leaves the parking strip."""
    acceleration, brake = rng.uniform(*style.acceleration), rng.uniform(*style.brake)
    parked = way.category == "parked"
    if way.category == "pavement":
        is_running = sample_event(rng, style.running_probability)
        cruise = rng.uniform(*(RUNNING_SPEED if is_running else style.walking_speed))
        model, stop_probability = "pedestrian", 0.5
    elif way.category == "cycle":
        model, cruise, stop_probability = "cyclist", rng.uniform(*style.cycling_speed), 0.15
        acceleration /= 2
    elif parked:
        model, stop_probability = choose_weighted(rng, {"saloon": 1, "estate": 1}), 0.0
        cruise = speed_factor * rng.uniform(6, 11)
        way = Way("lane", street.lanes - 1, turning=0.25)
    else:
        model, cruise = choose_weighted(rng, _VEHICLES), speed_factor * rng.uniform(7.5, TOP_SPEED)
        stop_probability = 0.4 if model == "bus" else 0.05
        if model in (*_TOO_LONG_TO_TURN, "digger"):
            cruise, acceleration = 0.8 * cruise, 0.6 * acceleration
        way = Way("lane", way.lane, style.turning_probability, style.lane_change_probability)

    cruise = min(cruise, _MAX_SPEED)
    bodies = [make_body(rng, model, style.has_varied_sizes)]
    # A seed's regular world depends on the random numbers that an unused trailer consumes.
    if model == "tractor" or not style.has_varied_sizes:
        trailer = make_body(rng, "trailer", style.has_varied_sizes)
        bodies += [trailer] if model == "tractor" else []
    if model in _TOO_LONG_TO_TURN or bodies[0].size[0] > _MAX_TURNING_LENGTH:
        way = Way("lane", way.lane)
    stop_time = rng.uniform(-3, duration)
    stop_duration = rng.uniform(3, 10)
    rest = (stop_time, stop_time + stop_duration if rng.random() < stop_probability else stop_time)
    if parked:
        rest = (-np.inf, stop_time)
    length = cruise * (WARM_UP + duration) + 30
    route = plan_route(
        rng, town, way, street, direction, along, length, bodies[0].size[0] if parked else 0.0
    )
    cornering = sample_uniform(rng, style.cornering)
    traveller = Traveller(tuple(bodies), route, cruise, acceleration, brake, rest, cornering)
    return vary_speed(rng, traveller, style.speed_variation) if style.speed_variation else traveller
