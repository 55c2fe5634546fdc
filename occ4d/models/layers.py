"""Building blocks for bird's-eye feature maps, (N, C, rows, columns) unless stated."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.geometry.constants import get_constant
from occ4d.models.execution import Tunable
from occ4d.ops import cpu_attention, direct_convolution
from occ4d.ops.convolution import convolve
from occ4d.ops.sampling import sample
from occ4d.registry import MODELS


def build_group_norm(channels: int) -> nn.GroupNorm:
    """Build a GroupNorm of 32 groups, or fewer so that each has at least two channels."""
    return nn.GroupNorm(math.gcd(32, channels // 2), channels, eps=1e-6)


def build_linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    """Build a linear layer with Xavier-uniform weights and zero bias."""
    layer = Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def fold_time(frames: Tensor) -> Tensor:
    """View (B, T, C, rows, columns) as (B·T, C, rows, columns)."""
    # Direct flattening gives a single frame strides that PyTorch does not treat as channels-last.
    return frames.movedim(2, -1).flatten(0, 1).movedim(-1, 1)


def unfold_time(maps: Tensor, batch: int) -> Tensor:
    """View (B·T, C, rows, columns) as (B, T, C, rows, columns); the inverse of `fold_time`."""
    return maps.movedim(1, -1).unflatten(0, (batch, -1)).movedim(-1, 2)


def apply_per_frame(module: nn.Module, frames: Tensor) -> Tensor:
    """Apply a module to each frame of (B, T, C, rows, columns)."""
    return unfold_time(module(fold_time(frames)), len(frames))


def join_frames(*sequences: Tensor) -> Tensor:
    """Concatenate (B, T, C, rows, columns) sequences in time, with channels last in memory."""
    return torch.cat([frames.movedim(2, -1) for frames in sequences], dim=1).movedim(-1, 2)


def select_frames(sequence: Tensor, frames: list[int]) -> Tensor:
    """Return `sequence[:, frames]` for ascending `frames`, with no host-to-device copy."""
    if not frames or frames[-1] - frames[0] < len(frames):
        return sequence.narrow(1, frames[0] if frames else 0, len(frames))
    return torch.stack([sequence[:, frame] for frame in frames], dim=1)


def split_frames(frames: Tensor) -> list[Tensor]:
    """Split a sequence into T (B, C, rows, columns) maps, whose gradients stay channels-last."""
    return [cells.movedim(-1, 1) for cells in frames.movedim(2, -1).unbind(1)]


class Conv(nn.Conv2d, Tunable):
    """A convolution that keeps the map's size, or divides it by `stride`."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding=kernel // 2)

    def forward(self, maps: Tensor, **fused: Any) -> Tensor:  # type: ignore[override]
        """Convolve with the `fused` operations of `occ4d.ops.convolution.convolve`."""
        return convolve(maps, self, self.tuned, **fused)


class PatchConv(nn.Conv2d, Tunable):
    """A convolution of patches that do not overlap."""

    def __init__(self, inputs: int, outputs: int, size: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, size, size, bias=bias)

    def forward(self, maps: Tensor) -> Tensor:
        if self.tuned and direct_convolution.supports(maps, self.weight):
            return direct_convolution.convolve(maps, self, self.weight, self.bias)
        return super().forward(maps)


class Linear(nn.Linear, Tunable):
    """A linear layer, with a faster kernel for large inputs on some CPUs."""

    def forward(self, inputs: Tensor) -> Tensor:
        if self.tuned and direct_convolution.supports(inputs, self.weight):
            return direct_convolution.apply_linear(inputs, self)
        return super().forward(inputs)


