"""Decoders from bird's-eye latents to voxel features."""

from torch import Tensor, nn

from occ4d.models.layers import (
    Conv,
    NormConv,
    ResBlock,
    apply_per_frame,
    build_group_norm,
)
from occ4d.registry import MODELS


@MODELS.register_module()
class FrameDecoder(nn.Module):
    """The release's decoder: nearest upsampling and 2D residual blocks, applied per frame.

    Args:
        stride: voxel columns along a latent cell's edge; a power of two.
    """

    mixes_frames = False

    def __init__(self, column_channels: int, channels: int, stride: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            Conv(channels, channels),
            *(ResBlock(channels, channels, upsample=True) for _ in range(stride.bit_length() - 1)),
            NormConv(channels, column_channels),
        )

    def forward(self, latents: Tensor) -> Tensor:
        """Decode (B, T, C, h, w) latents into (B, T, Z·E, X, Y) maps."""
        return apply_per_frame(self.layers, latents)


@MODELS.register_module()
class VolumeDecoder(nn.Module):
    """The paper's decoder: bilinear upsampling, then 3D residual blocks over time, x and y."""

    mixes_frames = True

    def __init__(
        self, column_channels: int, channels: int, stride: int, width: int = 64, blocks: int = 2
    ) -> None:
        super().__init__()
        self.narrow = nn.Sequential(
            Conv(channels, width), nn.Upsample(scale_factor=stride, mode="bilinear")
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(*_build_norm_conv3d(width), *_build_norm_conv3d(width))
            for _ in range(blocks)
        )
        self.head = NormConv(width, column_channels)

    def forward(self, latents: Tensor) -> Tensor:
        """Decode (B, T, C, h, w) latents into (B, T, Z·E, X, Y) maps."""
        volume = apply_per_frame(self.narrow, latents).transpose(1, 2)
        for block in self.blocks:
            volume = volume + block(volume)
        return apply_per_frame(self.head, volume.transpose(1, 2))


def _build_norm_conv3d(width: int) -> list[nn.Module]:
    return [build_group_norm(width), nn.SiLU(), nn.Conv3d(width, width, 3, padding=1)]
