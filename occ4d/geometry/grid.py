"""A voxel grid around the ego vehicle."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occ4d.errors import ArgumentError, Occ4dError
from occ4d.geometry.constants import cache_constant, get_constant

MAX_VOXELS = 2**27  # per grid; nuScenes-Occupancy has a thirteenth of this
MAX_SIDE = 2**14  # voxels along one axis
MIN_VOXEL_SIZE, MAX_VOXEL_SIZE = 1e-3, 1e2  # metres
MAX_ORIGIN = 1e5  # metres from the ego along each axis


def parse_voxel_size(value: Any) -> Any:
    """Return the edge of a cubic voxel, which MMDetection3D's configs repeat for x, y and z."""
    if not isinstance(value, list | tuple):
        return value
    if len(value) != 3 or any(edge != value[0] for edge in value):
        raise ArgumentError(
            f"voxel_size is {value!r:.60}, but voxels must be cubes: resample the labels, and give "
            "one edge length in metres"
        )
    return value[0]


@dataclass(frozen=True)
class Grid:
    """Voxels indexed [x, y, z] in a frame that is fixed to the vehicle, with z up.

    Attributes:
        shape: voxels along x, y and z.
        voxel_size: edge of a voxel, in metres.
        origin: the lowest corner of voxel (0, 0, 0), in metres.
    """

    shape: tuple[int, int, int]
    voxel_size: float
    origin: tuple[float, float, float]

    def __post_init__(self) -> None:
        # Configs and JSON give lists, which would compare unequal to tuples.
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "origin", tuple(self.origin))
        object.__setattr__(self, "voxel_size", parse_voxel_size(self.voxel_size))

    def check(self, name: str) -> None:
        """Raise if the grid is invalid or too large for memory. `name` labels it in the error."""
        has_valid_shape = len(self.shape) == 3 and all(n > 0 and n % 1 == 0 for n in self.shape)
        has_valid_origin = len(self.origin) == 3 and np.isfinite(self.origin).all()
        if not (has_valid_shape and has_valid_origin and 0 < self.voxel_size < math.inf):
            raise Occ4dError(
                f"{name} is {self}. Give three positive counts, a positive voxel size and a "
                "finite x, y, z."
            )
        if math.prod(self.shape) > MAX_VOXELS:
            raise Occ4dError(
                f"{name} has shape {self.shape}, which is more than {MAX_VOXELS:,} voxels. Use "
                "larger voxels or a smaller range."
            )
        if not (
            max(self.shape) <= MAX_SIDE
            and MIN_VOXEL_SIZE <= self.voxel_size <= MAX_VOXEL_SIZE
            and max(map(abs, self.origin)) <= MAX_ORIGIN
        ):
            raise Occ4dError(
                f"{name} is {self}. Give at most {MAX_SIDE:,} voxels a side, a voxel_size from "
                f"{MIN_VOXEL_SIZE:g} to {MAX_VOXEL_SIZE:g} m and an origin within {MAX_ORIGIN:g} m."
            )

    @property
    def extent(self) -> tuple[float, ...]:
        """Size along x, y and z, in metres."""
        return tuple(count * self.voxel_size for count in self.shape)

    @property
    def max_distance(self) -> float:
        """The largest distance from the ego to the grid's edge along x or y, in metres."""
        sides = zip(self.origin[:2], self.extent[:2], strict=True)
        return max(max(abs(low), abs(low + extent)) for low, extent in sides)

    @cache_constant
    def compute_cell_centres(
        self, rows: int, columns: int, device: torch.device | None = None, /
    ) -> Tensor:
        """Return the (rows, columns, 3) cell centres, in metres, of a map at mid height."""
        axes = [
            low + extent * (torch.arange(count, device=device) + 0.5) / count
            for low, extent, count in zip(self.origin, self.extent, (rows, columns, 1), strict=True)
        ]
        return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).squeeze(2)

    def to_unit(self, points: Tensor) -> Tensor:
        """Map (..., 3) points in metres to (..., 2) map positions, 0 to 1 from edge to edge."""
        origin, extent = (get_constant(xyz[:2], points) for xyz in (self.origin, self.extent))
        return (points[..., :2] - origin) / extent

    def get_coarse_shape(self, stride: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape in blocks of `stride` voxels. The last block may exceed the grid."""
        return tuple(-(-count // step) for count, step in zip(self.shape, stride, strict=True))

    def contains(self, points: NDArray) -> NDArray[np.bool_]:
        """Return a (...) mask of the (..., 3) points, in metres, that lie in the grid."""
        return ((points >= self.origin) & (points < np.add(self.origin, self.extent))).all(-1)

    def compute_voxel_centres(self, voxels: NDArray) -> NDArray[np.float64]:
        """Return the (V, 3) centres, in metres, of (V,) flat voxel indices."""
        cells = np.stack(np.unravel_index(voxels, self.shape), axis=-1)
        return (cells + 0.5) * self.voxel_size + self.origin
