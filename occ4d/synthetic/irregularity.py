"""Random deviations from a lane's centre line and from a constant speed."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from occ4d.synthetic.driving import Traveller
from occ4d.synthetic.routes import STEP

# For each class: the largest lateral drift and its shortest wavelength, in metres.
_DRIFT = {"pedestrian": (0.75, 7.0), "bicycle": (0.35, 20.0)}
_VEHICLE_DRIFT = (0.35, 45.0)
_SPEED_PERIOD = 6.0  # seconds; the shortest period of a change in preferred speed
_WAVELENGTH_RATIOS = np.array([1.0, 2.0, 4.0])
# Real labels place an object by its annotated box, whose error grows with its speed.
_TIMING_NOISE = 0.012  # seconds
_POSITION_NOISE = 0.025  # metres
_MIN_NOISY_SPEED = 1.0  # m/s, below which `_POSITION_NOISE` fades out


def vary_speed(rng: Generator, traveller: Traveller, variation: float) -> Traveller:
    """Lower the preferred speed smoothly along the route, by a fraction of up to `variation`."""
    waves = _sample_waves(rng, len(traveller.route.xy), _SPEED_PERIOD * traveller.cruise)
    return replace(traveller, cruise_factors=1 - variation * (waves + 1) / 2)


def add_drift(rng: Generator, traveller: Traveller) -> Traveller:
    """Displace the route's stations sideways, smoothly and by less than a lane's margin."""
    amplitude, wavelength = _DRIFT.get(traveller.bodies[0].label, _VEHICLE_DRIFT)
    xy = traveller.route.xy
    normals = np.gradient(xy, STEP, axis=0)[:, ::-1] * (-1, 1)
    offsets = amplitude * _sample_waves(rng, len(xy), wavelength)
    return replace(traveller, route=replace(traveller.route, xy=xy + offsets[:, None] * normals))


def sample_position_noise(rng: Generator, xy: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return independent errors of (n, 2) positions at (n,) seconds; zero where at rest."""
    if len(times) < 2:
        return np.zeros_like(xy)
    velocity = np.gradient(xy, times, axis=0)
    weight = np.minimum(np.linalg.norm(velocity, axis=1, keepdims=True) / _MIN_NOISY_SPEED, 1)
    longitudinal = velocity * rng.normal(0, _TIMING_NOISE, (len(xy), 1))
    return longitudinal + weight * rng.normal(0, _POSITION_NOISE, xy.shape)


def _sample_waves(rng: Generator, station_count: int, min_wavelength: float) -> np.ndarray:
    """Return a smooth (stations,) signal from -1 to 1. `min_wavelength` is in metres."""
    wavelengths = min_wavelength * _WAVELENGTH_RATIOS * rng.uniform(1, 2, len(_WAVELENGTH_RATIOS))
    cycles = STEP * np.arange(station_count)[:, None] / wavelengths + rng.random(len(wavelengths))
    return np.sin(2 * np.pi * cycles) @ rng.dirichlet(_WAVELENGTH_RATIOS)
