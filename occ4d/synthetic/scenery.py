"""Static objects: buildings, plants, street furniture and parked objects."""

from functools import partial
from itertools import pairwise

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from occ4d.synthetic.bodies import choose_weighted, make_body
from occ4d.synthetic.scene import Body, Solid, Terrain, Vector
from occ4d.synthetic.styles import TrafficStyle
from occ4d.synthetic.town import PARKING, USES, Street, Town

_NEAR = 55.0  # metres from the ego's route within which the town is populated
_FOOTING = 0.4  # metres that walls reach into the ground, so that none floats on a slope
_AT_THE_KERB = {
    "saloon": 42,
    "estate": 38,
    "van": 7,
    "lorry": 4,
    "motorcycle": 6,
    "bus": 1,
    "trailer": 1.5,
}
_IN_CAR_PARKS = {"saloon": 10, "estate": 10, "van": 1, "motorcycle": 1}
_IN_DEPOTS = {"trailer": 4, "lorry": 3, "tractor": 1, "bus": 2, "digger": 2}
_ON_PAVEMENTS = {"bin": 5, "bicycle": 3, "motorcycle": 1, "pedestrian": 2.5, "cone": 1}


class Scenery:
    """Populates a town around the ego's (n, 2) `route`, in the town frame.

    Attributes:
        solids: in the town frame.
        parked: bodies with their town position and yaw.
    """

    def __init__(
        self, rng: Generator, town: Town, terrain: Terrain, route: np.ndarray, style: TrafficStyle
    ) -> None:
        self._make_body = partial(make_body, rng, has_varied_size=style.has_varied_sizes)
        self.solids: list[Solid] = []
        self.parked: list[tuple[Body, np.ndarray, float]] = []
        self._rng, self._town, self._terrain = rng, town, terrain
        self._route = KDTree(town.to_plan(route))
        self._vegetation_density = rng.uniform(0.5, 1.3)

        centres = np.stack(np.meshgrid(*(lots.mean(1) for lots in town.lots), indexing="ij"), -1)
        for i, j in np.argwhere(self._route.query(centres)[0] < _NEAR):
            size = np.array([np.ptp(town.lots[0][i]), np.ptp(town.lots[1][j])])
            self._populate_lot(USES[town.uses[i, j]], centres[i, j], size)
        for street in town.streets[0] + town.streets[1]:
            for before, after in pairwise(town.streets[1 - street.axis]):
                start, end = before.centre + before.edge + 3, after.centre - after.edge - 3
                if self._is_near_route(street, np.linspace(start, end, 5)).any():
                    for direction in (-1, 1):
                        clear = self._add_road_works(street, direction, start, end)
                        self._add_kerbside_vehicles(street, direction, *clear)
                        self._add_pavement_objects(street, direction, *clear)

    def _populate_lot(self, use: str, centre: np.ndarray, size: np.ndarray) -> None:
        rng = self._rng
        if use in ("house", "office"):
            # A building is square although its lot is skewed, so it needs a margin.
            skew = abs(
                np.cos(
                    self._town.to_town_pose(centre, np.pi / 2)[1]
                    - self._town.to_town_pose(centre, 0)[1]
                )
            )
            available_size = size - 2 - skew * size[::-1]
            footprint = available_size * (
                rng.uniform(0.5, 0.8, 2) if use == "house" else rng.uniform(0.85, 1)
            )
            height = rng.uniform(3.5, 8) if use == "house" else rng.uniform(7, 16)
            self._add_box("manmade", centre, (*footprint, height))
            wing = available_size * rng.uniform(0.3, 0.6, 2)
            corner = centre + (available_size - wing) / 2 * rng.choice([-1, 1], 2)
            self._add_box("manmade", corner, (*wing, rng.uniform(2.8, height)))
        if use == "house":
            for _ in range(rng.poisson(3 * self._vegetation_density)):
                self._add_plant(centre + (size / 2 - 2) * np.clip(rng.normal(0, 3, 2), -1, 1))
        if use in ("park", "plaza"):
            for _ in range(rng.poisson((9 if use == "park" else 2) * self._vegetation_density)):
                self._add_plant(centre + (size / 2 - 1.5) * rng.uniform(-1, 1, 2))
        if use == "car_park":
            self._add_parked_rows(centre, size, _IN_CAR_PARKS, bay=(2.8, 10.0))
        if use == "depot":
            self._add_parked_rows(centre, size, _IN_DEPOTS, bay=(4.5, 16.0))
        if use in ("house", "park", "depot") and rng.random() < 0.6:
            self._add_enclosure(centre, size, hedge=use != "depot" and rng.random() < 0.55)

    def _add_parked_rows(
        self, centre: np.ndarray, size: np.ndarray, models: dict, bay: tuple[float, float]
    ) -> None:
        rng, fill_fraction = self._rng, self._rng.uniform(0.25, 0.7)
        counts = ((size - (3, 0)) // bay).astype(int)
        for index in np.argwhere(rng.random(counts) < fill_fraction):
            position = centre + (index - (counts - 1) / 2) * bay
            self._add_parked_body(
                self._make_body(choose_weighted(rng, models)),
                position,
                rng.choice([-1, 1]) * np.pi / 2,
            )

    def _add_enclosure(self, centre: np.ndarray, size: np.ndarray, hedge: bool) -> None:
        """Add a hedge or a wall round a lot, in short pieces that follow bends and leave gaps."""
        rng, pieces = self._rng, 4
        label, thickness = ("vegetation", 0.9) if hedge else ("manmade", 0.25)
        height = rng.uniform(0.8, 2.0)
        for axis, side, piece in np.argwhere(rng.random((2, 2, pieces)) < 0.7):
            offset = np.array([(piece + 0.5) / pieces - 0.5, side - 0.5])[:: 1 - 2 * axis]
            shape = (size[axis] / pieces, thickness, height)
            self._add_box(label, centre + offset * (size - 1.4), shape, axis * np.pi / 2)

    def _add_road_works(
        self, street: Street, direction: int, start: float, end: float
    ) -> tuple[float, float]:
        """Randomly add road works at one end of a kerb section, and return the rest of it."""
        rng = self._rng
        if rng.random() > 0.4 or not (street.parking or street.verge):
            return start, end
        side, yaw = self._town.get_side(street, direction), _get_heading(street, direction)
        length, across = rng.uniform(14, 28), street.kerb - street.parking + 0.5
        works = end - length if rng.random() < 0.5 else start
        for along in np.arange(works + 1, works + length - 1, 2.5):
            model = "barrier" if 4 < along - works < length - 5 else "cone"
            self._add_parked_body(
                self._make_body(model), street.get_point(along, side * across), yaw
            )
        if street.parking + street.verge > 3.4:
            position = street.get_point(works + length / 2, side * (across + 1.8))
            self._add_parked_body(self._make_body("digger"), position, yaw)
        return (start + length + 1, end) if works == start else (start, works - 1)

    def _add_kerbside_vehicles(
        self, street: Street, direction: int, start: float, end: float
    ) -> None:
        """Add vehicles in the parking strip."""
        rng, fill_fraction = self._rng, self._rng.uniform(0.15, 0.8)
        across = self._town.get_side(street, direction) * (street.kerb - PARKING / 2)
        while street.parking:
            body = self._make_body(choose_weighted(rng, _AT_THE_KERB))
            if start + body.size[0] > end:
                break
            if rng.random() < fill_fraction:
                position = street.get_point(start + body.size[0] / 2, across)
                self._add_parked_body(body, position, _get_heading(street, direction))
            start += body.size[0] + rng.uniform(0.8, 2.5)

    def _add_pavement_objects(
        self, street: Street, direction: int, start: float, end: float
    ) -> None:
        """Add lamps, trees and small objects on the kerbside strip, clear of pedestrians."""
        rng = self._rng
        across = self._town.get_side(street, direction) * (street.kerb + max(street.verge / 2, 0.5))
        trees = self._vegetation_density * rng.uniform(0.1, 0.45) * (1 if street.verge else 0.3)
        offsets = np.arange(start, end, 4.0)
        for along in offsets[self._is_near_route(street, offsets)]:
            position, random_value = (
                street.get_point(along + rng.uniform(-0.8, 0.8), across),
                rng.random(),
            )
            if random_value < 0.14:
                self._add_box("manmade", position, (0.2, 0.2, rng.uniform(2.5, 8)))
            elif random_value < 0.27:
                body = self._make_body(choose_weighted(rng, _ON_PAVEMENTS))
                self._add_parked_body(body, position, _get_heading(street, direction))
            elif random_value < 0.27 + trees:
                self._add_tree(position)

    def _add_plant(self, plan: ArrayLike) -> None:
        if self._rng.random() < 0.55:
            self._add_tree(plan)
        else:
            size = self._rng.uniform((1.2, 1.2, 1), (3.2, 3.2, 2.6))
            self._add_solid("vegetation", plan, tuple(size), 0.35 * size[2], ellipsoid=True)

    def _add_tree(self, plan: ArrayLike) -> None:
        rng = self._rng
        trunk, spread = rng.uniform(2.2, 3.8), rng.uniform(2.8, 6)
        self._add_box("vegetation", plan, (0.3, 0.3, trunk + 0.5))
        for _ in range(2):
            size = spread * rng.uniform((0.7, 0.7, 0.6), 1)
            lobe = np.add(plan, rng.normal(0, 0.15 * spread, 2))
            self._add_solid("vegetation", lobe, tuple(size), trunk + size[2] / 2, ellipsoid=True)

    def _add_box(self, label: str, plan: ArrayLike, size: tuple, yaw: float = 0.0) -> None:
        length, width, height = size
        self._add_solid(
            label, plan, (length, width, height + _FOOTING), (height - _FOOTING) / 2, yaw
        )

    def _add_solid(
        self,
        label: str,
        plan: ArrayLike,
        size: Vector,
        lift: float,
        yaw: float = 0.0,
        ellipsoid: bool = False,
    ) -> None:
        """Add a solid whose centre is `lift` metres above the ground."""
        xy, yaw = self._town.to_town_pose(plan, yaw)
        centre = (xy[0], xy[1], float(self._terrain.compute_height(xy)) + lift)
        self.solids.append(Solid(label, centre, size, yaw, ellipsoid))

    def _add_parked_body(self, body: Body, plan: ArrayLike, yaw: float) -> None:
        self.parked.append((body, *self._town.to_town_pose(plan, yaw + self._rng.normal(0, 0.015))))

    def _is_near_route(self, street: Street, alongs: np.ndarray) -> np.ndarray:
        return self._route.query([street.get_point(along, 0) for along in alongs])[0] < _NEAR


def _get_heading(street: Street, direction: int) -> float:
    """Return the plan yaw of travel up (1) or down (-1) a street."""
    return street.axis * np.pi / 2 + (direction < 0) * np.pi
