"""Mixtures of 3D Gaussians to voxels: P(x) = 1 - Π [1 - opacity · exp(-½ (x-μ)ᵀ Σ⁻¹ (x-μ))].

Only voxel columns in which P can exceed `floor` are evaluated, and in those no Gaussian is
truncated. Values above `floor` are therefore exact, as is any mask with a threshold at or above it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occ4d.geometry.constants import get_constant
from occ4d.geometry.grid import Grid
from occ4d.instances import Masks
from occ4d.ops import cpu, gpu, rasteriser_kernels

# Elements per intermediate tensor: fits a CPU cache, or needs few GPU launches.
CPU_CHUNK, GPU_CHUNK = 2**19, 2**26
MAX_KERNEL_HEIGHT = 63  # voxels; a GPU holds a column as the bits of an integer


@dataclass(frozen=True)
class Gaussians:
    """An array of mixtures of G Gaussians. Indexing selects mixtures.

    Attributes:
        means: (..., G, 3) in metres.
        scales: (..., G, 3) standard deviations along each Gaussian's own axes, in metres.
        rotations: (..., G, 3, 3), whose columns are those axes.
        opacities: (..., G) from 0 to 1.
    """

    means: Tensor
    scales: Tensor
    rotations: Tensor
    opacities: Tensor

    def to_dict(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __getitem__(self, index: object) -> "Gaussians":
        return Gaussians(*(tensor[index] for tensor in self.to_dict().values()))  # type: ignore[index]

    def translate(self, centres: Tensor) -> "Gaussians":
        """Translate each of N mixtures by each of its (N, T, 3) `centres`, giving N·T mixtures."""
        _, *copies = (
            tensor[:, None].expand(-1, centres.shape[1], *tensor.shape[1:]).flatten(0, 1)
            for tensor in self.to_dict().values()
        )
        return Gaussians((self.means[:, None] + centres[:, :, None]).flatten(0, 1), *copies)


@dataclass(frozen=True)
class Columns:
    """K columns of Z voxels, sorted by mixture and then by voxel index.

    Attributes:
        mixture: (K,) the mixture that each belongs to.
        voxels: (K, Z) flat indices.
        occupancy: (K, Z) P at the voxels' centres.
    """

    mixture: Tensor
    voxels: Tensor
    occupancy: Tensor


def rasterise(
    mixtures: Gaussians,
    grid: Grid,
    floor: float,
    stride: tuple[int, ...] = (1, 1, 1),
    tuned: bool = False,
) -> Columns:
    """Evaluate (M,) mixtures, differentiably. P is below `floor` at every voxel that is omitted.

    Args:
        stride: sample the coarser grid whose cells are blocks of this many voxels.
        tuned: whether to use the Numba kernels on a CPU.
    """
    shape = grid.get_coarse_shape(stride)
    terms, windows = prepare_mixtures(mixtures, grid, floor, stride)
    return _rasterise_columns(terms, windows, shape, floor, tuned)


def prepare_mixtures(
    mixtures: Gaussians, grid: Grid, floor: float, stride: tuple[int, ...] = (1, 1, 1)
) -> tuple[Tensor, Tensor]:
    """Return (M, 10, G) terms, and the (M, 6) boxes outside which P < `floor`, in cells.

    A cell's centre has integer coordinates, and a box is its first cell and its size.
    """
    means, opacities, shape = mixtures.means, mixtures.opacities, grid.get_coarse_shape(stride)
    size = get_constant(stride, means) * grid.voxel_size
    means = (means - get_constant(grid.origin, means)) / size - 0.5
    axes = mixtures.rotations * mixtures.scales[..., None, :] / size[:, None]
    window = _compute_windows(means.detach(), axes.detach(), opacities.detach(), floor, shape)
    return _compute_terms(means, axes, opacities), torch.cat(window, dim=1).int()


def _rasterise_columns(
    terms: Tensor, windows: Tensor, shape: tuple[int, ...], floor: float, tuned: bool
) -> Columns:
    low, spans = windows.long().split(3, dim=1)
    area = spans[:, 0] * spans[:, 1]
    mixture = torch.repeat_interleave(area)
    offset = torch.arange(len(mixture), device=area.device) - (area.cumsum(0) - area)[mixture]
    x = low[mixture, 0] + offset // spans[mixture, 1]
    y = low[mixture, 1] + offset % spans[mixture, 1]
    depth = int(spans[:, 2].max()) if len(mixture) else 1
    bottom = low[:, 2].clamp(max=shape[2] - depth)[mixture]
    heights = torch.arange(depth, device=area.device)

    fused = tuned and cpu.supports(terms) and terms.dtype == torch.float32
    with torch.no_grad():
        bounds = (_compute_bounds_fused if fused else _compute_bounds)(terms, mixture, x, y)
        kept = (bounds >= 0.999 * floor).nonzero()[:, 0]  # with a tolerance for rounding
    mixture, x, y, z = mixture[kept], x[kept], y[kept], bottom[kept, None] + heights
    occupancy = (_FusedOccupancy.apply if fused else _compute_occupancy)(terms, mixture, x, y, z)
    return Columns(mixture, (x * shape[1] + y)[:, None] * shape[2] + z, occupancy)


def sum_occupancy(
    terms: Tensor, windows: Tensor, shape: tuple[int, ...], floor: float, tuned: bool
) -> Tensor:
    """Return the (M, 2) sums of `compute_cell_losses` over the grid, for prepared mixtures."""
    if tuned and RASTERISER.supports(terms):
        from occ4d.ops.triton_kernels.rasteriser import OccupancySums

        return OccupancySums.apply(terms, windows, shape[0], floor)
    columns = _rasterise_columns(terms, windows, shape, floor, tuned)
    sums = compute_cell_losses(columns.occupancy, floor).sum(-1).T
    return terms.new_zeros(len(terms), 2).index_add(0, columns.mixture, sums)


def compute_cell_losses(occupancy: Tensor, floor: float) -> Tensor:
    """Stack P and its focal loss -P² ln(1 - P) for an empty cell. A P below `floor` counts as 0."""
    p = occupancy * (occupancy >= floor)
    return torch.stack([p, -p.square() * (1 - p).clamp(min=floor).log()])


def evaluate_cells(terms: Tensor, mixture: Tensor, cells: Tensor) -> Tensor:
    """Return P of the (K,) indices `mixture` into prepared mixtures, at their (3, K) `cells`."""
    x, y, z = cells
    return _compute_occupancy(terms, mixture, x, y, z[:, None])[:, 0]


@torch.no_grad()
def rasterise_masks(
    shapes: Gaussians, centres: Tensor, grid: Grid, threshold: float, tuned: bool = False
) -> Masks:
    """Return masks of P > `threshold`, for (N,) mixtures that move along (N, T, 3) `centres`."""
    terms, windows = prepare_mixtures(shapes.translate(centres), grid, threshold)
    voxels, counts = list_voxels(terms, windows, grid.shape, threshold, tuned)
    return Masks(voxels, counts.reshape(centres.shape[:2]))


def list_voxels(
    terms: Tensor, windows: Tensor, shape: tuple[int, ...], threshold: float, tuned: bool
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Return the voxels of prepared mixtures with P > `threshold`, and each mixture's count."""
    if tuned and shape[2] <= MAX_KERNEL_HEIGHT and RASTERISER.supports(terms):
        from occ4d.ops.triton_kernels import rasteriser

        voxels, counts = rasteriser.list_voxels(terms, windows, shape, threshold)
    elif tuned and cpu.supports_float32(terms):
        voxels, counts = rasteriser_kernels.list_voxels(terms, windows, shape, threshold)
    else:
        columns = _rasterise_columns(terms, windows, shape, threshold, tuned)
        occupied = columns.occupancy > threshold
        counts = columns.mixture.new_zeros(len(terms)).index_add_(
            0, columns.mixture, occupied.sum(1)
        )
        voxels = columns.voxels[occupied].int()
    return voxels.cpu().numpy(), counts.cpu().numpy()


