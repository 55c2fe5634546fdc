"""Progressive explicit-implicit generation: a first latent for each future frame.

The third stage, refinement, is `occ4d.models.layers.DeformableLayer`.
"""

from torch import Tensor, nn

from occ4d.errors import Occ4dError
from occ4d.geometry.constants import get_constant
from occ4d.geometry.warp import clamp_to_centres, snap_to_centres
from occ4d.models.execution import Tunable
from occ4d.models.layers import ResBlock, build_linear, join_frames, split_frames
from occ4d.ops.sampling import sample_map
from occ4d.registry import MODELS


@MODELS.register_module()
class GeometricWarp(Tunable):
    """Explicit geometric transformation: the present latent warped to each future pose.

    Args:
        sampling: `bilinear`, which passes gradients to a predicted pose, or `nearest`.
        padding: what lies beyond the present map: `zeros`, or its `border` repeated.
        align_corners: take the map's edges for the outermost cells' centres, as the release does.
            That is up to half a cell off.
    """

    def __init__(
        self, sampling: str = "bilinear", padding: str = "zeros", align_corners: bool = False
    ) -> None:
        super().__init__()
        if sampling not in ("bilinear", "nearest"):
            raise Occ4dError(f"warp.sampling is {sampling!r}. Use bilinear or nearest.")
        if padding not in ("zeros", "border"):
            raise Occ4dError(f"warp.padding is {padding!r}. Use zeros or border.")
        self.sampling = sampling
        self.padding = padding
        self.align_corners = align_corners

    def forward(self, present: Tensor, sources: Tensor) -> Tensor:
        """Read (B, C, h, w) latents at (B, F, h, w, 2) map positions, giving (B, F, C, h, w)."""
        if self.align_corners:
            sources = sources + (0.5 - sources) / get_constant(present.shape[2:], sources)
        if self.padding == "border":
            sources = clamp_to_centres(sources, present.shape[2:])
        if self.sampling == "nearest":
            sources = snap_to_centres(sources, present.shape[2:])
        return sample_map(present, sources, self.tuned)


@MODELS.register_module()
class MotionModulation(nn.Module):
    """Implicit feature modulation: each frame's ego step scales and shifts its channels."""

    def __init__(self, channels: int, step_size: int, gain: float = 1.0) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            build_linear(step_size, channels),
            nn.ReLU(),
            build_linear(channels, channels),
            nn.SiLU(),
            build_linear(channels, 2 * channels, gain),
        )

    def forward(self, future: Tensor, steps: Tensor) -> Tensor:
        """Modulate (B, F, C, h, w) latents by (B, F, step_size) steps."""
        shift, scale = self.mlp(steps)[:, :, None, None].chunk(2, dim=-1)
        return shift.addcmul(future.movedim(2, -1), 1 + scale).movedim(-1, 2)


@MODELS.register_module()
class FrameConvolutions(nn.Module):
    """The ablation's baseline: separate residual blocks per future frame, with no pose input."""

    def __init__(self, channels: int, frames: int, blocks: int = 1) -> None:
        super().__init__()
        self.frames = nn.ModuleList(
            nn.Sequential(*(ResBlock(channels, channels) for _ in range(blocks)))
            for _ in range(frames)
        )

    def forward(self, future: Tensor) -> Tensor:
        """Apply each frame's blocks to (B, F, C, h, w) latents."""
        pairs = zip(self.frames, split_frames(future), strict=True)
        return join_frames(*(blocks(latent)[:, None] for blocks, latent in pairs))
