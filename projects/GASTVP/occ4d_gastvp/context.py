"""GAST-VP's bird's-eye network: one map of the scene, resampled for each horizon."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.geometry.poses import invert, transform_map
from occ4d.geometry.warp import clamp_to_centres
from occ4d.models.execution import Tunable
from occ4d.models.layers import Conv, ResBlock
from occ4d.ops.sampling import sample_map
from occ4d.registry import MODELS
from occ4d.structures import UNKNOWN_LABEL, Layout

UNOBSERVED_WEIGHT, OBSERVED_WEIGHT = 2.0, 0.2  # of a column in the completion loss


def compute_distance_outside(positions: Tensor, extent: tuple[float, ...]) -> Tensor:
    """Return the (...) distance of (..., 2) map positions outside the map, in metres.

    It is negative inside the map.
    """
    outside = (positions - 0.5).abs() - 0.5
    return torch.maximum(outside[..., 0] * extent[0], outside[..., 1] * extent[1])


@MODELS.register_module()
class SceneContext(Tunable):
    """Merges the history's latents in the present frame, and extends them to each future one.

    Args:
        code_size: the size of the horizon code.
        blocks: the numbers of residual blocks that run once, and that run for each horizon.
        completion: also predict the classes of each cell's column, for unobserved space.
    """

    def __init__(
        self,
        layout: Layout,
        channels: int,
        code_size: int,
        blocks: tuple[int, int] = (1, 1),
        completion: bool = True,
    ) -> None:
        super().__init__()
        self.grid = layout.grid
        shared_blocks, horizon_blocks = (
            [ResBlock(channels, channels) for _ in range(count)] for count in blocks
        )
        self.merge = nn.Sequential(
            Conv(layout.history * channels, channels, kernel=1), *shared_blocks
        )
        self.extend = nn.Sequential(
            Conv(channels + 1 + code_size, channels, kernel=1), *horizon_blocks
        )
        outputs = layout.grid.shape[2] * layout.num_classes
        self.complete = Conv(channels, outputs, kernel=1) if completion else None

    def encode(self, latents: Tensor, present_from_past: Tensor) -> Tensor:
        """Merge (H, C, h, w) latents at (H, 4, 4) poses into a (1, C, h, w) scene map."""
        positions = self._compute_cell_positions(invert(present_from_past), latents)[:, None]
        aligned = sample_map(latents, positions, self.tuned)[:, 0]
        return self.merge(aligned.flatten(0, 1)[None])

    def forward(self, scene: Tensor, present_from_future: Tensor, code: Tensor) -> Tensor:
        """Return (F, C, h, w) maps for (F, 4, 4) poses and (F, code_size) codes."""
        positions = self._compute_cell_positions(present_from_future, scene)
        maps = sample_map(scene, clamp_to_centres(positions, scene.shape[2:])[None], self.tuned)[0]
        distance = (
            compute_distance_outside(positions, self.grid.extent).clamp(min=-2) / 4
        ).asinh()[:, None]
        codes = code[..., None, None].expand(-1, -1, *scene.shape[2:])
        return self.extend(torch.cat([maps, distance.to(maps), codes.to(maps)], dim=1))

    def predict_completion(self, maps: Tensor) -> Tensor:
        """Return the (F, h, w, Z, classes) completion logits of (F, C, h, w) maps."""
        assert self.complete is not None
        return self.complete(maps).movedim(1, -1).unflatten(-1, (self.grid.shape[2], -1))

    def _compute_cell_positions(self, poses: Tensor, like: Tensor) -> Tensor:
        centres = self.grid.compute_cell_centres(like.shape[2], like.shape[3], like.device)
        return self.grid.to_unit(transform_map(poses, centres))


def compute_completion_loss(logits: Tensor, truth: Tensor, is_unobserved: Tensor) -> Tensor:
    """Return the cross-entropy of (h, w, Z, classes) logits on one random column per cell.

    Columns in the (X, Y) mask `is_unobserved` have a higher weight.
    """
    stride = len(truth) // len(logits)
    x, y = (slice(start, None, stride) for start in torch.randint(stride, (2,)).tolist())
    labels = truth[x, y].flatten().long()
    errors = F.cross_entropy(
        logits.flatten(0, 2).float(), labels, ignore_index=UNKNOWN_LABEL, reduction="none"
    )
    weights = torch.where(is_unobserved[x, y], UNOBSERVED_WEIGHT, OBSERVED_WEIGHT)
    return (errors.view(*weights.shape, -1).mean(-1) * weights).mean()
