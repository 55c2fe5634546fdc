"""Triton kernels for `TrustHead` and `draw_objects`, on the rows of `evidence_kernels`."""

import triton
import triton.language as tl
from triton.language import tensor as Value

from occ4d.ops.triton_kernels.common import (
    is_inside,
    jit_for_any_size,
    load_pair,
    rotate,
    round_to_even,
    transform,
    unravel,
)
from occ4d_gastvp import prior, trust
from occ4d_gastvp.evidence_kernels import (
    BLOCK,
    SOURCE_COUNT,
    WARPED,
    count_bits,
    find_row,
    load_rows,
    locate_block,
    move_voxel,
)

ROWS, LANES = tl.constexpr(128), tl.constexpr(16)  # of each group of features
TRAVEL, MATCH = tl.constexpr(prior.TRAVEL), tl.constexpr(prior.MATCH)
PRIOR_LOGIT, MARGIN_LEVELS = tl.constexpr(trust.PRIOR_LOGIT), tl.constexpr(trust.MARGIN_LEVELS)


@triton.jit
def _load_rows(table: Value, row: Value, mask: Value, width: Value, lanes: tl.constexpr) -> Value:
    lane = tl.arange(0, lanes)[None, :]
    values = tl.load(table + row[:, None] * width + lane, mask[:, None] & (lane < width), 0.0)
    return values.to(tl.float32)


@triton.jit
def _multiply(
    x: Value, weight: Value, first: Value, count: Value, sizes: Value, precision: Value
) -> Value:
    """Multiply `x` by `count` columns of a linear layer's (outputs, inputs) weight."""
    outputs, inputs, output = sizes
    lane = tl.arange(0, x.shape[1])[:, None]
    mask = (lane < count) & (output < outputs)
    columns = tl.load(weight + output * inputs + first + lane, mask, 0.0)
    return tl.dot(x, columns, input_precision=precision)