class NormConv(nn.Module):
    """GroupNorm, SiLU, convolution."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 3) -> None:
        super().__init__()
        self.norm = build_group_norm(inputs)
        self.conv = Conv(inputs, outputs, kernel)

    def forward(self, maps: Tensor, **fused: Any) -> Tensor:
        return self.conv(maps, norm=self.norm, **fused)


@MODELS.register_module()
class ResBlock(Tunable):
    """Two `NormConv`s and a skip connection, after 2x nearest upsampling if `upsample` is set."""

    def __init__(
        self, inputs: int, outputs: int, dropout: float = 0.0, upsample: bool = False
    ) -> None:
        super().__init__()
        self.first = NormConv(inputs, outputs)
        self.second = NormConv(outputs, outputs)
        self.skip = nn.Identity() if inputs == outputs else Conv(inputs, outputs, kernel=1)
        self.dropout = dropout
        self.upsample = upsample

    def forward(self, maps: Tensor) -> Tensor:
        return self.run_checkpointed(self._forward, maps)

    def _forward(self, maps: Tensor) -> Tensor:
        hidden = self.first(maps, upsample=self.upsample)
        dropout = self.dropout if self.training else 0.0
        return self.second(hidden, dropout=dropout, residual=self.skip(maps))


class SelfAttention(Tunable):
    """Single-head attention among all cells of a map, with a skip."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = build_group_norm(channels)
        self.to_qkv = Conv(channels, 3 * channels, kernel=1)
        self.to_output = Conv(channels, channels, kernel=1)

    def forward(self, maps: Tensor) -> Tensor:
        query, key, value = self.to_qkv(self.norm(maps)).flatten(2).mT[:, None].chunk(3, dim=-1)
        if self.tuned and cpu_attention.supports(query):
            attended = cpu_attention.attend(query, key, value)
        # On a CPU without AMX the fused kernel is no faster in bf16, where plain products are.
        elif self.tuned and not (query.is_cpu and query.dtype == torch.bfloat16):
            attended = F.scaled_dot_product_attention(query, key, value)
        else:
            attended = (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value
        return maps + self.to_output(attended[:, 0].unflatten(1, maps.shape[2:]).movedim(-1, 1))


@MODELS.register_module()
class DeformableLayer(Tunable):
    """A transformer layer in which each cell attends to a few learned points near a reference.

    Args:
        nested_skip: add the query twice, as a layer around mmcv's module with its own skip does.
        clamp_references: move a reference outside the map onto its edge.
    """

    def __init__(
        self,
        channels: int,
        heads: int = 4,
        points: int = 8,
        hidden: int = 512,
        dropout: float = 0.1,
        nested_skip: bool = False,
        clamp_references: bool = False,
    ) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.nested_skip, self.clamp_references = nested_skip, clamp_references
        self.value_code = nn.Parameter(torch.randn(channels))
        self.to_values = build_linear(channels, channels)
        self.to_offsets = build_linear(channels, heads * points * 2)
        self.to_weights = build_linear(channels, heads * points)
        self.to_output = nn.Sequential(build_linear(channels, channels), nn.Dropout(dropout))
        self.attention_norm = nn.LayerNorm(channels)
        self.feed_forward = nn.Sequential(
            build_linear(channels, hidden),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            build_linear(hidden, channels),
            nn.Dropout(dropout),
        )
        self.output_norm = nn.LayerNorm(channels)

    def forward(self, queries: Tensor, maps: Tensor, references: Tensor) -> Tensor:
        """Refine `queries` with features sampled from `maps`.

        Args:
            queries: (B, T, C, h, w).
            maps: (B, C, rows, columns).
            references: (B, T, h, w, 2) positions on `maps`, 0 to 1 from edge to edge.

        Returns:
            (B, T, C, h, w).
        """
        cells = queries.movedim(2, -1)
        x = cells.flatten(1, 3)
        values = self.to_values(maps.movedim(1, -1) + self.value_code.to(maps.dtype))
        offsets = self.to_offsets(x).unflatten(-1, (self.heads, -1, 2))  # in cells
        cell_size = 1 / get_constant(maps.shape[2:], references)
        references = references.clamp(0, 1) if self.clamp_references else references
        positions = references.flatten(1, 3)[:, :, None, None] + offsets * cell_size
        weights = self.to_weights(x).unflatten(-1, (self.heads, -1)).softmax(-1)
        attended = sample(values.unflatten(-1, (self.heads, -1)), positions, weights, self.tuned)
        update = self.to_output(attended.flatten(2))
        if self.nested_skip:
            update = F.dropout(x + update, self.dropout, self.training)
        x = self.attention_norm(x + update)
        x = self.output_norm(x + self.feed_forward(x))
        return x.view(cells.shape).movedim(-1, 2)
