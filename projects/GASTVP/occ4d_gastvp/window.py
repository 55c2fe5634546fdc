"""One window's inputs as GAST-VP's stages take them, and what a motion stage returns."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from occ4d.geometry.poses import transform_points
from occ4d.models.layers import build_linear
from occ4d.ops.splatting import Points
from occ4d.structures import OccupancySample

TIME_CODE_SIZE = 2


class Horizons(NamedTuple):
    """(F,) times ahead, in `seconds` and in `steps` of the history's period."""

    seconds: Tensor
    steps: Tensor

    def encode_time(self) -> Tensor:
        return torch.stack([self.seconds.log1p() - 1, self.steps.log1p() - 1.5], dim=-1)


def build_mlp(inputs: int, hidden: int, outputs: int, gain: float = 0.0) -> nn.Sequential:
    layers = build_linear(inputs, hidden), nn.SiLU(), build_linear(hidden, hidden), nn.SiLU()
    return nn.Sequential(*layers, build_linear(hidden, outputs, gain))


def append_time_codes(features: Tensor, horizons: Horizons) -> Tensor:
    """Expand (K, C) features to (K, F, C + TIME_CODE_SIZE) with each horizon's time code."""
    code = horizons.encode_time()
    parts = features[:, None].expand(-1, code.shape[0], -1), code.expand(features.shape[0], -1, -1)
    return torch.cat(parts, dim=-1)


class MapCrop(NamedTuple):
    """The (rows, columns) `values` of a raster map, and its (4, 4) `pixel_from_present`."""

    values: Tensor
    pixel_from_present: Tensor

    def look_up(self, points: Tensor) -> Tensor:
        """Return the (...) values at (..., 3) points of the present frame, in metres."""
        pixels = transform_points(self.pixel_from_present, points).floor()
        row, column = (pixels[..., axis].clamp(0, self.values.shape[axis] - 1) for axis in (0, 1))
        is_inside = (row == pixels[..., 0]) & (column == pixels[..., 1])
        return self.values[row.long(), column.long()].long() * is_inside


class Window(NamedTuple):
    """One window of an `Observation`.

    Attributes:
        occupancy, present_from_past: (H, X, Y, Z) and (H, 4, 4).
        ages: (H,) in steps of the history's period.
    """

    occupancy: Tensor
    present_from_past: Tensor
    ages: Tensor
    horizons: Horizons
    raster_map: MapCrop | None


class Movement(Protocol):
    """The predicted motion of a window's objects."""

    def build_evidence(self, frame: int) -> list[Points]:
        """Return the moved voxels in the present frame, with `prior.SOURCES` as their channels."""

    def draw(self, labels: Tensor, frame: int, present_from_future: Tensor) -> Tensor:
        """Return a future frame's (X, Y, Z) labels with the objects that must not be dropped."""

    def compute_loss(self, sample: OccupancySample) -> Tensor: ...
