"""The class embedding shared by voxel encoders and decoders."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.models.execution import Tunable
from occ4d.ops.voxel_classes import classify_voxels, compute_occupancy


class ClassEmbedding(Tunable):
    """One vector for each class. It embeds the input and, transposed, classifies the output."""

    def __init__(self, num_classes: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(num_classes, width))

    def forward(self, labels: Tensor) -> Tensor:
        """Fold (B, T, X, Y, Z) labels into (B, T, Z·E, X, Y) maps."""
        return F.embedding(labels.int(), self.weight).flatten(-2).movedim(-1, 2)

    def unfold(self, maps: Tensor) -> Tensor:
        """Read (B, T, Z·E, X, Y) maps as (B, T, X, Y, Z, E) voxel features."""
        return maps.movedim(2, -1).unflatten(-1, (-1, self.weight.shape[1]))

    def classify(self, maps: Tensor) -> Tensor:
        """Return the (B, T, X, Y, Z) uint8 labels of (B, T, Z·E, X, Y) maps."""
        with torch.autocast("cpu" if maps.is_cpu else "cuda", enabled=False):
            return classify_voxels(self.unfold(maps), self.weight, self.tuned)

    def compute_occupancy(self, maps: Tensor) -> Tensor:
        """Return the (B, T, X, Y, Z) probabilities of any class but free space."""
        with torch.autocast("cpu" if maps.is_cpu else "cuda", enabled=False):
            # The reference stores its logits, so it takes one frame at a time.
            parts = [maps] if self.tuned else maps.split(1, dim=1)
            return torch.cat(
                [compute_occupancy(self.unfold(part), self.weight, self.tuned) for part in parts], 1
            )
