"""An encoder and a decoder that never convolve at full resolution, for training on a CPU."""

from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.models.class_embedding import ClassEmbedding
from occ4d.models.layers import ResBlock, apply_per_frame, build_linear
from occ4d.ops.indices import find_indices
from occ4d.registry import MODELS


@MODELS.register_module()
class PatchEncoder(nn.Module):
    """A linear map from each square of `stride` x `stride` columns, then residual blocks.

    Free space embeds as zero, so a CPU's cost depends only on the occupied voxels (about 5 %).
    """

    frame_by_frame = True

    def __init__(
        self, column_channels: int, channels: int, stride: int = 2, blocks: int = 1
    ) -> None:
        super().__init__()
        self.stride = stride
        self.project = build_linear(stride**2 * column_channels, channels)
        self.blocks = nn.Sequential(*(ResBlock(channels, channels) for _ in range(blocks)))

    def forward(self, labels: Tensor, embedding: ClassEmbedding) -> Tensor:
        """Encode (B, T, X, Y, Z) labels into (B, T, C, X / stride, Y / stride) latents."""
        patches = labels.unflatten(3, (-1, self.stride)).unflatten(2, (-1, self.stride))
        patches = patches.transpose(3, 4).flatten(-3)
        project = self._project_occupied if labels.is_cpu else self._project_all
        cells = project(patches.flatten(0, -2), embedding.weight)
        return apply_per_frame(self.blocks, cells.view(*patches.shape[:-1], -1).movedim(-1, 2))

    def _project_all(self, voxels: Tensor, embedding: Tensor) -> Tensor:
        """Map (patches, positions) labels to (patches, C), with fixed shapes for a GPU."""
        vectors = F.pad(embedding[:-1], (0, 0, 0, 1))
        return self.project(F.embedding(voxels.int(), vectors).flatten(1))

    def _project_occupied(self, voxels: Tensor, embedding: Tensor) -> Tensor:
        classes, width = embedding.shape
        # table[position, class] is the contribution of a voxel of that class at that position.
        table = embedding @ self.project.weight.T.unflatten(0, (-1, width))
        patch, position = find_indices(voxels != classes - 1).unbind(1)
        contributions = table.flatten(0, 1).index_select(
            0, position * classes + voxels[patch, position]
        )
        return self.project.bias.repeat(len(voxels), 1).index_add_(0, patch, contributions.float())


@MODELS.register_module()
class PatchDecoder(nn.Module):
    """Residual blocks, then a two-layer map from each cell to its square of columns."""

    mixes_frames = False

    def __init__(
        self, column_channels: int, channels: int, stride: int, blocks: int = 1, hidden: int = 64
    ) -> None:
        super().__init__()
        self.stride = stride
        self.blocks = nn.Sequential(*(ResBlock(channels, channels) for _ in range(blocks)))
        self.to_columns = nn.Sequential(build_linear(channels, stride**2 * hidden), nn.ReLU())
        self.to_voxels = build_linear(hidden, column_channels, gain=0.3)

    def forward(self, latents: Tensor) -> Tensor:
        """Decode (B, T, C, h, w) latents into (B, T, Z·E, X, Y) maps."""
        squares = self.to_columns(apply_per_frame(self.blocks, latents).movedim(2, -1))
        squares = squares.unflatten(-1, (self.stride, self.stride, -1))
        columns = squares.transpose(3, 4).flatten(4, 5).flatten(2, 3)
        return self.to_voxels(columns).movedim(-1, 2)
