"""Instance queries, propagated across frames through coarse-to-fine transformer layers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.errors import Occ4dError
from occ4d.models.execution import Tunable
from occ4d.models.layers import build_linear
from occ4d.registry import MODELS
from occ4d_lightrocc.tokens import pool_tokens

HIDDEN_LOGIT = -1e4  # for a missing camera's tokens; finite, so a frame with no camera gives no NaN
IDENTITY_GAIN = 0.2
# `nn.MultiheadAttention` initialises its three input projections as one Xavier matrix.
PROJECTION_GAIN = 0.5**0.5


class Attention(Tunable):
    """Multi-head attention that can return its weights."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_queries = build_linear(channels, channels, PROJECTION_GAIN)
        self.to_output = build_linear(channels, channels)
        self.to_keys = build_linear(channels, channels, PROJECTION_GAIN)
        self.to_values = build_linear(channels, channels, PROJECTION_GAIN)

    def forward(
        self, queries: Tensor, tokens: Tensor, bias: Tensor | None = None, weights: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Attend from (B, Q, D) queries to (B, L, D) tokens.

        Return the attended features, and the (B, Q, L) weights averaged over heads.

        Args:
            bias: (B, Q or 1, L), added to the logits.
            weights: whether to return the weights. If not, the tuned path never computes them.
        """
        query, key, value = (
            x.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for x in (self.to_queries(queries), self.to_keys(tokens), self.to_values(tokens))
        )
        bias = None if bias is None else bias[:, None].to(query.dtype)
        if self.tuned and not weights:
            attended, attention = F.scaled_dot_product_attention(query, key, value, bias), None
        else:
            logits = query * query.shape[-1] ** -0.5 @ key.mT
            attention = (logits if bias is None else logits.add_(bias)).softmax(-1)
            attended, attention = attention @ value, attention.mean(1)
        return self.to_output(attended.transpose(1, 2).flatten(2)), attention


class DecoderLayer(nn.Module):
    """Cross-attention over all cameras, self-attention and a feed-forward network."""

    def __init__(self, channels: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.cross_attention = Attention(channels, heads)
        self.self_attention = Attention(channels, heads)
        self.feed_forward = nn.Sequential(
            build_linear(channels, hidden), nn.GELU(), build_linear(hidden, channels)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(channels) for _ in range(4))

    def forward(
        self,
        queries: Tensor,
        initial: Tensor,
        tokens: Tensor,
        bias: Tensor | None,
        returns_weights: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the new queries, the cross-attention weights and the self-attention output."""
        attended, attention = self.cross_attention(queries, tokens, bias, weights=returns_weights)
        queries = self.norms[0](queries + attended)
        mixed = self.norms[1](queries + self.self_attention(queries, queries)[0])
        queries = self.norms[2](mixed + self.feed_forward(mixed))
        return self.norms[3](queries + initial), attention, mixed


@MODELS.register_module()
class QueryDecoder(nn.Module):
    """Decodes the frames oldest first. Each frame's output queries initialise the next.

    Args:
        pooling: for each layer, the side of the blocks of tokens that it averages. The last is 1.
    """

    def __init__(
        self,
        channels: int,
        queries: int = 200,
        heads: int = 4,
        hidden: int = 256,
        pooling: Sequence[int] = (4, 2, 1),
    ) -> None:
        super().__init__()
        if list(pooling[-1:]) != [1]:
            raise Occ4dError(f"model.decoder.pooling is {pooling}. End it with 1.")
        self.pooling = pooling
        self.initial = nn.Parameter(torch.randn(queries, channels))
        self.identity = nn.Parameter(torch.randn(queries, channels))
        self.layers = nn.ModuleList(DecoderLayer(channels, heads, hidden) for _ in pooling)

    def forward(
        self,
        tokens: Tensor,
        valid: Tensor | None,
        seeds: Tensor | float = 0,
        prior: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each frame's queries, last-layer attention and self-attention outputs.

        Args:
            tokens: (B, H, C, rows, columns, channels).
            valid: (B, H, C).
            seeds: (B, Q, channels), added to the initial queries.
            prior: (B, H, Q, C, rows, columns), added to the cross-attention's logits.

        Returns:
            (B, H, Q, channels), (B, H, Q, C, rows, columns) and (B, H · layers, Q, channels), fp32.
        """
        if valid is not None:
            hidden = torch.where(valid, 0, HIDDEN_LOGIT)[:, :, None, :, None, None]
            prior = hidden.expand(-1, -1, -1, *tokens.shape[2:5]) + (0 if prior is None else prior)
        queries = initial = (self.initial + seeds).expand(len(tokens), -1, -1)
        states, maps, mixes = [], [], []
        for frame, finest in enumerate(tokens.unbind(1)):
            queries = queries + IDENTITY_GAIN * self.identity
            for layer, factor in zip(self.layers, self.pooling, strict=True):
                pooled = pool_tokens(finest, factor)
                bias = None if prior is None else _pool_logits(prior[:, frame], factor).flatten(2)
                returns_weights = layer is self.layers[-1]
                queries, attention, mixed = layer(
                    queries, initial, pooled.flatten(1, 3), bias, returns_weights
                )
                mixes.append(mixed)
            states.append(queries)
            maps.append(attention.unflatten(-1, pooled.shape[1:4]))
        return _stack(states), _stack(maps), _stack(mixes)


def _stack(parts: list[Tensor]) -> Tensor:
    return torch.stack(parts, 1).float()


def _pool_logits(logits: Tensor, factor: int) -> Tensor:
    """Max-pool (B, Q, C, rows, columns) logits over blocks of `factor` x `factor` cells."""
    if factor == 1:
        return logits
    return F.max_pool2d(logits.flatten(0, 1), factor, ceil_mode=True).unflatten(0, logits.shape[:2])
