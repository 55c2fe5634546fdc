"""Baseline instance forecasters without weights. Their input is the ground-truth boxes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from occ4d.instances import Instances
from occ4d.models.forecaster import Forecaster
from occ4d.ops.masks import fill_boxes
from occ4d.registry import MODELS
from occ4d.structures import InstanceSample


@MODELS.register_module()
class StaticBoxes(Forecaster):
    """Every box of the present frame stays where it is."""

    INPUT, PREPROCESSOR = "true-boxes", "BaseDataPreprocessor"

    def forward(
        self,
        inputs: dict[str, Any],
        data_samples: list[InstanceSample] | None,
        mode: str = "predict",
    ) -> list[InstanceSample]:
        """Forecast from `ids`, `sizes`, `poses` (N, H, 4, 4) and `exists` (N, H) in `inputs`."""
        samples = data_samples or [InstanceSample() for _ in inputs["ids"]]
        for index, sample in enumerate(samples):
            ids, sizes, past, exists = (
                inputs[key][index].cpu().numpy() for key in ("ids", "sizes", "poses", "exists")
            )
            steps = np.arange(1 + self.layout.future)
            poses = past[:, -1:].repeat(len(steps), axis=1)
            poses[..., :3, 3] += (
                steps[:, None] * self.compute_velocity(past[..., :3, 3], exists)[:, None]
            )
            masks = fill_boxes(self.layout.grid, poses, sizes, np.ones(poses.shape[:2], bool))
            centres = poses[..., :3, 3].astype(np.float32)
            sample.pred_instances = Instances(ids, np.ones(len(ids), np.float32), centres, masks)
        return samples

    def compute_velocity(self, centres: NDArray, exists: NDArray) -> NDArray:
        """Return (N, 3) velocities in metres per frame, from the (N, H, 3) observed centres."""
        return np.zeros((len(centres), 3))


@MODELS.register_module()
class ConstantVelocityBoxes(StaticBoxes):
    """Every box repeats its last step without rotating. A newly appeared box is static."""

    def compute_velocity(self, centres: NDArray, exists: NDArray) -> NDArray:
        previous = max(0, exists.shape[1] - 2)
        return (centres[:, -1] - centres[:, previous]) * exists[:, previous, None]
