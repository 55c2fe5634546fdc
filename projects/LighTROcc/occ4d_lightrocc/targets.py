"""One sample's queries and ground-truth objects: the inputs of the matcher and the criterion."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from occ4d.geometry.cameras import Cameras
from occ4d.geometry.constants import get_constant
from occ4d.geometry.grid import Grid
from occ4d.instances import Instances, Masks
from occ4d.ops.gpu import upload

MIN_ATTENTION_MASS = 1e-6


@dataclass(frozen=True)
class Queries:
    """The outputs of Q queries for H observed frames. Indexing removes a batch's leading axis.

    Attributes:
        states: (H, Q, channels).
        attention: (Q, C, rows, columns) in the present frame.
        centres: (Q, H, 3) in metres.
        depth_logits: (Q, bins) in the present frame, if the lifting has depths.
        confidence_logits: (Q, 2) of background and object.
        mixed: (H · layers, Q, channels), the queries after each self-attention.
        velocities: (Q, 2) in metres per frame, if the model tracks its queries.
    """

    states: Tensor
    attention: Tensor
    centres: Tensor
    depth_logits: Tensor | None
    confidence_logits: Tensor
    mixed: Tensor | None = None
    velocities: Tensor | None = None

    def __getitem__(self, sample: int) -> "Queries":
        return Queries(*(None if t is None else t[sample] for t in vars(self).values()))  # type: ignore[arg-type]

    def compute_observed_steps(self) -> Tensor:
        """Return the (Q, H - 1, 2) ground-plane steps between the observed frames, in metres."""
        steps = self.centres.detach().diff(dim=-2)[..., :2]
        if self.velocities is None:
            return steps
        return self.velocities[..., None, :].expand_as(steps).clone()


torch.export.register_dataclass(Queries)  # so that a graph's outputs can be copied


@dataclass(frozen=True)
class Targets:
    """The N true objects that exist in the present frame.

    Attributes:
        centres: (N, H + F, 3) in metres; 0 where not `exists` (N, H + F).
        silhouettes: (N, C, rows, columns), 1 at the cells that an object's present voxels project
            to, whether or not they are occluded.
        depths: (N, C) of the present centres; NaN for a camera in which the centre is not visible.
        masks: voxels in the H observed frames, on the host.
    """

    centres: Tensor
    exists: Tensor
    silhouettes: Tensor
    depths: Tensor
    masks: Masks

    @classmethod
    def from_instances(
        cls, truth: Instances, cameras: Cameras, cells: torch.Size, grid: Grid
    ) -> "Targets":
        """Build targets from labels of H + F frames, (H, C) cameras, and the token map's size."""
        history, device = len(cameras.valid), cameras.valid.device
        present = truth.masks.counts[:, history - 1] > 0
        centres = upload(truth.centres[present], device)
        masks = truth.masks.select(present, slice(history))
        pixels, depths = cameras[-1].project(centres[:, history - 1, None])
        return cls(
            centres.nan_to_num(0),
            centres[..., 0].isfinite(),
            compute_silhouettes(
                masks.select(slice(None), slice(-1, None)), cameras[-1], cells, grid
            ),
            depths.where(cameras[-1].is_visible(pixels, depths), torch.nan),
            masks,
        )

    def get_future_steps(self, objects: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (M, F, 2) ground-plane steps of (M,) objects, and their (M, F) validity."""
        present = self.masks.counts.shape[1] - 1
        path, exists = self.centres[objects, present:], self.exists[objects, present:]
        return path.diff(dim=1)[..., :2], exists[:, 1:] & exists[:, :-1]


def compute_silhouettes(masks: Masks, cameras: Cameras, cells: torch.Size, grid: Grid) -> Tensor:
    """Return (N, C, rows, columns) maps of the cells that the voxels of (N, 1) masks project to."""
    device, count = cameras.valid.device, len(masks.counts)
    points = upload(grid.compute_voxel_centres(masks.voxels).astype(np.float32), device)
    owner = upload(np.arange(count).repeat(masks.counts[:, 0]), device)
    pixels, depth = cameras[:, None].project(points)
    cells_per_pixel = get_constant(cells, pixels) / get_constant(cameras.image_size, pixels)
    row, column = ((pixels.flip(-1) + 0.5) * cells_per_pixel).long().unbind(-1)
    hit = pixels.new_zeros(count * len(cameras.valid) * cells[0] * cells[1] + 1)
    index = owner * len(cameras.valid) + get_constant(range(len(cameras.valid)), owner)[:, None]
    index = (index * cells[0] + row.clamp(max=cells[0] - 1)) * cells[1] + column.clamp(
        max=cells[1] - 1
    )
    # Voxels that a camera does not see go to a spare last element.
    index = index.masked_fill(~cameras[:, None].is_visible(pixels, depth), len(hit) - 1)
    return hit.index_fill_(0, index.ravel(), 1)[:-1].view(count, len(cameras.valid), *cells)
