"""Building blocks of kernels whose work depends on the scene, but whose buffers do not."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.language import tensor as Value


def jit_for_any_size(function: Callable) -> Any:
    """Like `triton.jit`, but only `tl.constexpr` values and types cause another compilation."""
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names)


@triton.jit
def reserve_rows(counter: Value, sizes: Value) -> Value:
    """Append a block's runs of `sizes` rows to a list of length `counter`. Return their starts."""
    return tl.atomic_add(counter, tl.sum(sizes), sem="relaxed") + tl.cumsum(sizes, 0) - sizes


@triton.jit
def round_to_even(x: Value) -> Value:
    """Round like `torch.round`, below 2²² in size. The interpreter lacks libdevice."""
    return ((x + 12582912.0) - 12582912.0).to(tl.int32)


@triton.jit
def compute_angle(x: Value, y: Value) -> Value:
    """Return atan2(y, x), by Newton's method from the nearest diagonal."""
    angle = tl.where(x < 0, 2.3561945, 0.7853982) * tl.where(y < 0, -1.0, 1.0)
    for _ in tl.static_range(4):
        along, across = rotate(x, y, tl.cos(angle), -tl.sin(angle))
        angle += across / tl.maximum(along, 1e-30)
    return angle


@triton.jit
def rotate(x: Value, y: Value, cos: Value, sin: Value) -> Value:
    return cos * x - sin * y, sin * x + cos * y


@triton.jit
def load_pair(pairs: Value, index: Value) -> Value:
    return tl.load(pairs + 2 * index), tl.load(pairs + 2 * index + 1)


@triton.jit
def store_pair(pairs: Value, index: Value, x: Value, y: Value) -> None:
    tl.store(pairs + 2 * index, x)
    tl.store(pairs + 2 * index + 1, y)


@triton.jit
def transform_axis(row: Value, x: Value, y: Value, z: Value) -> Value:
    """Apply the matrix row that `row` points to."""
    return tl.load(row) * x + tl.load(row + 1) * y + tl.load(row + 2) * z + tl.load(row + 3)


@triton.jit
def transform(pose: Value, x: Value, y: Value, z: Value) -> Value:
    """Apply the contiguous (4, 4) matrices that `pose` points to."""
    return (
        transform_axis(pose, x, y, z),
        transform_axis(pose + 4, x, y, z),
        transform_axis(pose + 8, x, y, z),
    )


@triton.jit
def unravel(voxel: Value, columns: Value, heights: Value) -> Value:
    return voxel // heights // columns, voxel // heights % columns, voxel % heights


@triton.jit
def is_inside(x: Value, y: Value, rows: Value, columns: Value) -> Value:
    return (x >= 0) & (x < rows) & (y >= 0) & (y < columns)
