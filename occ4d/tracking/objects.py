"""Detection of objects as connected columns of one movable class."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from occ4d.geometry.constants import get_constant

MAX_OBJECTS = 256  # per frame, which bounds the pairwise costs; smaller ones are left out
PADDING_POSITION = -1e7  # the x and y of the one-cell objects that fill a list of fixed length
JOINING_ROUNDS = 7  # each round roughly doubles the maximum length of a component


class Footprints(NamedTuple):
    """The bird's-eye view of one frame's movable voxels.

    Attributes:
        voxels: (N, 3) indices of the movable voxels.
        channels: (N,) each one's index among the movable classes.
        cells: (P, 3) the class channel, x and y of each column that has such a voxel.
        shape: the numbers of channels, rows and columns.
    """

    voxels: Tensor
    channels: Tensor
    cells: Tensor
    shape: tuple[int, ...]

    def rasterise(self, plane: "Plane", outside: float) -> Tensor:
        """Return the flat `plane` with 1 in the cells, 0 in the rest, and `outside` around it."""
        maps = F.pad(
            torch.zeros(self.shape, device=self.cells.device), (plane.margin,) * 4, value=outside
        )
        indices = plane.locate(self.cells[:, 0], self.cells[:, 1:])
        return maps.ravel().scatter(0, indices, torch.ones_like(indices).float())


class Objects(NamedTuple):
    """K objects of one frame.

    Attributes:
        voxels, voxel_owners: (N, 3) indices, and (N,) the object of each.
        cells, cell_owners: (P, 3) as in `Footprints`, and (P,) the object of each.
        channels: (K,) indices among the movable classes.
        areas: (K,) in cells.
        centres: (K, 2).
        axes: (K, 2) unit vectors along the longer side, of arbitrary sign.
        half_sizes: (K, 2) along and across `axes`.
    """

    voxels: Tensor
    voxel_owners: Tensor
    cells: Tensor
    cell_owners: Tensor
    channels: Tensor
    areas: Tensor
    centres: Tensor
    axes: Tensor
    half_sizes: Tensor

    def count_real(self) -> Tensor:
        """Return the number of objects that are not padding."""
        return (self.centres[:, 0] >= 0).sum()


def find_footprints(labels: Tensor, movable: list[int]) -> Footprints:
    """Project the voxels of (X, Y, Z) labels that have one of the `movable` labels."""
    # Free space is the highest class, and Occ3D's ground comes after its objects, so this test
    # leaves few columns to look into.
    columns = (labels.amin(-1) <= max(movable)).nonzero()
    is_class = labels[columns.unbind(1)][..., None] == get_constant(movable, labels)
    column, z, channels = is_class.nonzero().unbind(1)
    voxels = torch.cat([columns[column], z[:, None]], dim=1)
    column, cell_channels = is_class.any(1).nonzero().unbind(1)
    cells = torch.cat([cell_channels[:, None], columns[column]], dim=1)
    return Footprints(voxels, channels, cells, (len(movable), *labels.shape[:2]))


def detect_objects(footprints: Footprints) -> Objects:
    """Group cells of one class that touch at an edge or a corner."""
    cells = footprints.cells
    numbers = torch.ones_like(cells[:, 0]).cumsum(0)
    plane = Plane(footprints.shape, margin=1)
    indices = plane.locate(cells[:, 0], cells[:, 1:])
    number_at = cells.new_zeros(plane.size).scatter(0, indices, numbers)
    groups = label_components(number_at[indices[:, None] + plane.get_offsets(1, cells)])
    ones = torch.ones_like(groups)
    sizes = ones.new_zeros(groups.shape[0]).index_add(0, groups - 1, ones)  # at each group's root
    ranks = (sizes * (groups.shape[0] + 1) + numbers) * (sizes > 0)  # the index breaks ties
    is_kept = ranks > F.pad(ranks, (0, MAX_OBJECTS + 1)).topk(MAX_OBJECTS + 1).values[-1]
    owner_at = F.pad((is_kept.long().cumsum(0) * is_kept)[groups - 1] - 1, (1, 0))
    voxel_owners = owner_at[number_at[plane.locate(footprints.channels, footprints.voxels[:, :2])]]
    roots, kept_cells = is_kept.nonzero()[:, 0], (owner_at[1:] >= 0).nonzero()[:, 0]
    kept_voxels = (voxel_owners >= 0).nonzero()[:, 0]
    channels, cells, owners = cells[roots, 0], cells[kept_cells], owner_at[1:][kept_cells]

    positions, count = cells[:, 1:].float(), roots.shape[0]
    areas, centres, angles = compute_moments(
        positions, torch.ones_like(positions[:, 0]), owners, count
    )
    axes = to_direction(angles)
    local = unrotate(positions - centres[owners], axes[owners]).abs()
    half_sizes = local.new_zeros(count, 2).scatter_reduce(
        0, owners[:, None].expand(-1, 2), local + 0.5, "amax"
    )
    voxels, voxel_owners = footprints.voxels[kept_voxels], voxel_owners[kept_voxels]
    return Objects(voxels, voxel_owners, cells, owners, channels, areas, centres, axes, half_sizes)


class Plane:
    """Flat indices into (classes, X, Y) maps that are padded by `margin` cells on each side."""

    def __init__(self, shape: tuple[int, ...], margin: int) -> None:
        self.margin, self.rows, self.columns = margin, shape[1] + 2 * margin, shape[2] + 2 * margin
        self.size = shape[0] * self.rows * self.columns

    def locate(self, channels: Tensor, cells: Tensor) -> Tensor:
        x, y = (cells + self.margin).unbind(-1)
        return (channels * self.rows + x) * self.columns + y

    def get_offsets(self, radius: int, like: Tensor, step: int = 1) -> Tensor:
        """Return the index offsets of `make_offset_grid`."""
        x, y = make_offset_grid(radius, like, step).unbind(1)
        return x * self.columns + y


def make_offset_grid(radius: int, like: Tensor, step: int = 1) -> Tensor:
    """Return all (S, 2) pairs of multiples of `step` from `-radius` to `radius`."""
    side = step * torch.arange(-(radius // step), radius // step + 1, device=like.device)
    return torch.stack(torch.meshgrid(side, side, indexing="ij"), dim=-1).flatten(0, 1)


def label_components(neighbours: Tensor) -> Tensor:
    """Label each cell with its component's highest id, from (N, 9) neighbour ids; 0 is no cell."""
    groups = neighbours[:, 4]
    for _ in range(JOINING_ROUNDS):
        best = F.pad(groups, (1, 0))[neighbours].amax(1)
        groups = best.scatter_reduce(0, groups - 1, best, "amax")  # also update the previous root
        groups = groups[groups - 1]
    for _ in range(3):
        groups = groups[groups - 1]
    return groups


