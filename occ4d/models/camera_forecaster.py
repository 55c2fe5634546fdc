"""The base of models that forecast instances from images."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from occ4d.errors import Occ4dError
from occ4d.geometry.cameras import Cameras
from occ4d.models.forecaster import Forecaster, Frames
from occ4d.structures import InstanceSample, Views


class CameraForecaster(Forecaster):
    """Forecasts instances from images and poses.

    A subclass defines `encoder`, `forecast` and `loss`.
    """

    INPUT, PREPROCESSOR = "cameras", "CameraPreprocessor"

    def forward(
        self, inputs: Views, data_samples: list[InstanceSample] | None = None, mode: str = "predict"
    ) -> Any:
        """Return the losses (`loss`), or else the samples with their forecasts."""
        samples = data_samples or [InstanceSample() for _ in inputs.images]
        if mode == "loss":
            return self.loss(inputs, samples)
        with torch.no_grad(), self.autocast():
            self.forecast(inputs, samples)
        return samples

    def forecast(self, views: Views, samples: list[InstanceSample]) -> None:
        """Set each sample's forecast fields."""
        raise NotImplementedError

    def loss(self, views: Views, samples: list[InstanceSample]) -> dict[str, Tensor]:
        raise NotImplementedError

    def encode(self, views: Views) -> Tensor:
        return self.encoder(views)

    def encode_past(self, views: Views) -> Tensor:
        """Return (B, H, C, rows, columns, channels) features, streamed if the encoder allows it."""

        def encode_frames(frames: Frames) -> Tensor:
            selected = views[frames]
            selected = replace(selected, images=selected.images.to(self.device, non_blocking=True))
            # With missing cameras, the image count varies, so the stage cannot be compiled.
            return self.run(self.encode, selected) if selected.complete else self.encode(selected)

        is_streamed = getattr(self.encoder, "frame_by_frame", False)
        content = [views.images] if views.complete else [views.images, views.cameras.valid]
        return self.encode_history(encode_frames, content if is_streamed else [])

    def graph_inputs(self, views: Views) -> dict[str, Tensor]:
        """Return the named input tensors of an exported model."""
        if not views.complete:
            raise Occ4dError("An exported model takes all of its cameras. Unset missing_cameras.")
        return dict(
            images=views.images,
            intrinsics=views.cameras.intrinsics,
            present_from_camera=views.cameras.present_from_camera,
            present_from_past=views.present_from_past,
        )

    def build_views(self, inputs: Mapping[str, Tensor]) -> Views:
        """Build `Views` from named tensors; the inverse of `graph_inputs`."""
        images, intrinsics, present_from_camera, present_from_past = inputs.values()
        valid, size = torch.ones(images.shape[:3], dtype=torch.bool), images.shape[3:5]
        cameras = Cameras(intrinsics, present_from_camera, valid, (size[0], size[1]))
        return Views(images, cameras, present_from_past, complete=True)
