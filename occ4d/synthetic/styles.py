"""The distributions from which each kind of traffic is sampled."""

from dataclasses import dataclass

from numpy.random import Generator

from occ4d.errors import Occ4dError

Bounds = tuple[float, float]


@dataclass(frozen=True)
class TrafficStyle:
    """The defaults define the `regular` traffic. Bounds are those of uniform distributions.

    Attributes:
        block_length: the distance between parallel streets, in metres.
        speed_factor: of a scene's vehicles, the ego included.
        acceleration, brake: of road users other than the ego, in m/s².
        cornering: lateral acceleration in bends, in m/s².
        walking_speed, cycling_speed: in m/s.
        running_probability: that a pedestrian has `RUNNING_SPEED`.
        cyclist_gap: the mean distance between cyclists, in metres.
        side_street_density: of vehicles, relative to the streets that the ego drives along.
        turning_probability: of a vehicle at a junction.
        lane_change_probability: for each block of a street with two lanes each way.
        speed_variation: the largest fraction by which a preferred speed falls along a route.
        has_irregular_paths: whether road users drift sideways, and their positions have noise.
        has_varied_sizes: whether sizes span the range of their class, and not only ±10 %.
    """

    block_length: Bounds = (80.0, 190.0)
    speed_factor: Bounds = (1.0, 1.0)
    acceleration: Bounds = (1.3, 2.4)
    brake: Bounds = (1.8, 3.0)
    cornering: Bounds = (2.0, 2.0)
    walking_speed: Bounds = (0.9, 1.7)
    cycling_speed: Bounds = (3.0, 6.0)
    running_probability: float = 0.0
    cyclist_gap: float = 260.0
    side_street_density: float = 1.0
    turning_probability: float = 0.25
    lane_change_probability: float = 0.0
    speed_variation: float = 0.0
    has_irregular_paths: bool = False
    has_varied_sizes: bool = False


RUNNING_SPEED = (2.0, 3.8)  # m/s
DEFAULT_TRAFFIC = "regular"
STYLES = {
    DEFAULT_TRAFFIC: TrafficStyle(),
    "varied": TrafficStyle(
        block_length=(80.0, 280.0),
        speed_factor=(0.65, 2.1),
        acceleration=(0.8, 2.6),
        brake=(0.9, 2.6),
        cornering=(1.3, 3.2),
        walking_speed=(1.1, 1.95),
        cycling_speed=(2.0, 8.0),
        running_probability=0.04,
        cyclist_gap=600.0,
        side_street_density=0.35,
        turning_probability=0.42,
        lane_change_probability=0.35,
        speed_variation=0.3,
        has_irregular_paths=True,
        has_varied_sizes=True,
    ),
}


def get_style(traffic: str) -> TrafficStyle:
    if not isinstance(traffic, str) or traffic not in STYLES:
        raise Occ4dError(f"traffic is {traffic!r}. Give {' or '.join(STYLES)}.")
    return STYLES[traffic]


# A constant consumes no random number, so a new setting leaves the `regular` world unchanged.
def sample_uniform(rng: Generator, bounds: Bounds) -> float:
    return bounds[0] if bounds[0] == bounds[1] else rng.uniform(*bounds)


def sample_event(rng: Generator, probability: float) -> bool:
    return probability > 0 and rng.random() < probability
