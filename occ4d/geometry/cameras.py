"""Pinhole cameras: x right, y down, z forward. Pixel (0, 0) is the top-left pixel's centre."""

from dataclasses import dataclass

import torch
from torch import Tensor

from occ4d.geometry.poses import invert, transform_points


@dataclass(frozen=True)
class Cameras:
    """An array of cameras with poses in the present frame. Indexing selects cameras.

    Attributes:
        intrinsics: (..., 3, 3), without skew, of the images as resized and cropped.
        present_from_camera: (..., 4, 4).
        valid: (...) false for a camera that is marked missing.
        image_size: rows and columns.
    """

    intrinsics: Tensor
    present_from_camera: Tensor
    valid: Tensor
    image_size: tuple[int, int]

    def __getitem__(self, index: object) -> "Cameras":
        tensors = self.intrinsics, self.present_from_camera, self.valid
        intrinsics, poses, valid = (tensor[index] for tensor in tensors)  # type: ignore[index]
        return Cameras(intrinsics, poses, valid, self.image_size)

    @property
    def focal(self) -> Tensor:
        """The (..., 2) focal lengths in pixels."""
        return self.intrinsics.diagonal(dim1=-2, dim2=-1)[..., :2]

    @property
    def principal_point(self) -> Tensor:
        """The (..., 2) principal points, as column and row."""
        return self.intrinsics[..., :2, 2]

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Project (..., 3) points in metres to (..., 2) pixels (column, row) and (...) z depths."""
        local = transform_points(invert(self.present_from_camera), points)
        depth = local[..., 2]
        on_plane = local[..., :2] / depth[..., None].clamp(min=1e-6)
        return on_plane * self.focal + self.principal_point, depth

    def unproject(self, pixels: Tensor, depth: Tensor) -> Tensor:
        """Return the (..., 3) points at `pixels` and `depth`; the inverse of `project`."""
        on_plane = (pixels - self.principal_point) / self.focal
        ray = torch.cat([on_plane, torch.ones_like(on_plane[..., :1])], dim=-1)
        return transform_points(self.present_from_camera, ray * depth[..., None])

    def is_visible(self, pixels: Tensor, depth: Tensor) -> Tensor:
        """Return a (...) mask of the projected points inside a valid camera's image."""
        rows, columns = self.image_size
        column, row = (pixels + 0.5).unbind(-1)
        inside = (column >= 0) & (column < columns) & (row >= 0) & (row < rows)
        return inside & (depth > 0) & self.valid

    def compute_cell_centres(self, rows: int, columns: int) -> Tensor:
        """Return the (rows, columns, 2) pixel positions of a feature map's cell centres."""
        row, column = (
            (torch.arange(cells, device=self.valid.device) + 0.5) * size / cells - 0.5
            for cells, size in zip((rows, columns), self.image_size, strict=True)
        )
        return torch.stack(torch.meshgrid(column, row, indexing="xy"), dim=-1)
