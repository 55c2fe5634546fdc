"""The spatio-temporal transformer: a U-Net over maps of code vectors, beside one over pose tokens.

Each frame passes through it twice. As a memory, it never attends, so its features depend on no
other frame and a roll-out can cache them. As a query, it attends to the memories up to its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.errors import Occ4dError
from occ4d.models.layers import Conv
from occ4d.registry import MODELS
from occ4d_occworld.blocks import (
    ConvBlock,
    MapNorm,
    PoseBlock,
    TimeBlock,
    apply_to_maps,
    build_perceptron,
)


class Tokens(NamedTuple):
    maps: Tensor  # (B, T, h, w, C)
    poses: Tensor  # (B, T, C)

    def join(self, other: "Tokens", dim: int) -> "Tokens":
        return Tokens(*(torch.cat(pair, dim) for pair in zip(self, other, strict=True)))

    def get_last(self, frame_count: int) -> "Tokens":
        return Tokens(self.maps[:, -frame_count:], self.poses[:, -frame_count:])


class _Stage(nn.Module):
    """The blocks of one resolution."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        norms: Sequence[nn.Module],
        heads: int,
        time_depth: int,
        pose_depth: int,
    ) -> None:
        super().__init__()
        self.time_block = TimeBlock(inputs, heads, time_depth)
        self.pose_block = PoseBlock(inputs, heads, pose_depth)
        self.perceptron = build_perceptron(inputs, outputs)
        self.convs = nn.Sequential(
            ConvBlock(inputs, outputs, norms[0]), ConvBlock(outputs, outputs, norms[1])
        )

    def forward(
        self, tokens: Tokens, memory: Tokens | None = None, time_first: bool = False
    ) -> Tokens:
        maps, poses = tokens
        if memory is not None:
            maps = self.time_block(maps, memory.maps)
            poses = self.pose_block(poses, memory.poses, maps if time_first else tokens.maps)
        return Tokens(apply_to_maps(self.convs, maps), self.perceptron(poses))


@MODELS.register_module()
class WorldTransformer(nn.Module):
    """Predicts the next frame's code logits and pose features.

    Args:
        size: rows and columns of the maps.
        widths: channels of the two resolutions' outputs, and of the middle.
        time_depth, pose_depth: layers in each time block and pose block.
        max_frames: the longest sequence.
        affine_norms: the convolutions' LayerNorms have a scale and a shift for every cell, which
            ties the weights to `size`.
        output_kernel: of the convolution that gives the logits.
        copy_logit: if set, a further output channel adds to the logit of each cell's last code, and
            starts at this value. A short schedule then need not learn to copy every code.
    """

    def __init__(
        self,
        channels: int,
        code_count: int,
        size: tuple[int, int],
        widths: Sequence[int] = (128, 256, 512),
        heads: int = 8,
        time_depth: int = 6,
        pose_depth: int = 2,
        max_frames: int = 15,
        affine_norms: bool = True,
        output_kernel: int = 3,
        copy_logit: float | None = None,
    ) -> None:
        super().__init__()
        if min(size) < 4:
            raise Occ4dError(f"OccWorld's latent map is {size}, but needs at least 4 cells a side.")
        sizes = [(size[0] >> level, size[1] >> level) for level in range(3)]
        fine, coarse, middle = widths

        def build_stage(
            inputs: int, outputs: int, level: int, is_down: bool, depth: int = 1
        ) -> _Stage:
            shapes = [sizes[level] if is_down else (n, *sizes[level]) for n in (inputs, outputs)]
            norms = [nn.LayerNorm(list(s)) if affine_norms else MapNorm(len(s)) for s in shapes]
            return _Stage(inputs, outputs, norms, heads, depth * time_depth, depth * pose_depth)

        self.max_frames, self.copy_logit = max_frames, copy_logit
        self.map_times = nn.Embedding(max_frames + 1, channels)
        self.pose_times = nn.Embedding(max_frames + 1, channels)
        self.down = nn.ModuleList(
            [build_stage(channels, fine, 0, True), build_stage(fine, coarse, 1, True)]
        )
        self.downsamples = nn.ModuleList(nn.Conv2d(n, n, 2, stride=2) for n in (fine, coarse))
        self.middle = build_stage(coarse, middle, 2, False, depth=0)
        steps = (middle, coarse), (coarse, fine)
        self.upsamples = nn.ModuleList(nn.ConvTranspose2d(*step, 2, stride=2) for step in steps)
        self.pose_projections = nn.ModuleList(nn.Linear(*step) for step in steps)
        self.up = nn.ModuleList(
            [build_stage(2 * coarse, coarse, 1, False), build_stage(2 * fine, fine, 0, False)]
        )
        self.to_logits = Conv(fine, code_count + (copy_logit is not None), output_kernel)
        self.to_poses = nn.Linear(fine, channels)

    def compute_memories(self, tokens: Tokens, first_frame: int = 0) -> list[Tokens]:
        """Return what the queries of each of the four attending stages attend to."""
        return self._run_stages(self._add_times(tokens, first_frame), [None] * 4)

    def forward(self, tokens: Tokens, memories: list[Tokens], codes: Tensor) -> Tokens:
        """Predict the frame after each of `tokens`, which are the last frames of `memories`.

        Args:
            codes: (B, T, h, w) those of `tokens`.

        Returns:
            (B, T, h, w, codes) logits and (B, T, C) pose features.
        """
        first_frame = memories[0].poses.shape[1] - tokens.poses.shape[1]
        *_, last_input = self._run_stages(self._add_times(tokens, first_frame + 1), memories)
        maps, poses = self.up[-1](last_input, memories[-1], time_first=True)
        logits = apply_to_maps(self.to_logits, maps)
        if self.copy_logit is not None:
            logits = logits[..., :-1].scatter_add(
                -1, codes[..., None], logits[..., -1:] + self.copy_logit
            )
        return Tokens(logits, self.to_poses(poses))

    def _add_times(self, tokens: Tokens, first_row: int) -> Tokens:
        rows = slice(first_row, first_row + tokens.poses.shape[1])
        maps = tokens.maps + self.map_times.weight[rows, None, None]
        return Tokens(maps, tokens.poses + self.pose_times.weight[rows])

    def _run_stages(self, tokens: Tokens, memories: Sequence[Tokens | None]) -> list[Tokens]:
        """Return each attending stage's input. A memory has no use for the last one's output."""
        inputs, skips = [], []
        for stage, downsample, memory in zip(self.down, self.downsamples, memories, strict=False):
            inputs.append(tokens)
            skips.append(tokens := stage(tokens, memory))
            tokens = Tokens(apply_to_maps(downsample, tokens.maps), tokens.poses)
        inputs.append(self._merge(0, self.middle(tokens), skips[1]))
        tokens = self.up[0](inputs[-1], memories[2], time_first=True)
        return [*inputs, self._merge(1, tokens, skips[0])]

    def _merge(self, index: int, tokens: Tokens, skip: Tokens) -> Tokens:
        maps = apply_to_maps(self.upsamples[index], tokens.maps)
        rows, columns = (skip.maps.shape[axis] - maps.shape[axis] for axis in (2, 3))
        maps = F.pad(maps, (0, 0, 0, columns, 0, rows))  # an odd size loses a cell on the way down
        return Tokens(maps, self.pose_projections[index](tokens.poses)).join(skip, dim=-1)
