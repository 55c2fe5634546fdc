"""Image backbones: normalised (N, 3, rows, columns) images in, one map for each stage out."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.errors import Occ4dError
from occ4d.models.execution import Tunable
from occ4d.ops.convolution import convolve_folded
from occ4d.registry import MODELS
from occ4d_lightrocc import stem
from occ4d_lightrocc.pooling import relu_max_pool, relu_max_pool_phases


@MODELS.register_module()
class TimmResNet(BaseModule, Tunable):
    """One of timm's basic-block ResNets. Its stem and all its statistics are frozen.

    Args:
        pretrained: a timm tag to fetch from the hub, a file of timm's weights, or None. It is read
            only when training starts from scratch, so a checkpoint is sufficient for forecasting.
            The default is torchvision's weights, for which the backbone's learning rate was chosen.
    """

    def __init__(self, name: str = "resnet18", pretrained: str | None = "tv_in1k") -> None:
        import timm  # slow to import

        super().__init__()
        self.name, self.pretrained = name, pretrained
        create: Any = timm.create_model  # its return type does not declare the ResNet's submodules
        if name not in timm.list_models():  # `create` would fetch what `hf-hub:…` names
            raise Occ4dError(f"model.backbone.name is {name!r:.80}. Use resnet18 or resnet34.")
        self.net = create(name, num_classes=0, zero_init_last=False)
        if not isinstance(self.net.layer1[0], timm.models.resnet.BasicBlock):
            raise Occ4dError(f"model.backbone.name is {name!r}. Use resnet18 or resnet34.")
        for path, conv in list(self.net.named_modules()):
            if isinstance(conv, nn.Conv2d):
                parent, _, child = path.rpartition(".")
                setattr(self.net.get_submodule(parent), child, _FoldingConv(conv))
        self.net.conv1.requires_grad_(False)
        self.net.bn1.requires_grad_(False)
        self.train()

    def init_weights(self) -> None:
        import timm

        if self.pretrained is None:
            return
        file = Path(self.pretrained).expanduser()
        if file.suffix and not file.is_file():
            raise Occ4dError(f"model.backbone.pretrained is {file}, which does not exist.")
        try:
            if file.is_file():
                weights = timm.models.load_state_dict(str(file), weights_only=True)
            else:
                weights = timm.create_model(f"{self.name}.{file}", pretrained=True).state_dict()
            self.net.load_state_dict({k: v for k, v in weights.items() if not k.startswith("fc.")})
        except Exception as error:  # the hub client alone raises a dozen exception types
            raise Occ4dError(
                f"Can't load {self.name}'s weights from {self.pretrained} "
                f"({type(error).__name__}). Download model.safetensors from "
                f"huggingface.co/timm/{self.name}.tv_in1k, and set model.backbone.pretrained to it."
            ) from None

    def train(self, mode: bool = True) -> "TimmResNet":
        super().train(mode)
        self.net.eval()
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        net, maps = self.net, []
        if self.tuned and stem.supports(images, net.conv1, net.bn1):
            x = relu_max_pool_phases(net.conv1(images, net.bn1, as_phases=True))
        else:
            x = relu_max_pool(net.conv1(images, net.bn1, relu=False), self.tuned)
        for stage in (net.layer1, net.layer2, net.layer3, net.layer4):
            for block in stage:
                x = self.run_checkpointed(_run_basic_block, block, x)
            maps.append(x)
        return maps


def _run_basic_block(block: Any, maps: Tensor) -> Tensor:
    skip = block.downsample[0](maps, block.downsample[1], relu=False) if block.downsample else maps
    return block.conv2(block.conv1(maps, block.bn1), block.bn2, residual=skip)


class _FoldingConv(nn.Conv2d, Tunable):
    """A convolution fused with the frozen norm, the skip connection and the ReLU that follow it."""

    def __init__(self, conv: Any) -> None:
        shape = conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding
        super().__init__(*shape, bias=False, device="meta")
        self.weight = conv.weight

    def forward(  # type: ignore[override]
        self, maps: Tensor, norm: nn.BatchNorm2d, as_phases: bool = False, **fused: Any
    ) -> Tensor:
        if as_phases:
            return stem.convolve_phases(maps, self, norm)
        return convolve_folded(maps, self, norm, self.tuned, **fused)


@MODELS.register_module()
class PatchNet(nn.Module):
    """A small backbone to train from scratch. It starts from 4 x 4 patches, to be quick on a CPU.

    Args:
        widths, blocks: channels and residual blocks at strides 4, 8, 16 and so on.
    """

    def __init__(self, widths: Sequence[int], blocks: Sequence[int]) -> None:
        super().__init__()
        entries = [_build_conv_norm(3, widths[0], 4, 4)]
        entries += [_build_conv_norm(a, b, 3, 2) for a, b in pairwise(widths)]
        self.stages = nn.ModuleList(
            nn.Sequential(entry, nn.ReLU(inplace=True), *(_Block(width) for _ in range(count)))
            for entry, width, count in zip(entries, widths, blocks, strict=True)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[2:]


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (
            _build_conv_norm(width, width, 3, 1),
            _build_conv_norm(width, width, 3, 1),
        )
        nn.init.constant_(self.second.get_parameter("1.weight"), 0.3)

    def forward(self, maps: Tensor) -> Tensor:
        return F.relu_(self.second(torch.relu_(self.first(maps))) + maps)


def _build_conv_norm(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel % 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))
