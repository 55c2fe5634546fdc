"""The kernels of `occ4d.ops.voxel_classes`, with the arguments of its Numba kernels.

A program holds the (voxels, classes) logits of one block in registers.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

TILE = 4096  # logits
MAX_PROGRAMS = 2048  # each takes every so many blocks, and keeps its sums in registers


def classify(
    features: Tensor, embedding: Tensor, labels: Tensor | None, probabilities: Tensor | None
) -> None:
    _launch(_classify, features, embedding, labels, probabilities)


def count_errors(
    features: Tensor, embedding: Tensor, labels: Tensor, counts: Tensor, likelihoods: Tensor
) -> None:
    sums = embedding.new_zeros(MAX_PROGRAMS, len(embedding))
    _launch(_count_errors, features, embedding, labels, counts, sums, len(counts), counts.shape[3])
    torch.sum(sums, 0, dtype=likelihoods.dtype, out=likelihoods[0])


def differentiate(
    features: Tensor,
    embedding: Tensor,
    labels: Tensor,
    weights: Tensor,
    slopes: Tensor,
    d_features: Tensor,
    d_embedding: Tensor,
) -> None:
    sums = embedding.new_zeros(MAX_PROGRAMS, *embedding.shape)
    arguments = labels, weights, slopes, d_features, sums, slopes.shape[2]
    _launch(_differentiate, features, embedding, *arguments)
    torch.sum(sums, 0, out=d_embedding[0])


def _launch(kernel: Any, features: Tensor, embedding: Tensor, *arguments: Any) -> None:
    # `tl.dot` needs sides of at least 16.
    class_lanes, feature_lanes = (max(16, triton.next_power_of_2(n)) for n in embedding.shape)
    block = max(16, TILE // max(class_lanes, feature_lanes))
    programs = max(1, min(triton.cdiv(len(features), block), MAX_PROGRAMS))
    sizes = *embedding.shape, class_lanes, feature_lanes, block
    # With more stages, Triton 3.6 fails to compile the backward pass for sm_90.
    kernel[(programs,)](
        features, embedding.contiguous(), len(features), *arguments, *sizes, num_stages=1
    )


@triton.jit
def _load_rows(matrix: Value, row: Value, count: Value, width: Value, lanes: Value) -> Value:
    lane = tl.arange(0, lanes)[None, :]
    mask = (row[:, None] < count) & (lane < width)
    return tl.load(matrix + row[:, None] * width + lane, mask, 0.0).to(tl.float32)


@triton.jit
def _store_rows(matrix: Value, row: Value, count: Value, width: Value, values: Value) -> None:
    lane = tl.arange(0, values.shape[1])[None, :]
    tl.store(matrix + row[:, None] * width + lane, values, (row[:, None] < count) & (lane < width))


@triton.jit
def _compute_logits(x: Value, table: Value, classes: Value) -> Value:
    logits = tl.dot(x, tl.trans(table), input_precision="tf32x3")
    return tl.where(tl.arange(0, table.shape[0])[None, :] < classes, logits, -1e30)


@triton.jit
def _compute_softmax(logits: Value) -> Value:
    """Return the probabilities and their logarithms."""
    shifted = logits - tl.max(logits, 1)[:, None]
    scores = tl.exp(shifted)
    total = tl.sum(scores, 1)[:, None]
    return scores * (1 / total), shifted - tl.log(total)


@triton.jit
def _find_bins(p: Value, truth: Value, classes: Value, bins: Value) -> Value:
    """Return each error's level, its flat index in the counts, and whether it is of the truth."""
    label = tl.arange(0, p.shape[1])[None, :]
    is_true = (truth[:, None] == label) & (label < classes)
    error = tl.where(is_true, 1 - p, p)
    level = tl.where(error > 0, tl.minimum(error * bins, bins - 1), 0.0).to(tl.int32)
    return level, (tl.where(is_true, classes, 0) + label) * bins + level, is_true


