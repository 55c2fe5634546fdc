"""Triton kernels for `detect_objects` and `build_templates`, which are their references.

A cell is an index into (X, Y, C) planes of C movable classes.
"""

import triton
import triton.language as tl
from triton.language import tensor as Value

from occ4d.ops.triton_kernels.common import (
    compute_angle,
    is_inside,
    jit_for_any_size,
    reserve_rows,
    rotate,
    store_pair,
)
from occ4d.tracking import matching, objects

BLOCK, BOX_BLOCK = tl.constexpr(1024), tl.constexpr(256)
RING_WEIGHT = tl.constexpr(matching.RING_WEIGHT)
PADDING_POSITION = tl.constexpr(objects.PADDING_POSITION)


@jit_for_any_size
def project_voxels(
    labels: Value, channel_of: Value, planes: Value, count: Value, heights: Value, depth: Value
) -> None:
    """Set the cells of the `count` voxels' movable classes, whose `channel_of` is not -1."""
    voxel = tl.program_id(0).to(tl.int64) * (4 * BLOCK) + tl.arange(0, 4 * BLOCK)
    channel = tl.load(channel_of + tl.load(labels + voxel, voxel < count, 255).to(tl.int32))
    tl.store(planes + voxel // heights * depth + channel, 1, channel >= 0)


@jit_for_any_size
def join_neighbours(
    planes: Value, parents: Value, rows: Value, columns: Value, depth: Value
) -> None:
    """Run union-find, with each component's highest cell as its root."""
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_cell = tl.load(planes + cell, cell < rows * columns * depth, 0) > 0
    for side in range(5, 9):  # the later four of the 3 x 3 cells
        dx, dy = side // 3 - 1, side % 3 - 1
        x, y = cell // depth // columns + dx, cell // depth % columns + dy
        low, high = cell, cell + (dx * columns + dy) * depth
        is_pending = tl.load(planes + high, is_cell & is_inside(x, y, rows, columns), 0) > 0
        while tl.max(is_pending.to(tl.int32)) > 0:
            previous = tl.atomic_max(parents + low, high, is_pending, sem="relaxed")
            is_pending = is_pending & (previous != low) & (previous != high)
            low, high = tl.minimum(previous, high), tl.maximum(previous, high)


@jit_for_any_size
def measure_components(
    planes: Value,
    parents: Value,
    ranks: Value,
    boxes: Value,
    rows: Value,
    columns: Value,
    depth: Value,
) -> None:
    """Point each cell to its root, and fill the root's rank and box.

    A box is (rows - lowest x, columns - lowest y, highest y), so that it can start at zero.
    """
    count, cell = rows * columns * depth, tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_cell = tl.load(planes + cell, cell < count, 0) > 0
    root, parent = cell, tl.load(parents + cell, is_cell, 0)
    while tl.max((is_cell & (parent != root)).to(tl.int32)) > 0:
        root = parent
        parent = tl.load(parents + root, is_cell, 0)
    tl.store(parents + cell, root, is_cell)
    rank = tl.where(root == cell, cell, 0).to(tl.int64) + count  # by size, and then by root
    tl.atomic_add(ranks + root, rank, is_cell, sem="relaxed")
    x, y = cell // depth // columns, cell // depth % columns
    tl.atomic_max(boxes + 3 * root, rows - x, is_cell, sem="relaxed")
    tl.atomic_max(boxes + 3 * root + 1, columns - y, is_cell, sem="relaxed")
    tl.atomic_max(boxes + 3 * root + 2, y, is_cell, sem="relaxed")


@triton.jit
def _classify_box_cells(start: Value, box: Value, owners: Value, sizes: Value) -> Value:
    """Return the x and y of a block of a box's cells, and which are the object's or its ring's."""
    low_x, low_y, width, area, channel = box
    rows, columns, depth = sizes
    index, owner = start + tl.arange(0, BOX_BLOCK), tl.program_id(0)
    x, y = low_x + index // width, low_y + index % width
    highest, is_object = tl.full([BOX_BLOCK], -1, tl.int32), index < 0
    for side in tl.static_range(9):
        near_x, near_y = x + (side // 3 - 1), y + (side % 3 - 1)
        mask = (index < area) & is_inside(near_x, near_y, rows, columns)
        near = tl.load(owners + (near_x * columns + near_y) * depth + channel, mask, -1)
        highest = tl.maximum(highest, near)
        if side == 4:
            is_object = near == owner
    return x.to(tl.float32), y.to(tl.float32), is_object, (highest == owner) & ~is_object


@jit_for_any_size
def describe_objects(
    roots: Value,
    boxes: Value,
    owners: Value,
    channels: Value,
    areas: Value,
    centres: Value,
    axes: Value,
    half_sizes: Value,
    spans: Value,
    templates: Value,
    template_count: Value,
    rows: Value,
    columns: Value,
    depth: Value,
) -> None:
    """Fill one object's fields, and its `spans` of the (x, y, weight) rows in `templates`."""
    owner = tl.program_id(0)
    root = tl.load(roots + owner).to(tl.int32)
    if root == rows * columns * depth:  # padding
        tl.store(areas + owner, 1.0)
        store_pair(centres, owner, PADDING_POSITION, PADDING_POSITION)
        store_pair(axes, owner, 1.0, 0.0)
        store_pair(half_sizes, owner, 0.5, 0.5)
        return
    low_x = rows - tl.load(boxes + 3 * root) - 1
    low_y = columns - tl.load(boxes + 3 * root + 1) - 1
    width = tl.load(boxes + 3 * root + 2) + 2 - low_y
    box_area = (root // depth // columns + 2 - low_x) * width
    box, sizes = (low_x, low_y, width, box_area, root % depth), (rows, columns, depth)

    area, ring_area, sum_x, sum_y = 0, 0, 0.0, 0.0
    for start in range(0, box_area, BOX_BLOCK):
        x, y, is_object, is_ring = _classify_box_cells(start, box, owners, sizes)
        area += tl.sum(is_object.to(tl.int32))
        ring_area += tl.sum(is_ring.to(tl.int32))
        sum_x += tl.sum(tl.where(is_object, x, 0.0))
        sum_y += tl.sum(tl.where(is_object, y, 0.0))
    size = 1.0 * area
    centre_x, centre_y = tl.div_rn(sum_x, size), tl.div_rn(sum_y, size)

    end = tl.atomic_add(template_count, area + ring_area, sem="relaxed")
    store_pair(spans, owner, end, end + area + ring_area)
    cos, sin = 0.0, 0.0
    for start in range(0, box_area, BOX_BLOCK):
        x, y, is_object, is_ring = _classify_box_cells(start, box, owners, sizes)
        is_listed = is_object | is_ring
        row = templates + 3 * (end + tl.cumsum(is_listed.to(tl.int32), 0) - 1)
        weight = tl.where(is_object, 1 / size, -RING_WEIGHT / tl.maximum(ring_area, 1))
        tl.store(row, x, is_listed)
        tl.store(row + 1, y, is_listed)
        tl.store(row + 2, weight, is_listed)
        end += tl.sum(is_listed.to(tl.int32))
        x, y = tl.where(is_object, x - centre_x, 0.0), tl.where(is_object, y - centre_y, 0.0)
        cos, sin = cos + tl.sum(x * x - y * y), sin + tl.sum(2 * x * y)
    angle = compute_angle(cos + 1e-6, sin) / 2

    half_length, half_width = 0.0, 0.0
    for start in range(0, box_area, BOX_BLOCK):
        x, y, is_object, is_ring = _classify_box_cells(start, box, owners, sizes)
        x, y = rotate(x - centre_x, y - centre_y, tl.cos(angle), -tl.sin(angle))
        half_length = tl.maximum(half_length, tl.max(tl.where(is_object, tl.abs(x), 0.0)))
        half_width = tl.maximum(half_width, tl.max(tl.where(is_object, tl.abs(y), 0.0)))
    tl.store(channels + owner, root % depth)
    tl.store(areas + owner, size)
    store_pair(centres, owner, centre_x, centre_y)
    store_pair(axes, owner, tl.cos(angle), tl.sin(angle))
    store_pair(half_sizes, owner, half_length + 0.5, half_width + 0.5)


@jit_for_any_size
def list_voxels(
    labels: Value,
    channel_of: Value,
    owners: Value,
    voxels: Value,
    voxel_count: Value,
    count: Value,
    heights: Value,
    depth: Value,
) -> None:
    """Append the (flat index, owner) of each voxel of an object to `voxels`."""
    voxel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    channel = tl.load(channel_of + tl.load(labels + voxel, voxel < count, 255).to(tl.int32))
    owner = tl.load(owners + voxel // heights * depth + channel, channel >= 0, -1)
    row = reserve_rows(voxel_count, (owner >= 0).to(tl.int32))
    tl.store(voxels + 2 * row, voxel, owner >= 0)
    tl.store(voxels + 2 * row + 1, owner, owner >= 0)
