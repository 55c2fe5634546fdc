"""Data preprocessors, which convert a data loader's batch to a model's inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.model import BaseDataPreprocessor
from torch import Tensor
from xxhash import xxh3_64_intdigest

from occ4d.geometry.cameras import Cameras
from occ4d.geometry.poses import build_pose_matrix, compose, invert
from occ4d.registry import MODELS
from occ4d.structures import Views


class _Preprocessor(BaseDataPreprocessor):
    pose_noise = 0.0  # set by the forecaster

    def __init__(self, non_blocking: bool = True) -> None:
        super().__init__(non_blocking)

    def sample_pose_errors(self, world_from_ego: Tensor, present: int) -> Tensor:
        """Sample (B, T, 4, 4) Gaussian errors in x, y and yaw for all but the present pose.

        The seed is a hash of the window's poses, so every model and process gets the same errors.
        """
        seeds = (
            xxh3_64_intdigest(poses.contiguous().numpy())
            for poses in world_from_ego[:, : present + 1]
        )
        shape = world_from_ego.shape[1], 3
        noise = np.stack([np.random.default_rng(seed).normal(size=shape) for seed in seeds])
        noise[:, present] = 0
        x, y, degrees = torch.from_numpy(self.pose_noise * noise).unbind(-1)
        half_angle, zero = degrees.deg2rad() / 2, torch.zeros_like(x)
        quaternions = torch.stack([half_angle.cos(), zero, zero, half_angle.sin()], dim=-1)
        return build_pose_matrix(torch.stack([x, y, zero], dim=-1), quaternions)


@MODELS.register_module()
class OccupancyPreprocessor(_Preprocessor):
    """Stack a batch, express its poses in the present ego frame and move it to the device.

    `data["inputs"]` contains, for each sample, `occupancy` (H, X, Y, Z), `world_from_ego`
    (H + F, 4, 4) and optional `commands` (F,), `times` (H + F,), `world_from_previous` (4, 4), and
    `raster_map` with `pixel_from_world`. Poses stay float64 until they are relative: float32
    resolves a UTM coordinate to half a metre.
    """

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        occupancy = torch.stack(self.cast_data(list(data["inputs"]["occupancy"])))  # while pinned
        world_from_ego = torch.stack(list(data["inputs"]["world_from_ego"]))
        history = occupancy.shape[1]
        present_from_world = invert(world_from_ego[:, history - 1])
        poses = compose(present_from_world[:, None], world_from_ego).float()
        input_poses = poses
        if self.pose_noise and not training:
            input_poses = compose(
                poses, self.sample_pose_errors(world_from_ego, history - 1).float()
            )
        inputs = dict(
            occupancy=occupancy,
            present_from_past=input_poses[:, :history],
            present_from_future=input_poses[:, history:],
            world_from_present=world_from_ego[:, history - 1].to(torch.float32, copy=True),
        )
        inputs["world_from_present"][:, :3, 3] = 0
        if (previous := data["inputs"].get("world_from_previous")) is not None:
            world_from_previous = torch.stack(list(previous))
            inputs["present_from_previous"] = compose(
                present_from_world, world_from_previous
            ).float()
        if (pixel_from_world := data["inputs"].get("pixel_from_world")) is not None:
            inputs["pixel_from_present"] = compose(
                torch.stack(list(pixel_from_world)), world_from_ego[:, history - 1]
            ).float()
        for key in {"commands", "times", "raster_map"} & data["inputs"].keys():
            inputs[key] = torch.stack(list(data["inputs"][key]))
        samples = data.get("data_samples")
        for sample, future_poses in zip(samples or (), poses[:, history:], strict=False):
            sample.gt_poses = future_poses
        if samples and training:  # metrics use the labels on the host
            for sample in samples:
                sample.set_data(self.cast_data(dict(sample.items())))
        return dict(inputs=self.cast_data(inputs), data_samples=samples)


@MODELS.register_module()
class CameraPreprocessor(_Preprocessor):
    """Stack a batch into `Views`. Images and instance labels stay on the host.

    `data["inputs"]` has, for each sample, `images` (H, C, rows, columns, 3), `intrinsics`
    (H, C, 3, 3), `world_from_camera` (H, C, 4, 4), `valid` (H, C) and `world_from_ego` (H, 4, 4).
    """

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        batch = {key: _stack(values) for key, values in data["inputs"].items()}
        poses = batch["world_from_ego"]
        present_from_world = invert(poses[:, -1:])
        if self.pose_noise and not training:  # the cameras move with their frame's pose
            noisy_poses = compose(poses, self.sample_pose_errors(poses, poses.shape[1] - 1))
            noisy_from_true = compose(noisy_poses, invert(poses))[:, :, None]
            batch.update(
                world_from_ego=noisy_poses,
                world_from_camera=compose(noisy_from_true, batch["world_from_camera"]),
            )
        images = batch["images"]
        intrinsics, present_from_camera, valid, present_from_past = self.cast_data(
            [
                batch["intrinsics"].float(),
                compose(present_from_world[:, None], batch["world_from_camera"]).float(),
                batch["valid"],
                compose(present_from_world, batch["world_from_ego"]).float(),
            ]
        )
        cameras = Cameras(
            intrinsics, present_from_camera, valid, (images.shape[3], images.shape[4])
        )
        views = Views(images, cameras, present_from_past, bool(batch["valid"].all()))
        return dict(inputs=views, data_samples=data.get("data_samples"))


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    """Stack tensors, preserving pinned memory. A batch of one is not copied."""
    first = tensors[0]
    if len(tensors) == 1:
        return first[None]
    buffer = first.new_empty(len(tensors), *first.shape, pin_memory=first.is_pinned())
    return torch.stack(list(tensors), out=buffer)
