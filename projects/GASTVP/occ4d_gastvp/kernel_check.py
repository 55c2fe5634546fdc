"""The example on which the kernels of `fused` are compared with their references."""

import torch
from mmengine.registry import DefaultScope
from torch import Tensor

from occ4d.ops import gpu
from occ4d.registry import MODELS
from occ4d.structures import Observation

CAR, ROAD, WALL, FREE = range(4)
SHAPE = 20, 12, 4


@torch.no_grad()
def _run_example(device: torch.device, tuned: bool) -> list[Tensor]:
    """Forecast a driving car among random walls, with a small model that has random weights."""
    grid = dict(shape=SHAPE, voxel_size=0.5, origin=(-5, -3, -1))
    config = dict(
        type="GASTVP",
        layout=dict(grid=grid, num_classes=4, history=3, future=1),
        movable=[CAR],
        channels=8,
        encoder=dict(type="PatchEncoder", blocks=0),
        context=dict(type="SceneContext", blocks=(0, 0)),
        motion=dict(type="ObjectModes", hidden=8, modes=2, reach=2.0),
        trust=dict(type="TrustHead", hidden=48, expected_iou=True),
        reads_disagreement=True,
        probabilities=True,
        execution="tuned" if tuned else "plain",
    )
    with DefaultScope.overwrite_default_scope("occ4d"):
        model = MODELS.build(config).eval()
    for weight in model.parameters():
        weight += 0.05 * torch.randn_like(weight)
    labels = torch.where(torch.rand(3, *SHAPE) < 0.1, WALL, FREE).byte()
    labels[..., 0], steps = ROAD, torch.arange(-2.0, 2)
    for index, frame in enumerate(labels):
        frame[2 + 3 * index : 8 + 3 * index, 4:7, 1:3] = CAR
    poses = torch.eye(4).repeat(4, 1, 1)
    poses[:, 0, 3], poses[:, 1, 0], poses[:, 0, 1] = 0.41 * steps, 0.03 * steps, -0.03 * steps
    labels, poses, times = (tensor[None].to(device) for tensor in (labels, poses, steps / 2))
    forecast = model.to(device).forecast(
        Observation(labels, poses[:, :3], poses[:, 3:], times=times)
    )
    return [forecast.future, forecast.probabilities]


# The tolerance allows for a label that rounding in TF32 moves across its threshold.
VOXEL_STAGES = gpu.Kernel("GAST-VP's voxel stages", _run_example, tolerance=0.04)
