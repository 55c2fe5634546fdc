"""Triton kernels for `VoxelPrior`'s evidence in all future frames. Axis 1 of a launch is the frame.

A first pass over all sources marks each voxel's classes as bits in `masks` (F, X·Y·Z). Each marked
pair then gets a row of `sums` (F, capacity, channels), to which a second pass adds the weights.
A voxel's rows are consecutive, and end at its entry in `ends`.
"""

import triton
import triton.language as tl
from triton.language import tensor as Value

from occ4d.ops import splatting
from occ4d.ops.triton_kernels.common import (
    is_inside,
    jit_for_any_size,
    load_pair,
    reserve_rows,
    rotate,
    round_to_even,
    transform,
    transform_axis,
    unravel,
)
from occ4d_gastvp import prior

BLOCK, SCAN_BLOCK = tl.constexpr(512), tl.constexpr(2048)
MIN_CORNER_WEIGHT = tl.constexpr(splatting.MIN_CORNER_WEIGHT)
MIN_COMPLETION_PROBABILITY = tl.constexpr(prior.MIN_COMPLETION_PROBABILITY)
WARPED, EXTENDED, COMPLETED = map(tl.constexpr, (prior.WARPED, prior.EXTENDED, prior.COMPLETED))
SOURCE_COUNT, POOLING = tl.constexpr(len(prior.SOURCES)), tl.constexpr(prior.BLOCK)


@triton.jit
def count_bits(x: Value) -> Value:
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    x = (x + (x >> 4)) & 0x0F0F0F0F
    return (x + (x >> 8) + (x >> 16) + (x >> 24)) & 0x3F


@triton.jit
def find_row(
    masks: Value, ends: Value, voxel: Value, label: Value, mask: Value, capacity: Value
) -> Value:
    """Return each pair's row among those of all frames, and whether it has one."""
    bits = tl.load(masks + voxel, mask, 0) >> label
    row = tl.load(ends + voxel, mask, 0) - count_bits(bits)
    return tl.program_id(1).to(tl.int64) * capacity + row, ((bits & 1) > 0) & (row < capacity)


