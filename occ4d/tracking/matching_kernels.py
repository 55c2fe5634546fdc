"""Triton kernels for `Tracker.search` and `FrameMatcher.register`, which are their references.

A program handles one object. `planes` is (T, X, Y, C), and `placements` (T, 4) has the result of
`locate_frames`.
"""

import math

import triton
import triton.language as tl
from triton.language import tensor as Value

from occ4d.ops.triton_kernels.common import (
    compute_angle,
    is_inside,
    jit_for_any_size,
    load_pair,
    rotate,
    round_to_even,
    store_pair,
)
from occ4d.tracking import matching, tracks

HYPOTHESES, RADIUS, COARSE_STEP = map(
    tl.constexpr, (tracks.HYPOTHESES, tracks.RADIUS, tracks.COARSE_STEP)
)
SPEED_COST, ACCELERATION_COST = map(tl.constexpr, (tracks.SPEED_COST, tracks.ACCELERATION_COST))
UNKNOWN_OCCUPANCY, BOX_MARGIN = map(tl.constexpr, (matching.UNKNOWN_OCCUPANCY, matching.BOX_MARGIN))
SIDE = tl.constexpr(2 * tracks.RADIUS + 1)
LANES = tl.constexpr(64)  # for the offsets around a hypothesis, and one for standing still
TILE, POINTS, PI = tl.constexpr(4096), tl.constexpr(32), tl.constexpr(math.pi)


@triton.jit
def _load_placement(placements: Value, frame: Value) -> Value:
    cos, sin = load_pair(placements, 2 * frame)
    x, y = load_pair(placements, 2 * frame + 1)
    return cos, sin, x, y


@triton.jit
def _to_frame(x: Value, y: Value, placement: Value) -> Value:
    cos, sin, origin_x, origin_y = placement
    return rotate(x - origin_x, y - origin_y, cos, -sin)


@triton.jit
def _score(
    template: Value,
    plane: Value,
    sizes: Value,
    placement: Value,
    x: Value,
    y: Value,
    dx: Value,
    dy: Value,
) -> Value:
    """Score a template at shifts (x, y), plus (lanes,) offsets (dx, dy) in the frame's cells."""
    templates, first, end = template
    rows, columns, depth = sizes
    block: tl.constexpr = TILE // dx.shape[0]
    total = tl.zeros([block, dx.shape[0]], tl.float32)
    for start in range(first, end, block):
        row = start + tl.arange(0, block)[:, None]
        cell_x = tl.load(templates + 3 * row, row < end, 0.0) + x
        cell_y = tl.load(templates + 3 * row + 1, row < end, 0.0) + y
        cell_x, cell_y = _to_frame(cell_x, cell_y, placement)
        i, j = round_to_even(cell_x) + dx[None, :], round_to_even(cell_y) + dy[None, :]
        is_known = is_inside(i, j, rows, columns)
        found = tl.load(plane + (i * columns + j) * depth, is_known, 0).to(tl.float32)
        weight = tl.load(templates + 3 * row + 2, row < end, 0.0)
        total += weight * tl.where(is_known, found, UNKNOWN_OCCUPANCY)
    return tl.sum(total, 0)


@triton.jit
def _compute_step_cost(
    x: Value, y: Value, axis_x: Value, axis_y: Value, sideways_cost: Value
) -> Value:
    return SPEED_COST * tl.sqrt(x * x + y * y) + sideways_cost * tl.abs(axis_x * y - axis_y * x)


@triton.jit
def _select(values: Value, mask: Value) -> Value:
    return tl.sum(tl.where(mask, values, 0.0), len(mask.shape) - 1)


