"""Multi-head attention of a few queries over many cells."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.models.execution import Tunable


def attend_single_query(
    query: Tensor, cells: Tensor, keys: Tensor, values: Tensor, heads: int
) -> Tensor:
    """Attend from a projected (B, C) query to (B, N, C) cells, and return (B, C) features.

    The (C, C) projections `keys` and `values` are applied to the query and to the result instead of
    to each cell, so their cost does not depend on N.
    """
    keys, values = keys.unflatten(0, (heads, -1)), values.unflatten(0, (heads, -1))
    query = query.unflatten(1, (heads, -1))
    probes = torch.einsum("bhd,hdc->bhc", query * query.shape[-1] ** -0.5, keys)
    pooled = (probes @ cells.mT).softmax(-1) @ cells
    return torch.einsum("bhc,hdc->bhd", pooled, values).flatten(1)


class CrossAttention(nn.MultiheadAttention, Tunable):
    """PyTorch's multi-head attention, with `attend_single_query` on the tuned path."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__(channels, heads, batch_first=True)

    def forward(self, queries: Tensor, cells: Tensor) -> Tensor:  # type: ignore[override]
        """Attend from (B, Q, C) queries to (B, N, C) cells.

        The last query attends to all cells, and each earlier query to one cell fewer.
        """
        query_count, cell_count = queries.shape[1], cells.shape[1]
        if not (self.tuned and query_count == 1):
            mask = queries.new_ones(query_count, cell_count, dtype=torch.bool)
            mask = mask.triu(cell_count - query_count + 1)
            return super().forward(queries, cells, cells, need_weights=False, attn_mask=mask)[0]
        # The key bias cancels in the softmax, and the value bias passes through it unchanged.
        to_query, keys, values = self.in_proj_weight.chunk(3)
        query_bias, _, value_bias = self.in_proj_bias.chunk(3)
        query = F.linear(queries[:, 0], to_query, query_bias)
        attended = attend_single_query(query, cells, keys, values, self.num_heads)
        return self.out_proj(attended + value_bias)[:, None]