@triton.jit(do_not_specialize=["count"])
def _classify(
    features: Value,
    embedding: Value,
    count: Value,
    labels: Value,
    probabilities: Value,
    classes: tl.constexpr,
    width: tl.constexpr,
    class_lanes: tl.constexpr,
    feature_lanes: tl.constexpr,
    block: tl.constexpr,
) -> None:
    label = tl.arange(0, class_lanes)
    table = _load_rows(embedding, label, classes, width, feature_lanes)
    for index in range(tl.program_id(0), tl.cdiv(count, block), tl.num_programs(0)):
        voxel = tl.arange(0, block).to(tl.int64) + index * block
        x = _load_rows(features, voxel, count, width, feature_lanes)
        logits = _compute_logits(x, table, classes)
        if labels is not None:
            tl.store(labels + voxel, tl.minimum(tl.argmax(logits, 1), classes - 1), voxel < count)
        if probabilities is not None:
            p, _ = _compute_softmax(logits)
            free = tl.sum(tl.where(label[None, :] == classes - 1, p, 0.0), 1)
            tl.store(probabilities + voxel, tl.where(free > 1, 0.0, 1 - free), voxel < count)


@triton.jit(do_not_specialize=["count"])
def _count_errors(
    features: Value,
    embedding: Value,
    count: Value,
    labels: Value,
    counts: Value,
    sums: Value,
    partitions: Value,
    bins: Value,
    classes: tl.constexpr,
    width: tl.constexpr,
    class_lanes: tl.constexpr,
    feature_lanes: tl.constexpr,
    block: tl.constexpr,
) -> None:
    program, label = tl.program_id(0), tl.arange(0, class_lanes)
    table = _load_rows(embedding, label, classes, width, feature_lanes)
    counts += program % partitions * 2 * classes * bins
    log_losses = tl.zeros([block, class_lanes], tl.float32)
    exact = tl.zeros([block, class_lanes], tl.int32)
    for index in range(program, tl.cdiv(count, block), tl.num_programs(0)):
        voxel = tl.arange(0, block).to(tl.int64) + index * block
        x = _load_rows(features, voxel, count, width, feature_lanes)
        p, log_p = _compute_softmax(_compute_logits(x, table, classes))
        truth = tl.load(labels + voxel, voxel < count, 255).to(tl.int32)
        level, bin_index, is_true = _find_bins(p, truth, classes, bins)
        # Most errors have level 0, whose counters would serialise the atomic additions.
        is_counted = (level > 0) & (truth[:, None] < classes)
        tl.atomic_add(counts + bin_index, 1, is_counted, sem="relaxed")
        exact += (is_true & (level == 0)).to(tl.int32)
        log_losses -= tl.where(is_true, log_p, 0.0)
    first_bins = counts + (classes + label) * bins
    tl.atomic_add(first_bins, tl.sum(exact, 0), label < classes, sem="relaxed")
    tl.store(sums + program * classes + label, tl.sum(log_losses, 0), label < classes)


@triton.jit(do_not_specialize=["count"])
def _differentiate(
    features: Value,
    embedding: Value,
    count: Value,
    labels: Value,
    weights: Value,
    slopes: Value,
    d_features: Value,
    sums: Value,
    bins: Value,
    classes: tl.constexpr,
    width: tl.constexpr,
    class_lanes: tl.constexpr,
    feature_lanes: tl.constexpr,
    block: tl.constexpr,
) -> None:
    program, label = tl.program_id(0), tl.arange(0, class_lanes)
    table = _load_rows(embedding, label, classes, width, feature_lanes)
    d_table = tl.zeros([class_lanes, feature_lanes], tl.float32)
    for index in range(program, tl.cdiv(count, block), tl.num_programs(0)):
        voxel = tl.arange(0, block).to(tl.int64) + index * block
        x = _load_rows(features, voxel, count, width, feature_lanes)
        p, _ = _compute_softmax(_compute_logits(x, table, classes))
        truth = tl.load(labels + voxel, voxel < count, 255).to(tl.int32)
        _, bin_index, is_true = _find_bins(p, truth, classes, bins)
        slope = tl.load(slopes + bin_index, (truth < classes)[:, None] & (label < classes), 0.0)
        weight = tl.load(weights + truth, truth < classes, 0.0)
        # Through the softmax: p·(g - Σ p·g) for Lovász, w·(p - one-hot) for cross-entropy.
        common = (weight - tl.sum(p * slope, 1))[:, None]
        d_logits = p * (slope + common) - tl.where(is_true, weight[:, None], 0.0)
        d_x = tl.dot(d_logits, table, input_precision="tf32x3")
        _store_rows(d_features, voxel, count, width, d_x)
        d_table += tl.dot(tl.trans(d_logits), x, input_precision="tf32x3")
    _store_rows(sums + program * classes * width, label, classes, width, d_table)
