"""The fork's rescoring, which is not in the paper: uncertain queries lose confidence."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.errors import Occ4dError
from occ4d.geometry.constants import get_constant
from occ4d.registry import MODELS
from occ4d_lightrocc.targets import Queries

DECAY = 0.998  # of the running statistics, per training window
MAX_Z_SCORE = 3.0


@MODELS.register_module()
class Rescoring(nn.Module):
    """Lowers a query's logit by the z-scores of two uncertainties, against training statistics.

    The uncertainties are ln(1 + x), where x is the standard deviation of the present depth, and the
    mean length of the observed centres' second differences, both in metres.

    Args:
        depths: (bins,) the centres of the lifting's depth bins, in metres.
        weights: one per z-score. The defaults were tuned on nuScenes val; (0, 0) disables it.
    """

    depths: Tensor
    moments: Tensor

    def __init__(self, depths: Tensor | None, weights: Sequence[float] = (0.9, 0.4)) -> None:
        super().__init__()
        if depths is None:
            raise Occ4dError(
                "model.rescoring needs a lifting with depths. Use ForwardLifting, or set "
                "model.rescoring=None."
            )
        if np.shape(weights) != (2,):
            raise Occ4dError(f"model.rescoring.weights is {weights}. Give two; (0,0) turns it off.")
        self.weights = tuple(weights)
        self.register_buffer("depths", depths, persistent=False)
        # Decayed sums of each uncertainty's powers 0, 1 and 2. Averaging them over ranks pools the
        # ranks' statistics.
        self.register_buffer("moments", torch.zeros(3, 2))

    def forward(self, queries: Queries) -> Tensor:
        """Return (..., Q, 2) confidence logits, which are unchanged until `track` is called."""
        count, total, squares = self.moments
        mean = total / count
        spread = (squares / count - mean.square()).clamp(min=1e-6).sqrt()
        z = ((self.compute_uncertainties(queries) - mean) / spread).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)
        penalty = z.where(count > 0, 0) @ get_constant(self.weights, z)
        return queries.confidence_logits - F.pad(penalty[..., None], (1, 0))

    @torch.no_grad()
    def track(self, queries: Queries, matched: Tensor) -> None:
        """Add one training sample's (M,) matched queries to the statistics."""
        uncertainties = self.compute_uncertainties(queries)[matched]
        # Mixed precision can overflow.
        is_finite = uncertainties.isfinite().all(-1, keepdim=True)
        powers = torch.stack([uncertainties**power for power in range(3)])
        self.moments.mul_(DECAY).add_(powers.masked_fill(~is_finite, 0).sum(1))

    def compute_uncertainties(self, queries: Queries) -> Tensor:
        """Return (..., Q, 2) uncertainties. The second is 0 with fewer than three frames."""
        assert queries.depth_logits is not None
        probabilities = queries.depth_logits.softmax(-1)
        offsets = self.depths - (probabilities * self.depths).sum(-1, keepdim=True)
        depth_spread = (probabilities * offsets.square()).sum(-1).sqrt()
        accelerations = queries.centres.diff(n=2, dim=-2).norm(dim=-1)
        return torch.stack(
            [depth_spread, accelerations.sum(-1) / max(1, accelerations.shape[-1])], dim=-1
        ).log1p()
