"""Ray casting against the ground and the solids, for both cameras and LiDAR."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import njit

from occ4d.synthetic.scene import Terrain
from occ4d.synthetic.sight import transform

SKY, GROUND = -2, -1  # in `Hits.solid`
FAST: dict[str, Any] = dict(cache=True, nogil=True, fastmath=True, error_model="numpy")
_FAR = 1e6  # the depth of the sky; fastmath does not allow infinity
_STATIONS = np.geomspace(1.5, 300, 36)  # depths between which the ground is linearly interpolated


@dataclass(frozen=True)
class Fan:
    """A grid of rays from the origin of a frame with z up: (i, j) is `(*headings[i], slopes[j])`.

    A level pinhole camera and a spinning LiDAR both have this form.

    Attributes:
        headings: (columns, 2) float32, by rising azimuth within ±π.
        slopes: (rows,) float32, rising.
    """

    headings: np.ndarray
    slopes: np.ndarray


@dataclass(frozen=True)
class Hits:
    """The first intersection of each ray of a fan.

    Attributes:
        depth: (columns, rows) hit distances, as multiples of each ray's direction vector.
        solid: (columns, rows) index of the solid that it ends on, or `GROUND` or `SKY`.
        cube_from_fan: (solids, 4, 4) into frames in which each solid spans -1 to 1.
        outline: (owners,) the number of rays that would hit each owner without occlusion.
    """

    depth: np.ndarray
    solid: np.ndarray
    cube_from_fan: np.ndarray
    outline: np.ndarray


def cast(
    fan: Fan,
    town_from_fan: np.ndarray,
    terrain: Terrain,
    solids: np.ndarray,
    town_from_owner: np.ndarray,
) -> Hits:
    """Cast a fan at solids from `build_solid_table`, sorted by owner, at (owners, 4, 4) poses."""
    shape = len(fan.headings), len(fan.slopes)
    depth, solid = np.full(shape, _FAR, np.float32), np.full(shape, SKY, np.int32)
    _intersect_ground(
        fan.slopes, _compute_ground_profiles(fan, town_from_fan, terrain), depth, solid
    )
    fan_from_owner = np.linalg.inv(town_from_fan) @ town_from_owner
    cube_from_fan = np.zeros((len(solids), 4, 4), np.float32)
    outline = np.zeros(len(town_from_owner), int)
    _intersect_solids(
        fan.headings, fan.slopes, solids, fan_from_owner, depth, solid, cube_from_fan, outline
    )
    return Hits(depth, solid, cube_from_fan, outline)


def _compute_ground_profiles(fan: Fan, town_from_fan: np.ndarray, terrain: Terrain) -> np.ndarray:
    """Return the (columns, stations) ground z in the fan's frame, which must be nearly level."""
    eye, along = town_from_fan[:3, 3], fan.headings @ town_from_fan[:3, :2].T
    rise = -eye[2] - along[:, 2:] * _STATIONS
    for wave, amplitude, phase in zip(
        terrain.wave_vectors, terrain.amplitudes, terrain.phases, strict=True
    ):
        angles = np.outer(along[:, :2] @ wave, _STATIONS) + (eye[:2] @ wave + phase)
        rise += amplitude * np.sin(angles.astype(np.float32))
    return rise / town_from_fan[2, 2]


@njit(**FAST)
def _intersect_ground(
    slopes: np.ndarray, profiles: np.ndarray, depth: np.ndarray, solid: np.ndarray
) -> None:
    """Intersect rays with each profile, near to far. A segment stops the rays below its far end."""
    for i in range(len(profiles)):
        j = 0
        for k in range(1, len(_STATIONS)):
            near, far = _STATIONS[k - 1], _STATIONS[k]
            grade = (profiles[i, k] - profiles[i, k - 1]) / (far - near)
            while j < len(slopes) and slopes[j] * far < profiles[i, k]:
                depth[i, j] = (profiles[i, k] - grade * far) / (slopes[j] - grade)
                solid[i, j] = GROUND
                j += 1


@njit(**FAST)
def _intersect_solids(
    headings: np.ndarray,
    slopes: np.ndarray,
    solids: np.ndarray,
    fan_from_owner: np.ndarray,
    depth: np.ndarray,
    solid: np.ndarray,
    cube_from_fan: np.ndarray,
    outline: np.ndarray,
) -> None:
    """Fill the last four arrays, trying each solid only on the rays that pass near it."""
    azimuths = np.arctan2(headings[:, 1], headings[:, 0])
    last_owner = np.full(depth.shape, -1, np.int32)
    box, entries = np.empty((4, 3)), np.empty(len(slopes), np.float32)
    for n in range(len(solids)):
        owner, cube = solids[n].owner, cube_from_fan[n]
        _transform_solid(solids[n], fan_from_owner[owner], box, cube)
        radius = np.sqrt(
            _compute_extent(box, 1.0, 0.0, 0.0) ** 2 + _compute_extent(box, 0.0, 1.0, 0.0) ** 2
        )
        distance, bearing = np.hypot(box[3, 0], box[3, 1]), np.arctan2(box[3, 1], box[3, 0])
        spread = np.arcsin(radius / distance) if radius < distance else np.pi
        for turn in (-2 * np.pi, 0.0, 2 * np.pi):
            first = np.searchsorted(azimuths, bearing + turn - spread)
            for i in range(first, np.searchsorted(azimuths, bearing + turn + spread)):
                x, y = headings[i, 0], headings[i, 1]
                low, high = _find_row_range(box, x, y, slopes)
                _compute_entry_depths(cube, solids[n].ellipsoid, x, y, slopes[low:high], entries)
                outline[owner] += _keep_nearest(
                    entries, n, owner, depth[i, low:high], solid[i, low:high],
                    last_owner[i, low:high],
                )  # fmt: skip


