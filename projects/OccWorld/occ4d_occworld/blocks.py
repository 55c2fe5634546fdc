"""The transformer's blocks. Maps are (B, T, h, w, C), and pose tokens (B, T, C)."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.models.attention import CrossAttention
from occ4d.models.layers import Conv


def apply_to_maps(module: Callable[[Tensor], Tensor], maps: Tensor) -> Tensor:
    """Apply a module of (N, C, h, w) tensors to each frame of (B, T, h, w, C) maps."""
    return module(maps.flatten(0, 1).movedim(-1, 1)).movedim(1, -1).unflatten(0, maps.shape[:2])


def build_perceptron(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, outputs), nn.ReLU(), nn.Linear(outputs, outputs), nn.ReLU()
    )


def _build_feed_forward(channels: int) -> nn.Sequential:
    hidden = 4 * channels
    layers = dict(fc1=nn.Linear(channels, hidden), gelu=nn.GELU(), fc2=nn.Linear(hidden, channels))
    return nn.Sequential(OrderedDict(layers))


class TimeBlock(nn.ModuleList):
    """In each cell on its own, the query frames attend causally to the memory frames."""

    def __init__(self, channels: int, heads: int, depth: int) -> None:
        super().__init__(
            nn.ModuleList(
                [
                    *(CrossAttention(channels, heads), nn.LayerNorm(channels)),
                    *(_build_feed_forward(channels), nn.LayerNorm(channels)),
                ]
            )
            for _ in range(depth)
        )

    def forward(self, maps: Tensor, memory: Tensor) -> Tensor:
        cells = maps.movedim(1, 3)
        x, memory = cells.flatten(0, 2), memory.movedim(1, 3).flatten(0, 2).contiguous()
        for attention, attention_norm, feed_forward, output_norm in cast(Any, self):
            x = attention_norm(x + attention(x, memory))
            x = output_norm(x + feed_forward(x))
        return x.reshape(cells.shape).movedim(3, 1)


class PoseBlock(nn.ModuleList):
    """Each query pose attends causally to the memory poses, then to its own frame's map."""

    def __init__(self, channels: int, heads: int, depth: int) -> None:
        super().__init__(
            nn.ModuleList(
                [
                    *(CrossAttention(channels, heads), nn.LayerNorm(channels)),
                    *(CrossAttention(channels, heads), nn.LayerNorm(channels)),
                    *(_build_feed_forward(channels), nn.LayerNorm(channels)),
                ]
            )
            for _ in range(depth)
        )

    def forward(self, poses: Tensor, memory: Tensor, maps: Tensor) -> Tensor:
        cells = maps.flatten(0, 1).flatten(1, 2)
        for temporal, temporal_norm, spatial, spatial_norm, feed_forward, norm in cast(Any, self):
            poses = temporal_norm(poses + temporal(poses, memory))
            attended = spatial(poses.flatten(0, 1)[:, None], cells)
            poses = spatial_norm(poses + attended.view(poses.shape))
            poses = norm(poses + feed_forward(poses))
        return poses


class MapNorm(nn.Module):
    """LayerNorm without parameters over the last `axis_count` axes of (N, C, h, w) maps."""

    def __init__(self, axis_count: int) -> None:
        super().__init__()
        self.axis_count = axis_count

    def forward(self, maps: Tensor) -> Tensor:
        # As a GroupNorm, it keeps the channels last in memory.
        return F.group_norm(maps, maps.shape[1] if self.axis_count == 2 else 1)


class ConvBlock(nn.Module):
    """ReLU(skip + conv(ReLU(conv(LayerNorm)))) on (N, C, h, w) maps."""

    def __init__(self, inputs: int, outputs: int, norm: nn.Module) -> None:
        super().__init__()
        self.ln = norm
        self.conv1, self.conv2 = Conv(inputs, outputs), Conv(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else Conv(inputs, outputs, kernel=1)

    def forward(self, maps: Tensor) -> Tensor:
        return self.conv2(self.conv1(self.ln(maps)).relu(), residual=self.shortcut(maps)).relu()
