"""The tokeniser's decoder, which mirrors `BEVEncoder`."""

from collections.abc import Sequence

from torch import Tensor, nn

from occ4d.errors import Occ4dError
from occ4d.models.layers import Conv, NormConv, ResBlock, SelfAttention, apply_per_frame
from occ4d.registry import MODELS


@MODELS.register_module()
class BEVDecoder(nn.Module):
    """Residual stages, each on a map twice the size of the last. The first has self-attention.

    Args:
        widths: channels of each stage, from the finest to the coarsest, as in the encoder.
        blocks: residual blocks in each stage.
    """

    def __init__(
        self,
        column_channels: int,
        channels: int,
        stride: int,
        widths: Sequence[int] = (64, 128, 256),
        blocks: int = 2,
    ) -> None:
        super().__init__()
        if stride != 2 ** (len(widths) - 1):
            raise Occ4dError(
                f"model.decoder.widths needs {stride.bit_length()} values for the encoder's "
                f"stride of {stride}."
            )
        width = widths[-1]
        layers: list[nn.Module] = [Conv(channels, width)]
        layers += [ResBlock(width, width), SelfAttention(width), ResBlock(width, width)]
        for stage, outputs in enumerate(reversed(widths)):
            if stage:
                layers.append(_UpsamplingConv(width, width))
            for _ in range(blocks):
                layers.append(ResBlock(width, outputs))
                width = outputs
                if not stage:
                    layers.append(SelfAttention(width))
        self.layers = nn.Sequential(*layers, NormConv(width, column_channels))

    def forward(self, latents: Tensor) -> Tensor:
        """Decode (B, T, C, h, w) latents into (B, T, Z·E, X, Y) maps."""
        return apply_per_frame(self.layers, latents)


class _UpsamplingConv(Conv):
    def forward(self, maps: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(maps, upsample=True)