@jit_for_any_size
def score_rows(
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
    masks: Value,
    ends: Value,
    views: Value,
    class_terms: Value,
    context_terms: Value,
    stride: Value,
    map_terms: Value,
    map_values: Value,
    first_weight: Value,
    first_bias: Value,
    second_weight: Value,
    second_bias: Value,
    last_weight: Value,
    last_bias: Value,
    prior_weight: Value,
    probabilities: Value,
    groups: Value,
    hidden: tl.constexpr,
    hidden_lanes: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """Gather each row's features and run the MLP. Store its probability and threshold group."""
    frame, lane, width = tl.program_id(1), tl.arange(0, LANES)[None, :], history + SOURCE_COUNT
    count, output = tl.minimum(tl.load(row_counts + frame), capacity), tl.arange(0, hidden_lanes)
    first_sizes = (hidden, 2 * width + 6 + 2 * history + 1, output[None, :])
    offset = frame.to(tl.int64) * rows * columns * heights
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        row, mask, voxel, label = load_rows(pairs, start, count, capacity, ROWS)
        x, y, z = unravel(voxel, columns, heights)
        column = (frame * rows + x) * columns + y
        term_row = (frame * classes + label) * heights + z
        total = _load_rows(class_terms, term_row, mask, hidden, hidden_lanes)
        total += tl.load(first_bias + output, output < hidden, 0.0)[None, :]
        if context_terms is not None:
            cell = (frame * rows + x) // stride * (columns // stride) + y // stride
            total += _load_rows(context_terms, cell, mask, hidden, hidden_lanes)
        if map_terms is not None:
            term_row = tl.load(map_values + column).to(tl.int32) * classes + label
            total += _load_rows(map_terms, term_row, mask, hidden, hidden_lanes)

        features = _load_rows(sums, row, mask, width, LANES)
        total += _multiply(features, first_weight, 0, width, first_sizes, precision)
        size = count_bits(tl.load(masks + offset + voxel, mask, 0))
        first = tl.load(ends + offset + voxel, mask, 0) - size
        features = tl.zeros([ROWS, LANES], tl.float32)
        for index in range(tl.max(size)):
            other = frame.to(tl.int64) * capacity + first + index
            is_other = (index < size) & (other != row) & (first + index < capacity)
            features += _load_rows(sums, other, is_other, width, LANES)
        total += _multiply(features, first_weight, width, width, first_sizes, precision)

        step = 2 * (lane % 2) - 1
        i, j = (
            x[:, None] + tl.where(lane < 2, step, 0),
            y[:, None] + tl.where(lane // 2 == 1, step, 0),
        )
        k = z[:, None] + tl.where(lane // 2 == 2, step, 0)
        exists = (
            mask[:, None] & (lane < 6) & is_inside(i, j, rows, columns) & (k >= 0) & (k < heights)
        )
        neighbour = offset + (i * columns + j) * heights + k
        neighbour, exists = find_row(masks, ends, neighbour, label[:, None], exists, capacity)
        features = tl.load(row_totals + neighbour, exists, 0.0) / 3
        total += _multiply(features, first_weight, 2 * width, 6, first_sizes, precision)
        block = locate_block(x, y, z, label, (rows, columns, heights), classes)
        features = tl.log(_load_rows(block_totals, block, mask, history, LANES) + 1) / 2
        total += _multiply(features, first_weight, 2 * width + 6, history, first_sizes, precision)
        features = _load_rows(views, column, mask, history + 1, LANES)
        first_view = 2 * width + 6 + history
        total += _multiply(features, first_weight, first_view, history + 1, first_sizes, precision)

        second_sizes = (hidden, hidden, output[None, :])
        total = _multiply(tl.maximum(total, 0.0), second_weight, 0, hidden, second_sizes, precision)
        total = tl.maximum(
            total + tl.load(second_bias + output, output < hidden, 0.0)[None, :], 0.0
        )
        logit = tl.sum(total * tl.load(last_weight + output, output < hidden, 0.0)[None, :], 1)
        sources = sums + row * width + history
        logit += (
            PRIOR_LOGIT * tl.load(prior_weight) * (2 * tl.load(sources + WARPED, mask, 0.0) - 1)
        )
        tl.store(probabilities + row, tl.sigmoid(logit + tl.load(last_bias)), mask)
        is_moving = tl.load(sources + TRAVEL, mask, 0.0) > tl.load(sources + MATCH, mask, 0.0)
        tl.store(groups + row, 2 * label + is_moving.to(tl.int32), mask)


@jit_for_any_size
def sum_groups(
    probabilities: Value,
    groups: Value,
    row_counts: Value,
    capacity: Value,
    thresholds: Value,
    totals: Value,
    group_count: Value,
) -> None:
    """Add to the (F, groups, 2) expected intersections and sizes at the (F, groups) thresholds."""
    frame, lane = tl.program_id(1), tl.arange(0, 64)
    count = tl.minimum(tl.load(row_counts + frame), capacity)
    hits, sizes = tl.zeros([64, 64], tl.float32), tl.zeros([64, 64], tl.float32)
    for start in range(tl.program_id(0) * 64, count, tl.num_programs(0) * 64):
        row, mask = frame.to(tl.int64) * capacity + start + lane, start + lane < count
        p, group = tl.load(probabilities + row, mask, 0.0), tl.load(groups + row, mask, 0)
        is_chosen = (p > tl.load(thresholds + frame * group_count + group)).to(tl.float32)
        hits += tl.where(group[:, None] == lane, (p * is_chosen)[:, None], 0.0)
        sizes += tl.where(group[:, None] == lane, (p + is_chosen)[:, None], 0.0)
    if tl.program_id(0) * 64 < count:
        target = totals + 2 * (frame * group_count + lane)
        tl.atomic_add(target, tl.sum(hits, 0), lane < group_count, sem="relaxed")
        tl.atomic_add(target + 1, tl.sum(sizes, 0), lane < group_count, sem="relaxed")


@jit_for_any_size
def draw_objects(
    drawn: Value,
    present: Value,
    voxels: Value,
    voxel_count: Value,
    centres: Value,
    motions: Value,
    is_drawn: Value,
    future_from_present: Value,
    samples: Value,
    margin: Value,
    rows: Value,
    columns: Value,
    heights: Value,
    free: Value,
) -> None:
    """Raise `drawn` to `free` minus the label of each object that covers a voxel."""
    frame, count = tl.program_id(1), tl.load(voxel_count)
    pose, drawn = (
        future_from_present + 16 * frame,
        drawn + frame.to(tl.int64) * rows * columns * heights,
    )
    ego_cos, ego_sin = tl.load(pose), tl.load(pose + 4)
    norm = tl.sqrt(ego_cos * ego_cos + ego_sin * ego_sin)
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        voxel, owner = load_pair(voxels, tl.minimum(start + tl.arange(0, BLOCK), count - 1))
        row = owner * tl.num_programs(1) + frame
        motion = motions + 3 * samples * row
        x, y, z, cos, sin = move_voxel(voxel, centres, owner, motion, (rows, columns, heights))
        x, y, z = transform(pose, x, y, z)
        cos, sin = rotate(cos, sin, ego_cos / norm, ego_sin / norm)
        k, key = round_to_even(z), free - tl.load(present + voxel).to(tl.int32)
        mask = (tl.load(is_drawn + row) != 0) & (k >= 0) & (k < heights)
        for corner in range(4):
            i, j = tl.floor(x) + corner // 2, tl.floor(y) + corner % 2
            along, across = rotate(i - x, j - y, cos, -sin)
            is_hit = tl.maximum(tl.abs(along), tl.abs(across)) < 0.5 + margin
            target = drawn + (i.to(tl.int32) * columns + j.to(tl.int32)) * heights + k
            tl.atomic_max(
                target, key, mask & is_hit & is_inside(i, j, rows, columns), sem="relaxed"
            )


@jit_for_any_size
def decide_labels(
    masks: Value,
    ends: Value,
    probabilities: Value,
    groups: Value,
    capacity: Value,
    thresholds: Value,
    drawn: Value,
    labels: Value,
    occupancy: Value,
    count: Value,
    classes: Value,
) -> None:
    frame = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) * (4 * BLOCK) + tl.arange(0, 4 * BLOCK)
    voxel, mask = frame * count + index, index < count
    size = count_bits(tl.load(masks + voxel, mask, 0))
    first = tl.load(ends + voxel, size > 0, 0) - size
    label, best, total = 0 * size + classes - 1, 0 * size, 0.0 * size
    for step in range(tl.max(size)):
        row, exists = frame * capacity + first + step, (step < size) & (first + step < capacity)
        p, group = tl.load(probabilities + row, exists, 0.0), tl.load(groups + row, exists, 0)
        margin = p / tl.load(thresholds + frame * 2 * classes + group)
        level = (margin * MARGIN_LEVELS).to(tl.int32)
        is_best = (margin > 1) & (level >= best)  # classes ascend, and the highest wins a tie
        label, best = tl.where(is_best, group // 2, label), tl.where(is_best, level, best)
        total += p
    key = tl.load(drawn + voxel, mask, 0)
    tl.store(labels + voxel, tl.where(key > 0, classes - 1 - key, label), mask)
    if occupancy is not None:
        tl.store(occupancy + voxel, tl.minimum(total, 1.0), mask)
