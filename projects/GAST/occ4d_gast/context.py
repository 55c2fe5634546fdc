"""Dual-path context: spatial in one shared frame, and temporal in each frame's ego frame.

Both paths take all H + F latents and return features for the future frames.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from occ4d.geometry.constants import get_constant
from occ4d.geometry.warp import clamp_to_centres, scatter_mean
from occ4d.models.execution import Tunable
from occ4d.models.layers import (
    Conv,
    ResBlock,
    apply_per_frame,
    join_frames,
    select_frames,
    split_frames,
)
from occ4d.ops.convolution import repeat_cells
from occ4d.ops.sampling import sample_map
from occ4d.registry import MODELS


@MODELS.register_module()
class PositionCodes(nn.Module):
    """Frozen sine codes of a cell's row, column and frame.

    Args:
        column_first: the column's code takes the first half of the channels, as in the release.
    """

    def __init__(
        self, channels: int, frames: int, size: tuple[int, int], column_first: bool = False
    ) -> None:
        super().__init__()
        rows, columns = (_compute_sine_code(count, channels // 2) for count in size)
        codes = torch.broadcast_tensors(rows[:, None], columns[None])
        spatial = torch.cat(codes[::-1] if column_first else codes, dim=-1)
        self.spatial = nn.Parameter(spatial, requires_grad=False)
        self.temporal = nn.Parameter(_compute_sine_code(frames, channels), requires_grad=False)

    def forward(self, latents: Tensor) -> Tensor:
        """Add the codes to (B, H + F, C, h, w) latents."""
        cells = latents.movedim(2, -1) + self.spatial.to(latents.dtype)
        return cells.add_(self.temporal[:, None, None]).movedim(-1, 2)


def _compute_sine_code(positions: int, channels: int) -> Tensor:
    angles = torch.arange(positions)[:, None] / 10_000 ** (torch.arange(0, channels, 2) / channels)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


@MODELS.register_module()
class WorldPyramid(Tunable):
    """Global spatial context aggregation: all frames fused in one map, at several resolutions.

    The map just covers the cells of all frames.

    Args:
        scales: size of each level as a multiple of the latent's, coarse to fine.
        width: channels inside the pyramid; the latent's by default.
        centred_reads: if False, read half a cell off and fade at the far edges, like the release.
    """

    def __init__(
        self,
        channels: int,
        scales: Sequence[float] = (1, 2, 4),
        width: int | None = None,
        dropout: float = 0.1,
        centred_reads: bool = True,
    ) -> None:
        super().__init__()
        self.scales, self.centred_reads = scales, centred_reads
        self.out_channels = width = width or channels
        self.levels = nn.ModuleList(Conv(channels, width) for _ in scales)
        self.merges = nn.ModuleList(ResBlock(2 * width, width, dropout) for _ in scales[1:])

    def forward(self, latents: Tensor, cells: Tensor, output_frames: list[int]) -> Tensor:
        """Fuse all frames, and sample the result at the cells of `output_frames`.

        Args:
            latents: (B, T, C, h, w).
            cells: (B, T, h, w, 2) their cell centres along the map's axes.

        Returns:
            (B, len(output_frames), width, h, w).
        """
        low, high = cells.amin((1, 2, 3), keepdim=True), cells.amax((1, 2, 3), keepdim=True)
        positions = (cells - low) / (high - low)
        points = latents.movedim(2, -1).flatten(1, 3)
        sizes = [tuple(round(scale * n) for n in latents.shape[3:]) for scale in self.scales]
        world, *finer = (
            conv(scatter_mean(points, positions.flatten(1, 3), size))
            for conv, size in zip(self.levels, sizes, strict=True)
        )
        for merge, level in zip(self.merges, finer, strict=True):
            world = merge(torch.cat([repeat_cells(world, size=level.shape[2:]), level], dim=1))
        reads = select_frames(positions, output_frames)
        if self.centred_reads:
            reads = clamp_to_centres(reads, sizes[-1])
        else:
            reads = reads + 0.5 / get_constant(sizes[-1], reads)
        return sample_map(world, reads, self.tuned)


@MODELS.register_module()
class ConvGRU(nn.Module):
    """Temporal dynamics extraction: stacked convolutional GRU cells, run oldest frame first.

    Args:
        width: channels of the state; the latent's by default.
    """

    def __init__(self, channels: int, width: int | None = None, layers: int = 2) -> None:
        super().__init__()
        self.out_channels = width = width or channels
        self.to_input = Conv(channels, width, kernel=1)
        self.cells = nn.ModuleList(_GRUCell(width) for _ in range(layers))
        self.to_output = Conv(width, width, kernel=1)

    def forward(self, latents: Tensor, output_frames: list[int]) -> Tensor:
        """Map (B, T, C, h, w) latents to (B, len(output_frames), width, h, w) features."""
        frames = [self.to_input(frame) for frame in split_frames(latents)[: max(output_frames) + 1]]
        for cell in self.cells:
            state = torch.zeros_like(frames[0])
            for time, frame in enumerate(frames):
                frames[time] = state = cell(frame, state)
        return apply_per_frame(
            self.to_output, join_frames(*(frames[time][:, None] for time in output_frames))
        )


class _GRUCell(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gates = Conv(2 * width, 2 * width)
        self.candidate = Conv(2 * width, width)

    def forward(self, frame: Tensor, state: Tensor) -> Tensor:
        reset, update = self.gates(torch.cat([frame, state], dim=1)).sigmoid().chunk(2, dim=1)
        candidate = self.candidate(torch.cat([frame, reset * state], dim=1)).tanh()
        return torch.lerp(state, candidate, update)