@triton.jit
def locate_block(x: Value, y: Value, z: Value, label: Value, shape: Value, classes: Value) -> Value:
    """Return the row of a pair's neighbourhood in (F, blocks, classes) totals."""
    block = tl.program_id(1) * tl.cdiv(shape[0], POOLING) + x // POOLING
    block = block * tl.cdiv(shape[1], POOLING) + y // POOLING
    return (block * tl.cdiv(shape[2], POOLING) + z // POOLING).to(tl.int64) * classes + label


@triton.jit
def _deposit(
    table: Value, voxel: Value, label: Value, channel: Value, weight: Value, mask: Value
) -> None:
    masks, ends, sums, capacity, history, rows, columns, heights, is_marking = table
    voxel += tl.program_id(1).to(tl.int64) * rows * columns * heights
    if is_marking:
        tl.atomic_or(masks + voxel, 1 << label, mask, sem="relaxed")
    else:
        row, exists = find_row(masks, ends, voxel, label, mask, capacity)
        tl.atomic_add(
            sums + row * (history + SOURCE_COUNT) + channel, weight, exists, sem="relaxed"
        )


@triton.jit
def _splat(
    table: Value, point: Value, label: Value, channel: Value, weight: Value, mask: Value
) -> None:
    x, y, z = point
    rows, columns, heights = table[5], table[6], table[7]
    for corner in range(8):
        i, j = tl.floor(x) + corner // 4, tl.floor(y) + corner // 2 % 2
        k = tl.floor(z) + corner % 2
        part = (1 - tl.abs(x - i)) * (1 - tl.abs(y - j)) * (1 - tl.abs(z - k))
        is_kept = mask & (part >= MIN_CORNER_WEIGHT) & is_inside(i, j, rows, columns)
        voxel = (i.to(tl.int32) * columns + j.to(tl.int32)) * heights + k.to(tl.int32)
        _deposit(table, voxel, label, channel, part * weight, is_kept & (k >= 0) & (k < heights))


@jit_for_any_size
def list_occupied(
    labels: Value, points: Value, point_count: Value, count: Value, free: Value
) -> None:
    voxel = tl.program_id(0) * SCAN_BLOCK + tl.arange(0, SCAN_BLOCK)
    is_occupied = tl.load(labels + voxel, voxel < count, free) != free
    tl.store(points + reserve_rows(point_count, is_occupied.to(tl.int32)), voxel, is_occupied)


@jit_for_any_size
def count_disagreements(
    previous: Value,
    present: Value,
    pose: Value,
    is_movable: Value,
    counts: Value,
    rows: Value,
    columns: Value,
    heights: Value,
    free: Value,
) -> None:
    voxel = tl.program_id(0) * SCAN_BLOCK + tl.arange(0, SCAN_BLOCK)
    label = tl.load(previous + voxel, voxel < rows * columns * heights, free).to(tl.int32)
    x, y, z = unravel(voxel, columns, heights)
    x, y, z = transform(pose, x, y, z)
    i, j, k = round_to_even(x), round_to_even(y), round_to_even(z)
    is_counted = is_inside(i, j, rows, columns) & (k >= 0) & (k < heights)
    is_counted &= (label != free) & (tl.load(is_movable + label) == 0)
    found = tl.load(present + (i * columns + j) * heights + k, is_counted, 0)
    tl.atomic_add(counts + 2 * label + (found == label).to(tl.int32), 1, is_counted, sem="relaxed")


@jit_for_any_size
def splat_history(
    masks: Value,
    ends: Value,
    sums: Value,
    capacity: Value,
    history: Value,
    rows: Value,
    columns: Value,
    heights: Value,
    is_marking: Value,
    labels: Value,
    points: Value,
    point_count: Value,
    future_from_past: Value,
) -> None:
    table = (masks, ends, sums, capacity, history, rows, columns, heights, is_marking)
    count = tl.load(point_count)
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        index = start + tl.arange(0, BLOCK)
        point = tl.load(points + index, index < count, 0)
        x, y, z = unravel(point, columns, heights)
        pose = future_from_past + 16 * (tl.program_id(1) * history + x // rows)
        label = tl.load(labels + point).to(tl.int32)
        _splat(table, transform(pose, x % rows, y, z), label, x // rows, 1.0, index < count)


@triton.jit
def move_voxel(voxel: Value, centres: Value, owner: Value, motion: Value, shape: Value) -> Value:
    """Apply the shift and the turn that `motion` points to. Also return the turn's direction."""
    x, y, z = unravel(voxel, shape[1], shape[2])
    centre_x, centre_y = load_pair(centres, owner)
    cos, sin = tl.cos(tl.load(motion + 2)), tl.sin(tl.load(motion + 2))
    x, y = rotate(x - centre_x, y - centre_y, cos, sin)
    return centre_x + x + tl.load(motion), centre_y + y + tl.load(motion + 1), z, cos, sin


@jit_for_any_size
def splat_objects(
    masks: Value,
    ends: Value,
    sums: Value,
    capacity: Value,
    history: Value,
    rows: Value,
    columns: Value,
    heights: Value,
    is_marking: Value,
    present: Value,
    voxels: Value,
    voxel_count: Value,
    centres: Value,
    motions: Value,
    sources: Value,
    weights: Value,
    future_from_present: Value,
    samples: Value,
) -> None:
    table = (masks, ends, sums, capacity, history, rows, columns, heights, is_marking)
    frame, count = tl.program_id(1), tl.load(voxel_count) * samples
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        index = start + tl.arange(0, BLOCK)
        voxel, owner = load_pair(voxels, tl.minimum(index, count - 1) // samples)
        row = (owner * tl.num_programs(1) + frame) * samples + index % samples
        x, y, z, _, _ = move_voxel(
            voxel, centres, owner, motions + 3 * row, (rows, columns, heights)
        )
        point = transform(future_from_present + 16 * frame, x, y, z)
        label, channel = tl.load(present + voxel).to(tl.int32), history + tl.load(sources + row)
        weight = tl.load(weights + owner * samples + index % samples)
        _splat(table, point, label, channel, weight, (index < count) & (weight > 0))


@jit_for_any_size
def deposit_columns(
    masks: Value,
    ends: Value,
    sums: Value,
    capacity: Value,
    history: Value,
    rows: Value,
    columns: Value,
    heights: Value,
    is_marking: Value,
    present: Value,
    present_from_future: Value,
    is_movable: Value,
    free: Value,
    is_unobserved: Value,
    completed_probabilities: Value,
    completed_classes: Value,
    stride: Value,
    map_classes: Value,
    map_heights: Value,
    map_fractions: Value,
) -> None:
    """Add the sources that lie on the future frame's voxels: warped, completed and mapped."""
    table = (masks, ends, sums, capacity, history, rows, columns, heights, is_marking)
    frame, voxel = tl.program_id(1), tl.program_id(0) * SCAN_BLOCK + tl.arange(0, SCAN_BLOCK)
    x, y, z = unravel(voxel, columns, heights)
    pose = present_from_future + 16 * frame
    i = tl.floor(transform_axis(pose, x, y, z) + 0.5).to(tl.int32)
    j = tl.floor(transform_axis(pose + 4, x, y, z) + 0.5).to(tl.int32)
    k = tl.floor(transform_axis(pose + 8, x, y, z) + 0.5).to(tl.int32)
    nearest = tl.minimum(tl.maximum(i, 0), rows - 1) * columns
    nearest += tl.minimum(tl.maximum(j, 0), columns - 1)
    label = tl.load(present + nearest * heights + k, (x < rows) & (k >= 0) & (k < heights), free)
    label, is_warped = label.to(tl.int32), is_inside(i, j, rows, columns)
    is_kept = (label != free) & (is_warped | (tl.load(is_movable + label) == 0))
    _deposit(table, voxel, label, history + tl.where(is_warped, WARPED, EXTENDED), 1.0, is_kept)

    column = (frame * rows + x) * columns + y
    is_new = tl.load(is_unobserved + column, x < rows, 0) != 0
    if completed_probabilities is not None:
        cell = ((frame * rows + x) // stride * (columns // stride) + y // stride) * heights + z
        weight = tl.load(completed_probabilities + cell, is_new, 0.0)
        label = tl.load(completed_classes + cell, is_new, 0).to(tl.int32)
        is_kept = weight > MIN_COMPLETION_PROBABILITY
        _deposit(table, voxel, label, history + COMPLETED, weight, is_kept)
    if map_fractions is not None:
        weight = tl.load(map_fractions + column, is_new, 0.0)
        label = tl.load(map_classes + column, is_new, 0).to(tl.int32)
        is_kept = tl.load(map_heights + column, is_new, -1) == z
        is_kept &= weight > MIN_COMPLETION_PROBABILITY
        _deposit(table, voxel, label, history + COMPLETED, weight, is_kept)


@jit_for_any_size
def allocate_rows(
    masks: Value, ends: Value, pairs: Value, row_counts: Value, capacity: Value, count: Value
) -> None:
    """Fill `ends`, and the (F, capacity, 2) voxel and class of each row."""
    frame = tl.program_id(1).to(tl.int64)
    voxel = tl.program_id(0) * SCAN_BLOCK + tl.arange(0, SCAN_BLOCK)
    bits = tl.load(masks + frame * count + voxel, voxel < count, 0)
    sizes = count_bits(bits)
    row = reserve_rows(row_counts + frame, sizes)
    tl.store(ends + frame * count + voxel, row + sizes, voxel < count)
    for index in range(tl.max(sizes)):
        pair, mask = pairs + 2 * (frame * capacity + row + index), index < sizes
        mask &= row + index < capacity
        tl.store(pair, voxel, mask)
        tl.store(pair + 1, count_bits((bits & -bits) - 1), mask)
        bits &= bits - 1


@triton.jit
def load_rows(
    pairs: Value, start: Value, count: Value, capacity: Value, block: tl.constexpr
) -> Value:
    """Return a block's rows among those of all frames, its mask, its voxels and its classes."""
    index = start + tl.arange(0, block)
    row, mask = tl.program_id(1).to(tl.int64) * capacity + index, index < count
    return row, mask, tl.load(pairs + 2 * row, mask, 0), tl.load(pairs + 2 * row + 1, mask, 0)


@jit_for_any_size
def pool_evidence(
    pairs: Value,
    row_counts: Value,
    sums: Value,
    capacity: Value,
    history: Value,
    rows: Value,
    columns: Value,
    heights: Value,
    classes: Value,
    row_totals: Value,
    block_totals: Value,
) -> None:
    """Sum the history's channels of each row, and each such channel over each neighbourhood."""
    count = tl.minimum(tl.load(row_counts + tl.program_id(1)), capacity)
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        row, mask, voxel, label = load_rows(pairs, start, count, capacity, BLOCK)
        x, y, z = unravel(voxel, columns, heights)
        block = locate_block(x, y, z, label, (rows, columns, heights), classes)
        total = tl.zeros([BLOCK], tl.float32)
        for channel in range(history):
            weight = tl.load(sums + row * (history + SOURCE_COUNT) + channel, mask, 0.0)
            total += weight
            target = block_totals + block * history + channel
            tl.atomic_add(target, weight, weight != 0, sem="relaxed")
        tl.store(row_totals + row, total, mask)