def rasterise_dense(mixture: Gaussians, grid: Grid, stride: tuple[int, ...] = (1, 1, 1)) -> Tensor:
    """Evaluate one mixture at all (X, Y, Z) cells. This is the reference for `rasterise`."""
    axes = [
        low
        + (torch.arange(math.ceil(count / step)).to(mixture.means) + 0.5) * step * grid.voxel_size
        for low, count, step in zip(grid.origin, grid.shape, stride, strict=True)
    ]
    slabs = []
    for x in axes[0].split(1):  # process one slab at a time, to stay in cache
        offsets = torch.cartesian_prod(x, *axes[1:]) - mixture.means[:, None]
        local = offsets @ (mixture.rotations / mixture.scales[:, None])
        densities = mixture.opacities[:, None] * torch.exp(-0.5 * local.square().sum(-1))
        slabs.append(1 - (1 - densities).prod(0))
    return torch.stack(slabs).view(*map(len, axes))


def _compute_windows(
    means: Tensor, axes: Tensor, opacities: Tensor, floor: float, shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Return the (M, 3) first cells and sizes of the boxes outside which P < `floor`."""
    min_density = 1 - (1 - floor) ** (1 / means.shape[1])  # some Gaussian must reach this
    radius = (2 * (opacities / min_density).log().clamp(min=0)).sqrt()
    half_extents = torch.where(
        radius[..., None] > 0, radius[..., None] * axes.norm(dim=-1), -math.inf
    )
    limit = get_constant(shape, means)
    low, high = (means - half_extents).amin(1).ceil(), (means + half_extents).amax(1).floor() + 1
    low, high = (end.nan_to_num(0).clamp(min=0).minimum(limit).long() for end in (low, high))
    spans = (high - low).clamp(min=0)
    return low, spans * spans.all(-1, keepdim=True)


def _compute_terms(means: Tensor, axes: Tensor, opacities: Tensor) -> Tensor:
    """Factorise each Gaussian into 1D ones in x, y | x and z | x, y. Return (M, 10, G) terms."""
    along_x, along_y, along_z = axes.unbind(-2)  # Gram-Schmidt on these is Σ's Cholesky factor
    x_variance = along_x.square().sum(-1)
    y_on_x, z_on_x = ((row * along_x).sum(-1) / x_variance for row in (along_y, along_z))
    along_y, along_z = along_y - y_on_x[..., None] * along_x, along_z - z_on_x[..., None] * along_x
    y_variance = along_y.square().sum(-1)
    z_on_y = (along_z * along_y).sum(-1) / y_variance
    z_variance = (along_z - z_on_y[..., None] * along_y).square().sum(-1)
    decays = [-0.5 / variance for variance in (x_variance, y_variance, z_variance)]
    return torch.stack([*means.unbind(-1), y_on_x, z_on_x, z_on_y, *decays, opacities], dim=1)


def _compute_peaks(
    terms: Tensor, mixture: Tensor, x: Tensor, y: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each Gaussian's (K, G) peak density in each column, its height, and its z decay."""
    column_terms = terms.index_select(0, mixture).unbind(1)
    mean_x, mean_y, mean_z, y_on_x, z_on_x, z_on_y, decay_x, decay_y, decay_z, opacity = (
        column_terms
    )
    dx = x[:, None] - mean_x
    dy = y[:, None] - mean_y - y_on_x * dx
    peak = opacity * _compute_clamped_exp(decay_x * dx * dx + decay_y * dy * dy)
    return peak, mean_z + z_on_x * dx + z_on_y * dy, decay_z


def _compute_bounds(terms: Tensor, *columns: Tensor) -> Tensor:
    """Return the (K,) upper bound on P in each column."""
    parts = _iter_chunks(terms, columns, 4)
    return torch.cat([1 - (1 - _compute_peaks(terms, *part)[0]).prod(-1) for part in parts])


def _compute_occupancy(terms: Tensor, *columns: Tensor) -> Tensor:
    parts = []
    for *column_indices, z in _iter_chunks(terms, columns, columns[-1].shape[1]):
        peak, height, decay = (term[:, None] for term in _compute_peaks(terms, *column_indices))
        free = 1 - peak * _compute_clamped_exp(decay * (z[..., None] - height).square())
        # On a GPU, the gradient of `prod` waits for the host.
        parts.append(
            1 - (free.prod(-1) if free.is_cpu else free.clamp(min=1e-7).log().sum(-1).exp())
        )
    return torch.cat(parts)


def _iter_chunks(
    terms: Tensor, columns: Sequence[Tensor], depth: int
) -> Iterator[tuple[Tensor, ...]]:
    size = (CPU_CHUNK if terms.is_cpu else GPU_CHUNK) // terms.shape[2] // depth
    return zip(*(tensor.split(max(1, size)) for tensor in columns), strict=True)


def _compute_bounds_fused(terms: Tensor, *columns: Tensor) -> Tensor:
    rasteriser_kernels.compute_bounds(terms, *columns, out := torch.empty(columns[-1].shape))
    return out


class _FusedOccupancy(torch.autograd.Function):
    """Saves one value per voxel for the backward pass; autograd would save several per Gaussian."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, *columns: Tensor) -> Tensor:
        rasteriser_kernels.compute_occupancy(terms, *columns, out := torch.empty(columns[-1].shape))
        ctx.save_for_backward(terms, *columns, out)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        terms, mixture, *rest = ctx.saved_tensors
        starts = torch.searchsorted(mixture, torch.arange(len(terms) + 1))
        d_terms = torch.zeros_like(terms)
        rasteriser_kernels.differentiate(terms, starts, *rest, upstream.contiguous(), d_terms)
        return d_terms, None, None, None, None


def _compute_clamped_exp(exponent: Tensor) -> Tensor:
    return exponent.clamp(min=-30).exp()  # smaller values become subnormal, which is slow on CPUs


def _run_example(device: torch.device, tuned: bool) -> list[Tensor]:
    grid, rotations = (
        Grid((3, 20, 6), 0.5, (-1, -5, -1)),
        torch.linalg.qr(torch.randn(2, 5, 3, 3)).Q,
    )
    fields = torch.randn(2, 5, 3), 0.4 + torch.rand(2, 5, 3), rotations, torch.rand(2, 5)
    inputs = [field.to(device).requires_grad_() for field in fields]
    terms, windows = prepare_mixtures(Gaussians(*inputs), grid, 1e-3)
    sums = sum_occupancy(terms, windows, grid.shape, 1e-3, tuned)
    masks = list_voxels(terms.detach(), windows, grid.shape, 0.5, tuned)
    return [*gpu.append_gradients(sums, inputs), *map(torch.from_numpy, masks)]


RASTERISER = gpu.Kernel("the rasteriser", _run_example)
