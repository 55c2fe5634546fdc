"""Lifting of a query to a 3D centre in the present frame."""

import torch
from torch import Tensor, nn

from occ4d.errors import Occ4dError
from occ4d.geometry.cameras import Cameras
from occ4d.geometry.grid import Grid
from occ4d.registry import MODELS
from occ4d_lightrocc.heads import build_mlp


def lift(attention: Tensor, depth: Tensor, cameras: Cameras, hard: bool = False) -> Tensor:
    """Unproject the pixel that each query attends to, in the camera that it attends to most.

    Args:
        attention: (B, H, Q, C, rows, columns).
        depth: (B, H, Q) along the camera's z, in metres.
        cameras: (B, H, C).
        hard: take the peak cell, not the attention's mean position.

    Returns:
        (B, H, Q, 3) in metres.
    """
    cells = cameras.compute_cell_centres(*attention.shape[-2:]).flatten(0, 1)
    mass = attention.detach().sum((-2, -1)).masked_fill(~cameras.valid[:, :, None], -1)
    chosen = mass.argmax(-1)
    sample, frame, query = torch.meshgrid(
        *(torch.arange(count, device=chosen.device) for count in chosen.shape), indexing="ij"
    )
    inside = attention[sample, frame, query, chosen].flatten(-2)
    if hard:
        pixels = cells[inside.argmax(-1)]
    else:
        pixels = torch.stack([(inside * axis).sum(-1) for axis in cells.T], dim=-1)
        pixels = pixels / inside.sum(-1, keepdim=True).clamp(min=1e-12)
    return cameras[sample, frame, chosen].unproject(pixels, depth)


@MODELS.register_module()
class ForwardLifting(nn.Module):
    """Attention gives the pixel, and a distribution over depth bins gives the distance.

    Args:
        argmax: `soft` or `hard`.
        depth_range: the near and far limits of the depth bins, in metres.
    """

    depths: Tensor
    low: Tensor
    high: Tensor

    def __init__(
        self,
        channels: int,
        grid: Grid,
        argmax: str = "soft",
        bins: int = 64,
        depth_range: tuple[float, float] = (2.0, 58.0),
    ) -> None:
        super().__init__()
        if argmax not in ("soft", "hard"):
            raise Occ4dError(f"model.lifting.argmax is {argmax!r}. Use soft or hard.")
        self.hard, self.depth_range = argmax == "hard", tuple(depth_range)
        self.depth_head = build_mlp(channels, channels, bins)
        edges = torch.linspace(*depth_range, bins + 1)
        self.register_buffer("depths", (edges[:-1] + edges[1:]) / 2, persistent=False)
        self.register_buffer("low", torch.tensor(grid.origin), persistent=False)
        self.register_buffer("high", self.low + torch.tensor(grid.extent), persistent=False)

    def forward(
        self,
        queries: Tensor,
        attention: Tensor,
        cameras: Cameras,
        rough_depths: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return (B, H, Q, 3) centres and (B, H, Q, bins) depth logits.

        `rough_depths`, if set, is a prior for the logits.
        """
        logits = self.depth_head(queries)
        if rough_depths is not None:
            # A heavy-tailed prior, whose width is the typical error of a rough depth.
            spread = 0.5 + 0.04 * rough_depths.detach()[..., None]
            logits = (
                logits
                - 3 * ((self.depths - rough_depths[..., None]) / (2 * spread)).square().log1p()
            )
        centres = lift(attention, (logits.softmax(-1) * self.depths).sum(-1), cameras, self.hard)
        return centres.clamp(self.low, self.high), logits


@MODELS.register_module()
class DirectRegression(nn.Module):
    """The ablation without geometry: an MLP gives the centre, and there is no depth."""

    depth_range = None
    low: Tensor
    extent: Tensor

    def __init__(self, channels: int, grid: Grid) -> None:
        super().__init__()
        self.mlp = build_mlp(channels, channels, 3)
        self.register_buffer("low", torch.tensor(grid.origin), persistent=False)
        self.register_buffer("extent", torch.tensor(grid.extent), persistent=False)

    def forward(self, queries: Tensor, *geometry: object) -> tuple[Tensor, None]:
        return self.low + self.extent * self.mlp(queries).sigmoid(), None
