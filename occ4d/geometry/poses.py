"""Rigid poses as (..., 4, 4) matrices named `dst_from_src`, and quaternions as (w, x, y, z).

Matrix products are written as broadcasts, which autocast and TF32 leave in full precision.
"""

from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation, Slerp
from torch import Tensor
from torch.nn import functional as F

from occ4d.geometry.constants import get_constant

STEP_SIZE = 7  # a step is a translation in metres and a unit quaternion
_IDENTITY = (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)
# A rotation matrix minus the identity, as sums of twice these products of a quaternion's parts.
_ROTATION = (
    ("-yy-zz", "+xy-wz", "+xz+wy"),
    ("+xy+wz", "-xx-zz", "+yz-wx"),
    ("+xz-wy", "+yz+wx", "-xx-yy"),
)
_ROTATION_TERMS = tuple(
    tuple(
        tuple(2 * (f"+{a}{b}" in entry) - 2 * (f"-{a}{b}" in entry) for a in "wxyz" for b in "wxyz")
        for entry in row
    )
    for row in _ROTATION
)


def build_pose_matrix(translation: Tensor, quaternion: Tensor) -> Tensor:
    """Join (..., 3) translations and (..., 4) quaternions, of any norm, into (..., 4, 4) poses."""
    unit = F.normalize(quaternion, dim=-1)
    products = (unit[..., :, None] * unit[..., None, :]).flatten(-2)
    terms = (products[..., None, None, :] * get_constant(_ROTATION_TERMS, unit)).sum(-1)
    top = torch.cat([terms, translation[..., None]], dim=-1)
    return F.pad(top, (0, 0, 0, 1)) + get_constant(_IDENTITY, top)


def extract_quaternion(pose: Tensor) -> Tensor:
    """Return the (..., 4) unit quaternions of (..., 4, 4) poses, with w >= 0."""
    xx, xy, xz, yx, yy, yz, zx, zy, zz = pose[..., :3, :3].flatten(-2).unbind(-1)
    rows = (
        (1 + xx + yy + zz, zy - yz, xz - zx, yx - xy),
        (zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx),
        (xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy),
        (yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz),
    )
    # This is 4·q·qᵀ: every row is a multiple of q, and the longest is the most accurate.
    outer = torch.stack([torch.stack(row, dim=-1) for row in rows], dim=-2)
    longest = outer.diagonal(dim1=-2, dim2=-1).argmax(-1)
    quaternion = F.normalize(outer.take_along_dim(longest[..., None, None], -2)[..., 0, :], dim=-1)
    return torch.where(quaternion[..., :1] < 0, -quaternion, quaternion)


def compose(c_from_b: Tensor, b_from_a: Tensor) -> Tensor:
    """Return `c_from_a`."""
    return (c_from_b[..., :, :, None] * b_from_a[..., None, :, :]).sum(-2)


def invert(b_from_a: Tensor) -> Tensor:
    """Return `a_from_b`."""
    rotation = b_from_a[..., :3, :3].mT
    translation = -(rotation * b_from_a[..., None, :3, 3]).sum(-1, keepdim=True)
    return torch.cat([torch.cat([rotation, translation], dim=-1), b_from_a[..., 3:, :]], dim=-2)


def transform_points(dst_from_src: Tensor, points: Tensor) -> Tensor:
    """Move (..., 3) points by (..., 4, 4) poses; the leading axes broadcast."""
    x, y, z = points.unbind(-1)
    # Store each coordinate contiguously: a last axis of size 3 would not vectorise.
    rows = dst_from_src[(None,) * (x.ndim + 2 - dst_from_src.ndim)][..., :3, :].movedim(-2, 0)
    a, b, c, d = rows.contiguous().unbind(-1)
    return (a * x).add_(b * y).add_(c * z).add_(d).movedim(0, -1)


def transform_map(dst_from_src: Tensor, points: Tensor) -> Tensor:
    """Transform one (rows, columns, 3) map by each of (..., 4, 4) poses, keeping their axes."""
    return transform_points(dst_from_src[..., None, None, :, :], points)


def compute_steps(poses: Tensor) -> Tensor:
    """Convert (B, T, 4, 4) poses to (B, T - 1, 7) steps, each in the ego frame of its start."""
    steps = compose(invert(poses[:, :-1]), poses[:, 1:])
    return torch.cat([steps[..., :3, 3], extract_quaternion(steps)], dim=-1)


def prepend_present(present_from_future: Tensor) -> Tensor:
    """Return (B, 1 + F, 4, 4) poses: the identity, then the (B, F, 4, 4) future ones."""
    present = present_from_future.new_ones(len(present_from_future), 1, 4).diag_embed()
    return torch.cat([present, present_from_future], dim=1)


def compute_future_steps(present_from_future: Tensor) -> Tensor:
    """Return the (B, F, 7) steps through (B, F, 4, 4) poses; the inverse of `accumulate_steps`."""
    return compute_steps(prepend_present(present_from_future))


def accumulate_steps(steps: Tensor) -> Tensor:
    """Chain (B, F, 7) steps from the present into (B, F, 4, 4) poses `present_from_future`."""
    matrices = build_pose_matrix(steps[..., :3], steps[..., 3:])
    return torch.stack(list(accumulate(matrices.unbind(1), compose)), dim=1)


def compute_last_step(present_from_past: Tensor) -> Tensor:
    """Return the (B, 1, 7) step into the present frame; the identity if there is only one frame."""
    padded_poses = torch.cat([present_from_past[:, :1], present_from_past], dim=1)
    return compute_steps(padded_poses[:, -2:])


def repeat_last_step(poses: Tensor, count: int) -> Tensor:
    """Continue (B, T, 4, 4) `poses` for `count` steps, giving poses relative to the last one."""
    return accumulate_steps(compute_last_step(poses).expand(-1, count, -1))


def is_rigid(poses: NDArray) -> NDArray[np.bool_]:
    """Return a (...) mask of the (..., 4, 4) matrices that are rigid transforms to within 0.01."""
    rotations = poses[..., :3, :3]
    skew = np.abs(rotations @ rotations.swapaxes(-1, -2) - np.eye(3)).max((-2, -1))
    last_row = np.abs(poses[..., 3, :] - (0, 0, 0, 1)).max(-1)
    return (np.maximum(skew, last_row) < 0.01) & (np.linalg.det(rotations) > 0)


def interpolate_poses(times: NDArray, poses: NDArray, query_times: NDArray) -> NDArray[np.float64]:
    """Interpolate (N, 4, 4) `poses` at ascending `times` to (M, 4, 4) poses at `query_times`."""
    interpolated = np.tile(poses[0], (len(query_times), 1, 1))
    if len(times) > 1:
        interpolated[:, :3, :3] = Slerp(times, Rotation.from_matrix(poses[:, :3, :3]))(
            query_times
        ).as_matrix()
        interpolated[:, :3, 3] = np.transpose(
            [np.interp(query_times, times, coordinates) for coordinates in poses[:, :3, 3].T]
        )
    return interpolated


def extrapolate_previous_pose(poses: NDArray) -> NDArray[np.float64]:
    """Return the (4, 4) pose before (N, 4, 4) `poses`, if position and Euler angles are linear."""
    ends = poses[[0, min(1, len(poses) - 1)]]
    angles = Rotation.from_matrix(ends[:, :3, :3]).as_euler("ZYX")
    previous = 2 * ends[0] - ends[1]
    previous[:3, :3] = Rotation.from_euler("ZYX", 2 * angles[0] - angles[1]).as_matrix()
    return previous
