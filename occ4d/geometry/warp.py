"""Moving voxels and bird's-eye maps between ego frames."""

import torch
from torch import Tensor
from torch.nn import functional as F

from occ4d.geometry.constants import get_constant
from occ4d.geometry.grid import Grid
from occ4d.geometry.poses import transform_map, transform_points


def warp_voxels(labels: Tensor, src_from_dst: Tensor, grid: Grid, outside: int) -> Tensor:
    """Give each `dst` voxel the label of the `src` voxel in which its centre falls.

    Args:
        labels: (X, Y, Z) in the `src` frame.
        src_from_dst: (4, 4) full 3D pose.
        outside: the label of centres that fall off the grid.
    """
    return warp_padded(F.pad(labels, (1,) * 6, value=outside), src_from_dst, grid)


def warp_padded(labels: Tensor, src_from_dst: Tensor, grid: Grid) -> Tensor:
    """Apply `warp_voxels` to labels padded on every side with one layer of out-of-grid labels."""
    rows, columns, heights = grid.shape
    middle = transform_map(src_from_dst, grid.compute_cell_centres(rows, columns, labels.device))
    z_offsets = (torch.arange(heights, device=labels.device) - (heights - 1) / 2) * grid.voxel_size
    flat_index = torch.zeros(grid.shape, dtype=torch.int32, device=labels.device)
    for axis, (low, count) in enumerate(zip(grid.origin, grid.shape, strict=True)):
        position = middle[..., axis, None] - low + z_offsets * src_from_dst[axis, 2]
        index = position.div_(grid.voxel_size).floor_().clamp_(-1, count).add_(1)
        flat_index.mul_(count + 2).add_(index.int())
    return labels.flatten().index_select(0, flat_index.flatten()).view(grid.shape)


def to_voxel_pose(dst_from_src: Tensor, grid: Grid) -> Tensor:
    """Convert a (..., 4, 4) pose to voxel units, with the origin at the first voxel's centre."""
    first = get_constant(grid.origin, dst_from_src) + grid.voxel_size / 2
    shift = (transform_points(dst_from_src, first) - first) / grid.voxel_size
    top = torch.cat([dst_from_src[..., :3, :3], shift[..., None]], dim=-1)
    return torch.cat([top, dst_from_src[..., 3:, :]], dim=-2)


def clamp_to_centres(positions: Tensor, size: tuple[int, ...]) -> Tensor:
    """Clamp (..., 2) map positions to the outermost cell centres of a map of `size`."""
    half_cell = 0.5 / get_constant(size, positions)
    return positions.clamp(half_cell, 1 - half_cell)


def snap_to_centres(positions: Tensor, size: tuple[int, ...]) -> Tensor:
    """Move (..., 2) map positions to the centres of the cells in which they fall."""
    cells = get_constant(size, positions)
    return ((positions.detach() * cells).floor() + 0.5) / cells


def scatter_mean(features: Tensor, positions: Tensor, size: tuple[int, ...]) -> Tensor:
    """Average point features into the cells of a map; an empty cell is zero.

    Args:
        features: (B, N, C).
        positions: (B, N, 2) map positions from 0 to 1.
        size: rows and columns of the map.

    Returns:
        (B, C, rows, columns).
    """
    batch, _, channels = features.shape
    rows, columns = size
    row = (positions[..., 0] * rows).long().clamp_(0, rows - 1)
    column = (positions[..., 1] * columns).long().clamp_(0, columns - 1)
    sample = torch.arange(batch, device=features.device)[:, None]
    cell = ((sample * rows + row) * columns + column).flatten()
    points = features.flatten(0, 1).float()
    total = points.new_zeros(batch * rows * columns, channels)
    total.scatter_add_(0, cell[:, None].expand_as(points), points)
    count = points.new_zeros(len(total)).index_add_(0, cell, points.new_ones(len(cell)))
    mean = total * count.clamp_(min=1).reciprocal_()[:, None]
    return mean.view(batch, rows, columns, channels).permute(0, 3, 1, 2).to(features.dtype)