@jit_for_any_size
def search(
    planes: Value,
    placements: Value,
    growths: Value,
    templates: Value,
    spans: Value,
    channels: Value,
    axes: Value,
    cost_factors: Value,
    sideways_costs: Value,
    positions: Value,
    scores: Value,
    totals: Value,
    standing: Value,
    frames: Value,
    rows: Value,
    columns: Value,
    depth: Value,
    coarse_radius: Value,
    coarse_lanes: tl.constexpr,
) -> None:
    owner, hypothesis, sizes = tl.program_id(0), tl.arange(0, HYPOTHESES), (rows, columns, depth)
    first, end = load_pair(spans, owner)
    if first == end:
        return
    template, plane = (templates, first, end), planes + tl.load(channels + owner)
    axis_x, axis_y = load_pair(axes, owner)
    factor, sideways_cost = tl.load(cost_factors + owner), tl.load(sideways_costs + owner)

    # The first steps: none, and then the best distinct ones.
    coarse, side = tl.arange(0, coarse_lanes), 2 * coarse_radius + 1
    i, j = (
        (coarse // side - coarse_radius) * COARSE_STEP,
        (coarse % side - coarse_radius) * COARSE_STEP,
    )
    start = _load_placement(placements, 0)
    coarse_x, coarse_y = rotate(i.to(tl.float32), j.to(tl.float32), start[0], start[1])
    net_scores = _score(template, plane, sizes, start, 0.0, 0.0, i, j)
    net_scores -= factor * _compute_step_cost(coarse_x, coarse_y, axis_x, axis_y, sideways_cost)
    net_scores = tl.where(coarse < side * side, net_scores, -1e9)
    total = tl.zeros([HYPOTHESES], tl.float32)
    step_x, step_y, x, y, last_x, last_y = total, total, total, total, 0.0, 0.0
    for index in tl.static_range(1, HYPOTHESES):
        distances = tl.maximum(tl.abs(coarse_x - last_x), tl.abs(coarse_y - last_y))
        net_scores -= tl.where(distances < RADIUS, 10.0, 0.0)
        is_proposed = coarse == tl.argmax(net_scores, 0)
        last_x, last_y = _select(coarse_x, is_proposed), _select(coarse_y, is_proposed)
        step_x = tl.where(hypothesis == index, last_x, step_x)
        step_y = tl.where(hypothesis == index, last_y, step_y)

    lane = tl.arange(0, LANES)[None, :] + 0 * hypothesis[:, None]
    is_offset = lane < SIDE * SIDE
    dx, dy = (
        tl.where(is_offset, lane // SIDE - RADIUS, 0),
        tl.where(is_offset, lane % SIDE - RADIUS, 0),
    )
    for frame in range(frames):
        placement, x, y = _load_placement(placements, frame), x + step_x, y + step_y
        found = _score(
            template,
            plane + frame * rows * columns * depth,
            sizes,
            placement,
            tl.where(is_offset, x[:, None], 0.0).reshape(1, HYPOTHESES * LANES),
            tl.where(is_offset, y[:, None], 0.0).reshape(1, HYPOTHESES * LANES),
            dx.reshape(HYPOTHESES * LANES),
            dy.reshape(HYPOTHESES * LANES),
        ).reshape(HYPOTHESES, LANES)
        offset_x, offset_y = rotate(
            dx.to(tl.float32), dy.to(tl.float32), placement[0], placement[1]
        )
        costs = tl.where(
            frame > 0,
            ACCELERATION_COST * tl.sqrt(offset_x * offset_x + offset_y * offset_y),
            _compute_step_cost(
                x[:, None] + offset_x, y[:, None] + offset_y, axis_x, axis_y, sideways_cost
            ),
        )
        values = tl.where(is_offset, found - factor * costs, -1e9)
        is_best = lane == tl.argmax(values, 1)[:, None]
        best_x, best_y = _select(offset_x, is_best), _select(offset_y, is_best)
        growth = tl.load(growths + frame)
        step_x, step_y = (step_x + best_x) * growth, (step_y + best_y) * growth
        x, y, total = x + best_x, y + best_y, total + tl.max(values, 1)
        row = (owner * HYPOTHESES + hypothesis) * frames + frame
        store_pair(positions, row, x, y)
        tl.store(scores + row, _select(found, is_best))
        tl.store(standing + owner * frames + frame, tl.max(_select(found, lane == SIDE * SIDE)))
    tl.store(totals + owner * HYPOTHESES + hypothesis, total)


@triton.jit
def _load_box(fields: Value, owner: Value, frames: Value) -> Value:
    """Return the centre, the long axis and the half sizes of objects in this program's frame."""
    centres, axes, half_sizes, shifts, turns = fields
    x, y = load_pair(centres, owner)
    shift_x, shift_y = load_pair(shifts, owner * frames + tl.program_id(1))
    turn = tl.load(turns + owner * frames + tl.program_id(1))
    axis_x, axis_y = load_pair(axes, owner)
    axis_x, axis_y = rotate(axis_x, axis_y, tl.cos(turn), tl.sin(turn))
    half_length, half_width = load_pair(half_sizes, owner)
    return x + shift_x, y + shift_y, axis_x, axis_y, half_length, half_width


@triton.jit
def _measure_distance(x: Value, y: Value, box: Value) -> Value:
    along, across = rotate(x - box[0], y - box[1], box[2], -box[3])
    return tl.maximum(tl.abs(along) - box[4], tl.abs(across) - box[5])


@triton.jit
def _is_covered(x: Value, y: Value, rows: Value, columns: Value) -> Value:
    return (x > -0.5) & (x < rows - 0.5) & (y > -0.5) & (y < columns - 0.5)


@triton.jit
def _add_moments(sums: Value, x: Value, y: Value, mask: Value) -> Value:
    x, y = tl.where(mask, x, 0.0), tl.where(mask, y, 0.0)
    return (
        sums[0] + mask.to(tl.float32),
        sums[1] + x,
        sums[2] + y,
        sums[3] + (x * x - y * y),
        sums[4] + 2 * x * y,
    )


@triton.jit
def _reduce_moments(sums: Value) -> Value:
    """Return the area, the centroid's x and y, and the long axis's angle."""
    area = tl.sum(sums[0])
    x, y = tl.sum(sums[1]) / tl.maximum(area, 1.0), tl.sum(sums[2]) / tl.maximum(area, 1.0)
    cos, sin = tl.sum(sums[3]) - area * (x * x - y * y), tl.sum(sums[4]) - area * 2 * x * y
    return area, x, y, compute_angle(cos + 1e-6, sin) / 2


@jit_for_any_size
def register(
    planes: Value,
    placements: Value,
    templates: Value,
    spans: Value,
    channels: Value,
    areas: Value,
    centres: Value,
    axes: Value,
    half_sizes: Value,
    shifts: Value,
    turns: Value,
    new_shifts: Value,
    new_turns: Value,
    visibilities: Value,
    overlaps: Value,
    rows: Value,
    columns: Value,
    depth: Value,
    object_count: tl.constexpr,
) -> None:
    """Run one round of refinement, for one object in one frame."""
    owner, frame, frames = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    first, end = load_pair(spans, owner)
    if first == end:
        return
    fields, other = (centres, axes, half_sizes, shifts, turns), tl.arange(0, object_count)[None, :]
    box, other_boxes = _load_box(fields, owner, frames), _load_box(fields, other, frames)
    channel, placement = tl.load(channels + owner), _load_placement(placements, frame)
    is_same_class = (tl.load(channels + other) == channel) & (other != owner)
    centre_x, centre_y = load_pair(centres, owner)
    turn = tl.load(turns + owner * frames + frame)
    zeros = tl.zeros([POINTS], tl.float32)

    # The frame's cells that are nearer to this object's box than to any other.
    length, breadth = box[4] + BOX_MARGIN, box[5] + BOX_MARGIN
    radius = tl.sqrt(length * length + breadth * breadth).to(tl.int32) + 1
    frame_x, frame_y = _to_frame(box[0], box[1], placement)
    low_x = tl.maximum(round_to_even(frame_x) - radius, 0)
    low_y = tl.maximum(round_to_even(frame_y) - radius, 0)
    height = tl.maximum(tl.minimum(round_to_even(frame_x) + radius + 1, rows) - low_x, 0)
    width = tl.maximum(tl.minimum(round_to_even(frame_y) + radius + 1, columns) - low_y, 0)
    sums = (zeros, zeros, zeros, zeros, zeros)
    for start in range(0, height * width, POINTS):
        index = start + tl.arange(0, POINTS)
        i, j = low_x + index // width, low_y + index % width
        cell = ((frame * rows + i) * columns + j) * depth + channel
        is_cell = tl.load(planes + cell, index < height * width, 0) > 0
        if tl.max(is_cell.to(tl.int32)) > 0:
            x, y = rotate(i.to(tl.float32), j.to(tl.float32), placement[0], placement[1])
            x, y = x + placement[2], y + placement[3]
            distance = _measure_distance(x, y, box)
            gaps = _measure_distance(x[:, None], y[:, None], other_boxes) - distance[:, None]
            is_nearer = is_same_class & ((gaps < 0) | ((gaps == 0) & (other < owner)))
            x, y = x - box[0], y - box[1]
            source_x, source_y = rotate(x, y, tl.cos(turn), -tl.sin(turn))
            is_kept = is_cell & (distance < BOX_MARGIN) & (tl.max(is_nearer.to(tl.int32), 1) == 0)
            is_kept &= _is_covered(source_x + centre_x, source_y + centre_y, rows, columns)
            sums = _add_moments(sums, x, y, is_kept)
    area, found_x, found_y, angle = _reduce_moments(sums)

    # The object's cells that the frame covers.
    sums = (zeros, zeros, zeros, zeros, zeros)
    for start in range(first, end, POINTS):
        row = start + tl.arange(0, POINTS)
        x = tl.load(templates + 3 * row, row < end, 0.0) - centre_x
        y = tl.load(templates + 3 * row + 1, row < end, 0.0) - centre_y
        target_x, target_y = rotate(x, y, tl.cos(turn), tl.sin(turn))
        target_x, target_y = _to_frame(box[0] + target_x, box[1] + target_y, placement)
        is_object = tl.load(templates + 3 * row + 2, row < end, 0.0) > 0
        sums = _add_moments(sums, x, y, is_object & _is_covered(target_x, target_y, rows, columns))
    present_area, present_x, present_y, present_angle = _reduce_moments(sums)

    larger_area = tl.maximum(tl.maximum(area, present_area), 1.0)
    overlap = tl.div_rn(tl.minimum(area, present_area), larger_area)
    visibility = tl.div_rn(present_area, tl.load(areas + owner))
    change = angle - present_angle - turn
    change -= PI * tl.floor(change / PI + 0.5)
    has_heading = (box[4] > 1.4 * box[5]) & (visibility > 0.8) & (overlap > 0.7)
    turn += tl.where(has_heading & (tl.abs(change) < 0.5), change, 0.0)
    present_x, present_y = rotate(present_x, present_y, tl.cos(turn), tl.sin(turn))
    pair = owner * frames + frame
    shift_x, shift_y = load_pair(shifts, pair)
    shift_x += tl.where(overlap > 0.5, found_x - present_x, 0.0)
    shift_y += tl.where(overlap > 0.5, found_y - present_y, 0.0)
    store_pair(new_shifts, pair, shift_x, shift_y)
    tl.store(new_turns + pair, turn)
    tl.store(visibilities + pair, visibility)
    tl.store(overlaps + pair, overlap)
