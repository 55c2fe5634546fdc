"""Labels and losses straight from voxel features, without storing the logits.

A voxel's logits are the dot products of its features with the class embedding. One window has 115
million of them, so the kernels compute them one block at a time.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from occ4d.ops import cpu, gpu, simd
from occ4d.ops.simd import Array, Vector

BLOCK = 256  # voxels
MAX_GPU_EMBEDDING = 4096  # elements, padded to powers of two, that fit a GPU's shared memory
PARTITIONS = 16  # fixed, so that sums don't depend on the thread count


def classify_voxels(features: Tensor, embedding: Tensor, tuned: bool) -> Tensor:
    """Return the (...) uint8 labels of (..., E) features under a (classes, E) embedding."""
    if not (tuned and _has_kernel(ARGMAX, features, embedding)):
        return (features.float() @ embedding.T).argmax(-1).to(torch.uint8)
    labels = features.new_empty(features.shape[:-1], dtype=torch.uint8)
    if features.is_cuda:
        _import_triton_kernels().classify(_to_rows(features), embedding, labels, None)
    else:
        _compute_argmax(_to_rows(features), embedding, labels.view(-1))
    return labels


def compute_occupancy(features: Tensor, embedding: Tensor, tuned: bool) -> Tensor:
    """Return the (...) probabilities of any class but the last, for (..., E) features."""
    if not (tuned and _has_kernel(ARGMAX, features, embedding)):
        return 1 - (features.float() @ embedding.T).softmax(-1)[..., -1]
    if features.is_cuda:
        probabilities = embedding.new_empty(features.shape[:-1])
        _import_triton_kernels().classify(_to_rows(features), embedding, None, probabilities)
    else:
        probabilities = cpu.allocate(*features.shape[:-1])
        _compute_occupancy(_to_rows(features), embedding, probabilities.view(-1))
    return probabilities


def supports_fused_losses(features: Tensor, embedding: Tensor) -> bool:
    return _has_kernel(LOSSES, features, embedding)


def _has_kernel(kernel: gpu.Kernel, features: Tensor, embedding: Tensor) -> bool:
    padded_size = math.prod([max(16, 1 << (side - 1).bit_length()) for side in embedding.shape])
    return cpu.supports(features) or (
        padded_size <= MAX_GPU_EMBEDDING and kernel.supports(features)
    )


def compute_fused_losses(
    features: Tensor, embedding: Tensor, labels: Tensor, class_weights: Tensor, bins: int
) -> tuple[Tensor, Tensor]:
    """Return the class-weighted cross-entropy and the Lovász-softmax loss.

    The Lovász loss uses a histogram of the errors with `bins` levels instead of sorting them, and
    so is within 1 / (2·bins) of the exact value.

    Args:
        features: (N, E).
        embedding: (classes, E).
        labels: (N,) uint8. A voxel whose label is not a class is ignored.
        class_weights: (classes,).
    """
    with torch.autocast(features.device.type, enabled=False):
        rows = _to_rows(features)
        return _FusedLosses.apply(rows, embedding, labels.contiguous(), class_weights, bins)


def _to_rows(features: Tensor) -> Tensor:
    """Return contiguous (N, E) features. Numba has no 16-bit floats."""
    return (features if features.is_cuda else features.float()).contiguous().flatten(0, -2)


def _import_triton_kernels() -> Any:
    from occ4d.ops.triton_kernels import voxel_classes

    return voxel_classes


class _FusedLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, embedding: Tensor, labels: Tensor, weights: Tensor, bins: int
    ) -> tuple[Tensor, Tensor]:
        counts = embedding.new_zeros(PARTITIONS, 2, len(embedding), bins, dtype=torch.int32)
        sums = embedding.new_zeros(PARTITIONS, len(embedding), dtype=torch.float64)
        count = _import_triton_kernels().count_errors if features.is_cuda else _count_errors
        count(features, embedding, labels, counts, sums)
        (outside, inside), negative_log_likelihood = counts.sum(0).double(), sums.sum(0)
        size = inside.sum(1, keepdim=True)
        outside[:, 0] += size.sum() - size[:, 0] - outside.sum(1)  # level 0 may be left out

        # The Jaccard loss if every voxel at this error level or above were wrong.
        missed, added = (count.flip(1).cumsum(1).flip(1) for count in (inside, outside))
        union = (size + added).clamp(min=1)
        jaccard = 1 - (size - missed) / union
        present = (size > 0) / (size > 0).sum().clamp(min=1)
        lovasz = (present * (jaccard.sum(1, keepdim=True) - 0.5)).sum() / bins

        # The increase in that loss from one more misclassified voxel, at the middle of a level.
        union = union - outside / 2
        slopes = torch.stack([(size - missed + inside / 2) / union**2, -1 / union]) * present
        weights = weights / (weights * size[:, 0]).sum().clamp(min=1e-12)
        ctx.save_for_backward(features, embedding, labels, weights.float(), slopes.float())
        return (weights * negative_log_likelihood).sum().float(), lovasz.float()

    @staticmethod
    def backward(ctx: Any, d_entropy: Tensor, d_lovasz: Tensor) -> tuple[Tensor | None, ...]:
        features, embedding, labels, weights, slopes = ctx.saved_tensors
        d_features = torch.empty_like(features)
        d_embedding = embedding.new_zeros(PARTITIONS, *embedding.shape)
        weights, slopes = weights * d_entropy, slopes * d_lovasz
        differentiate = (
            _import_triton_kernels().differentiate if features.is_cuda else _differentiate
        )
        differentiate(features, embedding, labels, weights, slopes, d_features, d_embedding)
        return d_features, d_embedding.sum(0), None, None, None


def _run_argmax_example(device: torch.device, tuned: bool) -> list[Tensor]:
    features, embedding = torch.randn(300, 8).to(device), torch.randn(18, 8).to(device)
    return [run(features, embedding, tuned) for run in (classify_voxels, compute_occupancy)]


def _run_loss_example(device: torch.device, _tuned: bool) -> list[Tensor]:
    """The reference is the Numba kernel, which the tests compare with the sorted loss."""
    inputs = [torch.randn(count, 8).to(device).requires_grad_() for count in (300, 18)]
    labels = torch.randint(20, (300,), dtype=torch.uint8).to(device)
    features, embedding = inputs
    losses = compute_fused_losses(features, embedding, labels, torch.rand(18).to(device), 16)
    return gpu.append_gradients(torch.stack(losses), inputs)


ARGMAX = gpu.Kernel("logits and arg-max", _run_argmax_example)
LOSSES = gpu.Kernel("logits and losses", _run_loss_example)


@cpu.helper
def _get_block_starts(partition_index: int, voxels: int) -> range:
    return range(np.int64(partition_index) * BLOCK, voxels, PARTITIONS * BLOCK)


@cpu.helper
def _compute_logits(features: Any, embedding: Any, columns: Any, logits: Any) -> None:
    """Fill `columns` (E, BLOCK) with the features transposed, and `logits` (classes, BLOCK)."""
    for v in range(len(features)):
        for e in range(len(columns)):
            columns[e, v] = features[v, e]
    _multiply(embedding, columns, logits)


@cpu.helper
def _multiply(matrix: Any, columns: Any, out: Any) -> None:
    """Compute out = matrix @ columns, four terms per pass so that stores are not the bottleneck."""
    terms = len(columns)
    for i in range(len(out)):
        for v in range(BLOCK):
            out[i, v] = 0
        for k in range(0, terms - 3, 4):
            a, b, c, d = matrix[i, k], matrix[i, k + 1], matrix[i, k + 2], matrix[i, k + 3]
            p, q, r, s = columns[k], columns[k + 1], columns[k + 2], columns[k + 3]
            for v in range(BLOCK):
                out[i, v] += a * p[v] + b * q[v] + c * r[v] + d * s[v]
        for k in range(terms - terms % 4, terms):
            a, p = matrix[i, k], columns[k]
            for v in range(BLOCK):
                out[i, v] += a * p[v]


@simd.vectorise
def _update_peak(logits: Array, peak: Array) -> None:
    peak[...] = peak[...].maximum(logits[...])


@simd.vectorise
def _update_best(logits: Array, label: Vector, peak: Array, best: Array) -> None:
    best[...] = logits[...].select(">", peak[...], label, best[...])
    peak[...] = peak[...].maximum(logits[...])


@simd.vectorise
def _exponentiate(logits: Array, peak: Array, scores: Array, total: Array) -> None:
    scores[...] = score = (logits[...] - peak[...]).exp()
    total[...] += score


@cpu.helper
def _compute_softmax(logits: Any, scores: Any, peak: Any, scale: Any) -> None:
    """Fill `scores`, `peak` and `scale`: p = scores·scale = exp(logits - peak)·scale."""
    for v in range(BLOCK):
        peak[v], scale[v] = logits[0, v], 0
    for c in range(1, len(logits)):
        _update_peak(BLOCK, logits[c], peak)
    for c in range(len(logits)):
        _exponentiate(BLOCK, logits[c], peak, scores[c], scale)
    for v in range(BLOCK):
        scale[v] = np.float32(1) / scale[v]


@cpu.helper
def _allocate_rows(count: int) -> Any:
    return np.zeros((count, BLOCK), np.float32)


@cpu.helper
def _get_error_bin(error: float, bins: int) -> int:
    return min(int(error * np.float32(bins)), bins - 1) if error > 0 else 0


@cpu.kernel
def _compute_argmax(features: Any, embedding: Any, labels: Any) -> None:
    classes, width = embedding.shape
    for partition_index in prange(PARTITIONS):
        columns, logits, best = _allocate_rows(width), _allocate_rows(classes), _allocate_rows(1)[0]
        for start in _get_block_starts(partition_index, len(features)):
            block = features[start : start + BLOCK]
            _compute_logits(block, embedding, columns, logits)
            for v in range(BLOCK):
                best[v] = 0
            for c in range(1, classes):
                _update_best(BLOCK, logits[c], np.float32(c), logits[0], best)
            for v in range(len(block)):
                labels[start + v] = best[v]


@cpu.kernel
def _compute_occupancy(features: Any, embedding: Any, probabilities: Any) -> None:
    classes, width = embedding.shape
    for partition in prange(PARTITIONS):
        columns, logits, scores = (
            _allocate_rows(width),
            _allocate_rows(classes),
            _allocate_rows(classes),
        )
        peak, scale = _allocate_rows(1)[0], _allocate_rows(1)[0]
        for start in _get_block_starts(partition, len(features)):
            block = features[start : start + BLOCK]
            _compute_logits(block, embedding, columns, logits)
            _compute_softmax(logits, scores, peak, scale)
            for v in range(len(block)):
                probabilities[start + v] = max(1 - scores[classes - 1, v] * scale[v], 0)


@cpu.kernel
def _count_errors(
    features: Any, embedding: Any, labels: Any, counts: Any, negative_log_likelihood: Any
) -> None:
    """Accumulate the error histogram and Σ -log p of each partition.

    `counts` is indexed [partition, is true class, class, error level], and
    `negative_log_likelihood` [partition, class].
    """
    (classes, width), bins = embedding.shape, counts.shape[3]
    for partition_index in prange(PARTITIONS):
        columns, logits, scores = (
            _allocate_rows(width),
            _allocate_rows(classes),
            _allocate_rows(classes),
        )
        peak, scale = _allocate_rows(1)[0], _allocate_rows(1)[0]
        for start in _get_block_starts(partition_index, len(features)):
            block = features[start : start + BLOCK]
            _compute_logits(block, embedding, columns, logits)
            _compute_softmax(logits, scores, peak, scale)
            for v in range(len(block)):
                truth = labels[start + v]
                if truth >= classes:
                    continue
                error = np.float32(1) - scores[truth, v] * scale[v]
                level = _get_error_bin(error, bins)
                counts[partition_index, 1, truth, level] += 1
                negative_log_likelihood[partition_index, truth] += (
                    peak[v] - logits[truth, v] - np.log(scale[v])
                )
                # No other class has a larger error than the true one.
                for c in range(classes if level else 0):
                    if c != truth:
                        counts[
                            partition_index, 0, c, _get_error_bin(scores[c, v] * scale[v], bins)
                        ] += 1


@cpu.kernel
def _differentiate(
    features: Any,
    embedding: Any,
    labels: Any,
    weights: Any,
    slopes: Any,
    d_features: Any,
    d_embedding: Any,
) -> None:
    """Compute gradients. `slopes`, indexed like `counts`, is d(Lovász loss) / d(probability)."""
    (classes, width), bins = embedding.shape, slopes.shape[2]
    for partition_index in prange(PARTITIONS):
        columns, d_columns = _allocate_rows(width), _allocate_rows(width)
        logits, scores, d_logits = (
            _allocate_rows(classes),
            _allocate_rows(classes),
            _allocate_rows(classes),
        )
        peak, scale, common = _allocate_rows(1)[0], _allocate_rows(1)[0], _allocate_rows(1)[0]
        for start in _get_block_starts(partition_index, len(features)):
            block = features[start : start + BLOCK]
            _compute_logits(block, embedding, columns, logits)
            _compute_softmax(logits, scores, peak, scale)
            for c in range(classes):
                slope = slopes[0, c, 0]
                for v in range(BLOCK):
                    scores[c, v] *= scale[v]
                    d_logits[c, v] = slope
            for v in range(len(block)):
                truth = labels[start + v]
                if truth >= classes:
                    scores[:, v] = 0  # which makes its gradient zero
                    continue
                level = _get_error_bin(np.float32(1) - scores[truth, v], bins)
                for c in range(classes if level else 0):
                    d_logits[c, v] = slopes[0, c, _get_error_bin(scores[c, v], bins)]
                d_logits[truth, v] = slopes[1, truth, level]
                common[v] = weights[truth]

            # Through the softmax: p·(g - Σ p·g) for Lovász, w·(p - one-hot) for cross-entropy.
            for c in range(classes):
                for v in range(BLOCK):
                    common[v] -= scores[c, v] * d_logits[c, v]
            for c in range(classes):
                for v in range(BLOCK):
                    d_logits[c, v] = scores[c, v] * (d_logits[c, v] + common[v])
            for v in range(len(block)):
                if labels[start + v] < classes:
                    d_logits[labels[start + v], v] -= weights[labels[start + v]]

            _multiply(embedding.T, d_logits, d_columns)
            for v in range(len(block)):
                for e in range(width):
                    d_features[start + v, e] = d_columns[e, v]
            for c in range(classes):
                for e in range(width):
                    total = np.float32(0)
                    for v in range(len(block)):
                        total += d_logits[c, v] * columns[e, v]
                    d_embedding[partition_index, c, e] += total
