"""The data samples that mmengine passes from a data set through a model to a metric."""

import torch
from mmengine.structures import BaseDataElement
from torch import Tensor

from occ4d.structures.layout import UNKNOWN_LABEL


class OccupancySample(BaseDataElement):
    """One window's truth and predictions.

    Meta fields are `scene`, and of the present frame `token`, `frame` and `unbroken`, the number of
    frames before and after it without a gap. Data fields: `gt_past` (H, X, Y, Z), `gt_future` (F,
    X, Y, Z) and `gt_poses` (F, 4, 4, present from future), and after a forecast `pred_future`,
    `pred_past`, `pred_poses`, `pred_probabilities`, `pred_paths` and `pred_path_probabilities` as
    in `Forecast`. For scoring there may also be, as host arrays:

    - `gt_observed` (F, X, Y, Z), the voxels that count, and `gt_past_observed` (H, X, Y, Z);
    - `gt_lidar_positions` (F, N, 3), where the LiDAR is in all N frames of the drive, as seen from
      each future frame;
    - `gt_lidar_rays` (R, 7), the future step (from 0), and in that step's frame the origin and the
      point of each scored ray of its scan;
    - `gt_footprints` (M, 6), the future step (from 0), x, y, heading, length and width of each
      vehicle and pedestrian, in the present frame;
    - `gt_stationary_boxes` (S, 6), the same of each box that is not a moving object, and
      `gt_moving_vehicles` (V, 3), the step, x and y of each moving vehicle whose centre is in the
      grid then and at present, both in that step's frame; and `gt_vehicle_labels`.
    """

    def apply_masks(self) -> "OccupancySample":
        """Return a shallow copy whose labels are unknown outside the masks, as losses take them."""
        sample = self.new()
        for key, mask_key in ("gt_past", "gt_past_observed"), ("gt_future", "gt_observed"):
            if mask_key in self:
                mask = torch.as_tensor(self.get(mask_key), device=self.get(key).device)
                sample.set_data({key: self.get(key).where(mask, UNKNOWN_LABEL)})
        return sample

    def pin_memory(self) -> "OccupancySample":
        """A loader calls this, so that the labels' copy to the GPU waits for nothing."""
        self.set_data({k: v.pin_memory() for k, v in self.items() if isinstance(v, Tensor)})
        return self


class InstanceSample(BaseDataElement):
    """One window's true and predicted objects.

    Meta fields are `scene`, `token`, `frame` and `random_value`, a uniform random number.
    Data fields: `gt_instances` over H + F frames, and for bbox-aware scoring `gt_boxed`, the masks
    of all boxes. A forecast adds `pred_instances` over 1 + F frames, and may add `pred_gaussians`
    and `pred_queries`, the `scores` and `centres` of all candidates in the present frame.
    """
