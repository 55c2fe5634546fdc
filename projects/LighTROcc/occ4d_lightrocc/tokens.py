"""Image encoding into tokens, with embeddings of camera, position and time."""

import math
from collections.abc import Sequence

import torch
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.errors import Occ4dError
from occ4d.geometry.constants import get_constant
from occ4d.geometry.poses import compose, invert
from occ4d.models.execution import Tunable
from occ4d.models.layers import PatchConv
from occ4d.ops import cpu
from occ4d.registry import MODELS
from occ4d.structures import Views

IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # of RGB
POSE_SCALE = 10.0  # metres; normalises translations in the camera embedding
CPU_PIXELS = 4_500_000  # per chunk: enough to amortise each kernel, with little memory


@MODELS.register_module()
class ImageEncoder(BaseModule, Tunable):
    """A backbone, and a neck that brings all its stages to one stride.

    Args:
        width: the number of channels per stage in the neck.
        norm_groups: the number of GroupNorm groups per stage in the neck, reduced to its greatest
            common divisor with `width`. None selects BatchNorm.
    """

    frame_by_frame = True  # frames are encoded independently, so a stream can cache their features
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        channels: int,
        backbone: dict,
        width: int = 128,
        stride: int = 16,
        norm_groups: int | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.stride = MODELS.build(backbone), stride
        widths, self.strides = _measure_stages(self.backbone)
        self.resize = nn.ModuleList(
            PatchConv(inputs, width, stride // stage_stride, bias=False)
            if stage_stride <= stride
            else nn.ConvTranspose2d(
                inputs, width, stage_stride // stride, stage_stride // stride, bias=False
            )
            for inputs, stage_stride in zip(widths, self.strides, strict=True)
        )
        stacked = width * len(self.resize)
        norm = (
            nn.GroupNorm(math.gcd(norm_groups, width) * len(self.resize), stacked)
            if norm_groups
            else nn.BatchNorm2d(stacked)
        )
        self.merge = nn.Sequential(norm, nn.ReLU(inplace=True), PatchConv(stacked, channels, 1))
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN), persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD), persistent=False)

    def forward(self, views: Views) -> Tensor:
        """Return (B, H, C, rows / stride, columns / stride, channels); 0 for a missing camera."""
        images, valid = views.images, views.cameras.valid
        rows, columns, multiple = *views.cameras.image_size, max(self.stride, *self.strides)
        if rows % multiple or columns % multiple:
            raise Occ4dError(
                f"The images are {columns} x {rows}. Give LoadImages a size whose sides are "
                f"multiples of {multiple}, the backbone's stride."
            )
        is_complete = views.complete or bool(valid.all())
        images = images.flatten(0, 2) if is_complete else images[valid]
        updates_statistics = any(
            isinstance(m, nn.BatchNorm2d) and m.training for m in self.backbone.modules()
        )
        is_chunked = self.tuned and cpu.supports(images) and not updates_statistics
        chunk_size = max(1, CPU_PIXELS // (rows * columns))
        stages = [
            self._encode_stages(part)
            for part in (images.split(chunk_size) if is_chunked else [images])
        ]
        maps = (
            self.merge(torch.cat(stages) if len(stages) > 1 else stages[0]).movedim(1, -1).float()
        )
        if is_complete:
            return maps.unflatten(0, valid.shape)
        return maps.new_zeros(*valid.shape, *maps.shape[1:]).index_put_((valid,), maps)

    def _encode_stages(self, images: Tensor) -> Tensor:
        rows = images.flatten(2)  # a last axis of 3 would not vectorise
        mean, std = (value.repeat(images.shape[2]) for value in (self.mean, self.std))
        if self.tuned and rows.is_cuda and torch.is_autocast_enabled("cuda"):  # in one pass
            x = torch.empty_like(rows, dtype=torch.get_autocast_dtype("cuda"))
            torch.addcmul(-mean / std, rows, 1 / std, out=x)
        else:
            x = rows.float().sub_(mean).div_(std)
        x = x.view(images.shape).movedim(-1, 1)
        maps = self.backbone(x if self.tuned else x.contiguous())
        return torch.cat([resize(m) for resize, m in zip(self.resize, maps, strict=True)], dim=1)


@torch.no_grad()
def _measure_stages(backbone: nn.Module, side: int = 128) -> tuple[list[int], list[int]]:
    """Measure each stage's width and stride, since mmdet's backbones do not declare them."""
    backbone.eval()
    maps = backbone(torch.zeros(1, 3, side, side))
    backbone.train()
    return [stage_map.shape[1] for stage_map in maps], [
        side // stage_map.shape[2] for stage_map in maps
    ]


@MODELS.register_module()
class TokenEmbedding(nn.Module):
    """Adds codes of the calibration and ego pose, the 2D position, the camera and the time."""

    def __init__(self, channels: int, cameras: int, history: int) -> None:
        super().__init__()
        self.calibration = nn.Sequential(
            nn.Linear(28, channels), nn.GELU(), nn.Linear(channels, channels)
        )
        self.camera = nn.Parameter(torch.randn(cameras, channels))
        self.time = nn.Parameter(torch.randn(history, channels))

    def forward(self, features: Tensor, views: Views) -> Tensor:
        """Add the codes to (B, H, C, rows, columns, channels) features."""
        cameras, ego = views.cameras, views.present_from_past[:, :, None]
        ego_from_camera = compose(invert(ego), cameras.present_from_camera)
        units = get_constant([1, 1, 1, POSE_SCALE], ego_from_camera)
        poses = [
            (pose.expand_as(ego_from_camera)[..., :3, :] / units).flatten(-2)
            for pose in (ego_from_camera, ego)
        ]
        intrinsics = torch.cat([cameras.focal, cameras.principal_point], -1) / cameras.image_size[1]
        codes = (
            self.calibration(torch.cat([intrinsics, *poses], -1)) + self.camera + self.time[:, None]
        )
        return (
            features
            + codes[..., None, None, :]
            + compute_sine_codes(features.shape[-3:], ego.device)
        )


def compute_sine_codes(shape: Sequence[int], device: torch.device) -> Tensor:
    """Return (rows, columns, channels) sines and cosines of the cells' indices."""
    rows, columns, channels = shape
    frequencies = 1e4 ** -torch.arange(0, 1, 4 / channels, device=device)
    cells = torch.cartesian_prod(*(torch.arange(n, device=device) for n in (rows, columns)))
    angles = cells[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1).view(rows, columns, channels)


def pool_tokens(tokens: Tensor, factor: int) -> Tensor:
    """Average (..., rows, columns, channels) tokens over blocks of `factor` x `factor` cells."""
    if factor == 1:
        return tokens
    pooled = F.avg_pool2d(tokens.flatten(0, -4).movedim(-1, 1), factor, ceil_mode=True)
    return pooled.movedim(1, -1).unflatten(0, tokens.shape[:-3])