@njit(inline="always", **FAST)
def _transform_solid(
    solid: Any, fan_from_owner: np.ndarray, box: np.ndarray, cube: np.ndarray
) -> None:
    """Fill `box` with a solid's three half edges and its centre, and `cube` with the inverse."""
    cos, sin, centre = float(np.cos(solid.yaw)), float(np.sin(solid.yaw)), solid.centre
    box[0, 0], box[0, 1], box[0, 2] = transform(fan_from_owner, cos, sin, 0.0, 0.0)
    box[1, 0], box[1, 1], box[1, 2] = transform(fan_from_owner, -sin, cos, 0.0, 0.0)
    box[2, 0], box[2, 1], box[2, 2] = transform(fan_from_owner, 0.0, 0.0, 1.0, 0.0)
    box[3, 0], box[3, 1], box[3, 2] = transform(
        fan_from_owner, centre[0], centre[1], centre[2], 1.0
    )
    for edge in range(3):
        half = solid.size[edge] / 2
        for axis in range(3):
            cube[edge, axis] = box[edge, axis] / half
            cube[edge, 3] -= cube[edge, axis] * box[3, axis]
            box[edge, axis] *= half


@njit(inline="always", **FAST)
def _compute_extent(box: np.ndarray, x: float, y: float, z: float) -> float:
    """Return a box's half extent along a vector, times the vector's length."""
    total = 0.0
    for edge in range(3):
        total += abs(box[edge, 0] * x + box[edge, 1] * y + box[edge, 2] * z)
    return total


@njit(inline="always", **FAST)
def _find_row_range(box: np.ndarray, x: float, y: float, slopes: np.ndarray) -> tuple:
    """Return the range of rows that may hit a box, in the column with the heading (x, y)."""
    middle, half_depth = box[3, 0] * x + box[3, 1] * y, _compute_extent(box, x, y, 0.0)
    if middle + half_depth <= 0 or abs(box[3, 1] * x - box[3, 0] * y) > _compute_extent(
        box, -y, x, 0.0
    ):
        return 0, 0
    near, far = (
        max(middle - half_depth, 1e-3) / (x * x + y * y),
        (middle + half_depth) / (x * x + y * y),
    )
    half_height = _compute_extent(box, 0.0, 0.0, 1.0)
    bottom, top = box[3, 2] - half_height, box[3, 2] + half_height
    low = np.searchsorted(slopes, min(bottom / near, bottom / far))
    return low, np.searchsorted(slopes, max(top / near, top / far))


@njit(**FAST)
def _compute_entry_depths(
    cube: np.ndarray, ellipsoid: bool, x: float, y: float, slopes: np.ndarray, entries: np.ndarray
) -> None:
    """Fill `entries` with the depths at which a column's rays enter a solid; negative for none."""
    one, miss, tiny = np.float32(1), np.float32(-1), np.float32(1e-9)
    ox, oy, oz = cube[0, 3], cube[1, 3], cube[2, 3]
    ux, uy, uz = cube[0, 2], cube[1, 2], cube[2, 2]
    hx, hy, hz = transform(cube, x, y, np.float32(0), np.float32(0))
    for j in range(len(slopes)):
        dx, dy, dz = hx + ux * slopes[j], hy + uy * slopes[j], hz + uz * slopes[j]
        if ellipsoid:
            a, b = dx * dx + dy * dy + dz * dz, ox * dx + oy * dy + oz * dz
            chord = b * b - a * (ox * ox + oy * oy + oz * oz - one)
            entries[j] = (-b - np.sqrt(abs(chord))) / a if chord > 0 else miss
        else:
            rx, ry, rz = (
                one / max(abs(dx), tiny),
                one / max(abs(dy), tiny),
                one / max(abs(dz), tiny),
            )
            mx, my, mz = (ox if dx < 0 else -ox), (oy if dy < 0 else -oy), (oz if dz < 0 else -oz)
            enter = max((mx - one) * rx, (my - one) * ry, (mz - one) * rz)
            leave = min((mx + one) * rx, (my + one) * ry, (mz + one) * rz)
            entries[j] = enter if enter < leave else miss


@njit(**FAST)
def _keep_nearest(
    entries: np.ndarray,
    index: int,
    owner: int,
    depth: np.ndarray,
    solid: np.ndarray,
    last_owner: np.ndarray,
) -> int:
    """Update part of the z-buffer, and return how many rays hit `owner` for the first time."""
    new_hit_count = 0
    for j in range(len(depth)):
        if entries[j] > 0:
            new_hit_count += last_owner[j] != owner
            last_owner[j] = owner
            if entries[j] < depth[j]:
                depth[j], solid[j] = entries[j], index
    return new_hit_count
