"""Vector quantisation of bird's-eye latents."""

import torch
from mmengine.dist import all_reduce, broadcast
from torch import Tensor, nn
from torch.nn import functional as F

from occ4d.models.layers import Conv, apply_per_frame
from occ4d.registry import MODELS


@MODELS.register_module()
class VectorQuantiser(nn.Module):
    """Replaces each latent cell by the nearest of `code_count` learned vectors.

    Args:
        commitment_weight: of the loss that pulls the cells towards their vectors.
        max_idle_steps: if set, a code that no cell selects for this many training steps moves to a
            badly represented cell. A short schedule otherwise leaves most codes unused.
    """

    idle_steps: Tensor

    def __init__(
        self,
        channels: int,
        code_count: int = 512,
        commitment_weight: float = 1.0,
        max_idle_steps: int | None = None,
    ) -> None:
        super().__init__()
        self.commitment_weight, self.max_idle_steps = commitment_weight, max_idle_steps
        self.to_cells = Conv(channels, channels, kernel=1)
        self.codebook = nn.Embedding(code_count, channels)
        nn.init.uniform_(self.codebook.weight, -1 / code_count, 1 / code_count)
        self.to_latents = Conv(channels, channels, kernel=1)
        self.register_buffer("idle_steps", torch.zeros(code_count, dtype=torch.int64))

    def encode(self, latents: Tensor) -> Tensor:
        """Return the (B, T, h, w) codes of (B, T, C, h, w) latents."""
        return self._find_nearest(self._project(latents))

    def decode(self, codes: Tensor) -> Tensor:
        """Return the (B, T, C, h, w) latents of (B, T, h, w) codes."""
        return apply_per_frame(self.to_latents, self.codebook(codes).movedim(-1, 2))

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Return `decode(encode(latents))` with straight-through gradients, and the loss."""
        cells = self._project(latents)
        codes = self._find_nearest(cells)
        if self.training and self.max_idle_steps:
            self._restart_idle_codes(cells.flatten(0, -2), codes.flatten(), self.max_idle_steps)
        vectors = self.codebook(codes)
        commitment = F.mse_loss(cells, vectors.detach())
        loss = F.mse_loss(vectors, cells.detach()) + self.commitment_weight * commitment
        quantised = cells + (vectors - cells).detach()
        return apply_per_frame(self.to_latents, quantised.movedim(-1, 2)), loss

    def _project(self, latents: Tensor) -> Tensor:
        return apply_per_frame(self.to_cells, latents).movedim(2, -1).float()

    @torch.no_grad()
    def _find_nearest(self, cells: Tensor) -> Tensor:
        vectors = self.codebook.weight
        with torch.autocast(cells.device.type, enabled=False):
            return F.linear(cells, vectors, -0.5 * vectors.square().sum(1)).argmax(-1)

    @torch.no_grad()
    def _restart_idle_codes(self, cells: Tensor, codes: Tensor, max_idle_steps: int) -> None:
        vectors = self.codebook.weight
        is_used = torch.zeros_like(self.idle_steps).index_fill_(0, codes, 1)
        all_reduce(is_used, op="max")
        self.idle_steps.add_(1).mul_(1 - is_used)
        errors = (cells - vectors[codes]).square().sum(1)
        replacements = cells[torch.multinomial(errors + 1e-12, len(vectors), replacement=True)]
        broadcast(replacements)  # every rank must keep the same weights
        is_idle = self.idle_steps > max_idle_steps
        vectors.copy_(replacements.where(is_idle[:, None], vectors))
        self.idle_steps.masked_fill_(is_idle, 0)
