"""What an object's motion depends on besides its own track: its neighbours and the road ahead.

Inputs are in metres and frame periods, along and across each object's heading.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.geometry.constants import get_constant
from occ4d.models.layers import build_linear
from occ4d.structures import Layout
from occ4d.structures.raster_map import MAP_VALUES
from occ4d.tracking.objects import rotate, unrotate
from occ4d_gastvp.window import MapCrop, build_mlp

NEIGHBOUR_COUNT = 8
AHEAD = tuple(index / 8 for index in range(-1, 9))  # sample rows, as fractions of the look-ahead
ACROSS = (-12, -7.5, -4.5, -2.6, -1.2, 0, 1.2, 2.6, 4.5, 7.5, 12)  # sample columns, in metres
MAP_CELL, MAP_RADIUS = 0.4, 64.0  # metres, of the map as resampled in the present frame
POOLING = 4  # cells that are averaged, so that thin lines show between the samples


class NeighbourEncoder(nn.Module):
    """Pools the relative states of the agents that are nearest to each object's path."""

    def __init__(self, state_size: int, width: int) -> None:
        super().__init__()
        self.mlp = build_mlp(9 + state_size, width, width, gain=1.0)

    def forward(
        self, positions: Tensor, velocities: Tensor, states: Tensor, headings: Tensor
    ) -> Tensor:
        """Return (K, width) features. The last of the K + 1 agents is the ego vehicle.

        Args:
            positions, velocities: (K + 1, 2).
            states: (K + 1, state_size).
            headings: (K + 1, 2) unit vectors.
        """
        offsets = unrotate(positions - positions[:-1, None], headings[:-1, None])
        # The agents in the lane ahead matter most.
        distances = (
            (offsets - get_constant([5.0, 0], offsets)) * get_constant([1, 4], offsets)
        ).norm(dim=-1)
        distances = distances + 1e4 * (offsets.abs().sum(-1) == 0)  # the object itself
        distances, nearest = F.pad(distances, (0, NEIGHBOUR_COUNT), value=1e4).topk(
            NEIGHBOUR_COUNT, largest=False
        )
        nearest = nearest * (distances < 1e4)
        offsets = offsets.gather(1, nearest[..., None].expand(-1, -1, 2))
        other_velocities = unrotate(velocities[nearest], headings[:-1, None])
        closing = other_velocities - unrotate(velocities[:-1], headings[:-1])[:, None]
        alignment = (headings[nearest] * headings[:-1, None]).sum(-1, keepdim=True).square()
        features = [
            offsets / get_constant([15, 10], offsets),
            (offsets / get_constant([6, 1.5], offsets)).tanh(),
            other_velocities / 3,
            closing.asinh(),
            alignment,
            states[nearest],
        ]
        return (self.mlp(torch.cat(features, dim=-1)).relu() * (distances[..., None] < 1e4)).amax(1)


class RoadEncoder(nn.Module):
    """Samples the static classes, and a raster map if there is one, ahead of each object."""

    def __init__(
        self, layout: Layout, movable: list[int], reads_map: bool, width: int, depth: int = 4
    ) -> None:
        super().__init__()
        self.layout = layout
        self.static = [label for label in range(layout.free) if label not in movable]
        self.to_channels = build_linear(
            len(self.static) + 1 + reads_map * len(MAP_VALUES), depth, 2.0
        )
        self.to_features = build_linear(len(AHEAD) * len(ACROSS) * depth, width)

    def forward(
        self,
        present: Tensor,
        raster_map: MapCrop | None,
        positions: Tensor,
        headings: Tensor,
        speeds: Tensor,
    ) -> Tensor:
        """Return (K, width) features, from the (X, Y, Z) present labels."""
        ahead = (8 + 6 * speeds)[:, None, None] * get_constant(AHEAD, speeds)[:, None]
        local = torch.stack(torch.broadcast_tensors(ahead, get_constant(ACROSS, speeds)), dim=-1)
        points = positions[:, None] + rotate(local.flatten(1, 2), headings[:, None])
        grid = self.layout.grid
        samples = [_sample(self._rasterise_labels(present), grid.to_unit(points))]
        if raster_map is not None:
            samples.append(
                _sample(self._rasterise_map(raster_map), points / (2 * MAP_RADIUS) + 0.5)
            )
        return self.to_features(self.to_channels(torch.cat(samples, dim=-1)).flatten(1))

    def _rasterise_labels(self, labels: Tensor) -> Tensor:
        """Return each static class's share of the columns, and ones to mark the grid's inside."""
        columns = labels[::2, ::2].long()
        presence = torch.zeros(*columns.shape[:2], self.layout.num_classes, device=labels.device)
        presence = presence.scatter(2, columns, torch.ones_like(columns).float())
        presence = presence.index_select(2, get_constant(self.static, columns))
        planes = F.pad(presence, (0, 1), value=1.0).movedim(-1, 0)[None]
        return F.avg_pool2d(planes, POOLING // 2, ceil_mode=True)

    def _rasterise_map(self, raster_map: MapCrop) -> Tensor:
        axis = torch.arange(round(2 * MAP_RADIUS / MAP_CELL), device=raster_map.values.device)
        axis = (axis + 0.5) * MAP_CELL - MAP_RADIUS
        x, y = torch.meshgrid(axis, axis, indexing="ij")
        values = raster_map.look_up(torch.stack([x, y, 0 * x], dim=-1))
        is_value = values == torch.arange(len(MAP_VALUES), device=axis.device)[:, None, None]
        return F.avg_pool2d(is_value.float()[None], POOLING)


def _sample(planes: Tensor, positions: Tensor) -> Tensor:
    """Read (1, C, rows, columns) planes at (K, S, 2) positions from 0 to 1, giving (K, S, C)."""
    # The padding row keeps the sampler's input from being empty.
    coordinates = F.pad(2 * positions.flip(-1) - 1, (0, 0, 0, 0, 0, 1))
    return F.grid_sample(planes, coordinates[None], align_corners=False)[0, :, :-1].movedim(0, -1)
