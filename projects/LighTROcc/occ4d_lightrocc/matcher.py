"""Matching of queries to ground-truth objects."""

import math
from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from occ4d.geometry.grid import Grid
from occ4d.ops.gpu import download
from occ4d.registry import MODELS
from occ4d_lightrocc.targets import MIN_ATTENTION_MASS, Queries, Targets


@MODELS.register_module()
class HungarianMatcher:
    """The one-to-one pairing of least cost.

    Args:
        centre: weight of the L1 error over the observed frames, relative to the grid's diagonal.
        attention: weight of -ln of the attention that falls on the object.
        confidence: weight of -ln of the query's confidence.
    """

    def __init__(
        self, grid: Grid, centre: float = 10.0, attention: float = 0.3, confidence: float = 0.2
    ) -> None:
        self.per_metre = centre / math.hypot(*grid.extent)
        self.attention, self.confidence = attention, confidence

    @torch.no_grad()
    def __call__(self, samples: Sequence[tuple[Queries, Targets]]) -> list[tuple[Tensor, Tensor]]:
        """Return each sample's (M,) matched queries and their (M,) objects, as host indices."""
        # A diverged model should produce a non-finite loss, not a SciPy error.
        costs = download([self.compute_costs(*sample).nan_to_num(0, 0, 0) for sample in samples])
        pairs = map(linear_sum_assignment, costs)
        return [(torch.from_numpy(rows), torch.from_numpy(columns)) for rows, columns in pairs]

    def compute_costs(self, queries: Queries, targets: Targets) -> Tensor:
        """Return the (Q, N) cost of each pair."""
        history = queries.centres.shape[1]
        exists = targets.exists[:, :history]
        errors = (queries.centres[:, None] - targets.centres[:, :history]).abs().sum(-1)
        mass = queries.attention.flatten(1) @ targets.silhouettes.flatten(1).T
        return (
            self.per_metre * (errors * exists).sum(-1) / exists.sum(-1)
            - self.attention * mass.clamp(min=MIN_ATTENTION_MASS).log()
            - self.confidence * queries.confidence_logits.log_softmax(-1)[:, 1:]
        )
