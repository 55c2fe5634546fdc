"""The convolutional encoder from voxel labels to bird's-eye latents."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from occ4d.models.class_embedding import ClassEmbedding
from occ4d.models.execution import Tunable
from occ4d.models.layers import (
    Conv,
    NormConv,
    ResBlock,
    SelfAttention,
    apply_per_frame,
    unfold_time,
)
from occ4d.models.published_weights import PublishedWeights
from occ4d.ops import cpu
from occ4d.ops.label_convolution import convolve_labels
from occ4d.registry import MODELS

# The published encoder's layers, in running order.
_PUBLISHED_NAMES = (
    "conv_in",
    *("down.0.block.0", "down.0.block.1", "down.0.downsample.conv"),
    *("down.1.block.0", "down.1.block.1", "down.1.downsample.conv"),
    *("down.2.block.0", "down.2.attn.0", "down.2.block.1", "down.2.attn.1"),
    *("mid.block_1", "mid.attn_1", "mid.block_2", ""),
)


@MODELS.register_module()
class BEVEncoder(Tunable):
    """Residual stages, each on a map half the size of the last.

    Args:
        column_channels: channels of an embedded voxel column.
        channels: the number of latent channels.
        widths: channels of each stage.
        blocks: residual blocks in each stage.
        attention: whether the last stage has self-attention and a middle block.
    """

    frame_by_frame = True  # frames are encoded independently, so a stream can cache their latents

    def __init__(
        self,
        column_channels: int,
        channels: int,
        widths: Sequence[int] = (64, 128, 256),
        blocks: int = 2,
        attention: bool = True,
    ) -> None:
        super().__init__()
        width = widths[0]
        layers: list[nn.Module] = [Conv(column_channels, width)]
        for stage, outputs in enumerate(widths, start=1):
            if stage > 1:
                layers.append(Conv(width, width, stride=2))
            for _ in range(blocks):
                layers.append(ResBlock(width, outputs))
                width = outputs
                if attention and stage == len(widths):
                    layers.append(SelfAttention(width))
        if attention:
            layers += [ResBlock(width, width), SelfAttention(width), ResBlock(width, width)]
        self.layers = nn.Sequential(*layers, NormConv(width, channels))
        self.stride = 2 ** (len(widths) - 1)

    def forward(self, labels: Tensor, embedding: ClassEmbedding) -> Tensor:
        """Encode (B, T, X, Y, Z) labels into (B, T, C, X / stride, Y / stride) latents."""
        if not (self.tuned and cpu.supports(labels) and not torch.is_grad_enabled()):
            return apply_per_frame(self.layers, embedding(labels))
        first: Any = self.layers[0]
        latents = []
        for frame in labels.flatten(0, 1).split(1):  # so that the maps stay in the cache
            maps = convolve_labels(frame, embedding.weight, first)
            if torch.is_autocast_enabled("cpu"):
                maps = maps.to(torch.get_autocast_dtype("cpu"))
            latents.append(self.layers[1:](maps))
        return unfold_time(torch.cat(latents), len(labels))

    def load_published(self, weights: PublishedWeights, prefix: str) -> None:
        weights.load_each(self.layers, prefix, _PUBLISHED_NAMES)