def sum_by_owner(values: Tensor, owners: Tensor, count: int) -> Tensor:
    """Sum the rows of (N, C) `values` into (count, C)."""
    return values.new_zeros(count, values.shape[1]).index_add(0, owners, values)


def compute_moments(
    positions: Tensor, weights: Tensor, owners: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the total weight, the centroid and the long axis's angle of each owner's points."""
    weights = weights[:, None]
    sums = sum_by_owner(torch.cat([weights, weights * positions], dim=1), owners, count)
    centres = sums[:, 1:] / sums[:, :1].clamp(min=1e-6)
    x, y = (positions - centres[owners]).unbind(1)
    products = weights * torch.stack([x * x - y * y, 2 * x * y], dim=1)
    cos, sin = sum_by_owner(products, owners, count).unbind(1)
    return sums[:, 0], centres, torch.atan2(sin, cos + 1e-6) / 2


def rotate(vectors: Tensor, directions: Tensor) -> Tensor:
    """Rotate (..., 2) vectors by the angle of (..., 2) unit vectors."""
    return _rotate(vectors, directions, (-1, 1))


def unrotate(vectors: Tensor, directions: Tensor) -> Tensor:
    """Express (..., 2) vectors along and across (..., 2) unit vectors."""
    return _rotate(vectors, directions, (1, -1))


def _rotate(vectors: Tensor, directions: Tensor, signs: tuple[int, int]) -> Tensor:
    if vectors.is_cpu:  # a last axis of size 2 would not vectorise
        (x, y), (cos, sin) = vectors.unbind(-1), directions.unbind(-1)
        sin = signs[1] * sin
        return torch.stack([cos * x - sin * y, sin * x + cos * y], dim=-1)
    cos, sin = directions.split(1, dim=-1)
    return (vectors * cos).addcmul_(vectors.flip(-1), sin * get_constant(signs, sin))


def to_direction(angles: Tensor) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()], dim=-1)
