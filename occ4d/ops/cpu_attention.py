"""Single-head attention in fp32 on the CPU, with its gradient, by `direct_convolution.multiply`."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from occ4d.ops import cpu, direct_convolution, matrix_product, simd
from occ4d.ops.direct_convolution import BLOCK_CELLS, ProductSum, multiply
from occ4d.ops.matrix_product import BLOCK_ROWS, allocate_rows, pack_panels
from occ4d.ops.simd import Array, Vector

BLOCK_QUERIES = 240  # whose weights the backward pass stores at a time, to stay in the cache
_CHUNK = 4 * simd.LANES  # partial maxima of a row


def supports(query: Tensor) -> bool:
    return direct_convolution.IS_FASTER and cpu.supports_float32(query)


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute `F.scaled_dot_product_attention` of (..., cells, C) tensors."""
    samples = zip(*(tensor.flatten(0, -3) for tensor in (query, key, value)), strict=True)
    return torch.stack([_Attend.apply(*sample) for sample in samples]).unflatten(
        0, query.shape[:-2]
    )


class _Attend(torch.autograd.Function):
    """Attention of one sample. The backward pass computes the weights again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        jobs = matrix_product.split_rows(len(query), cpu.get_job_count())
        queries, totals = (
            allocate_rows(len(query) + BLOCK_ROWS, t.shape[1]) for t in (query, value)
        )
        torch.mul(
            query,
            query.shape[1] ** -0.5,
            out=torch.from_numpy(queries[: len(query), : query.shape[1]]),
        )
        weights = allocate_rows(len(jobs), BLOCK_CELLS + 1, max(len(key), _CHUNK))
        _attend(queries, pack_panels(key.T), pack_panels(value), jobs, weights, totals)
        matrix_product.executed["macs"] += len(query) * (key.numel() + value.numel())
        out = torch.from_numpy(totals[: len(query), : value.shape[1]])
        ctx.save_for_backward(query, key, value, out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value, out = ctx.saved_tensors
        keys, keys_transposed, values_transposed = map(pack_panels, (key, key.T, value.T))
        d_queries, d_key, d_value = [], ProductSum(*key.shape), ProductSum(*value.shape)
        blocks = (tensor.split(BLOCK_QUERIES) for tensor in (query, out, upstream))
        for queries, outputs, d_outputs in zip(*blocks, strict=True):
            weights = multiply(queries * query.shape[1] ** -0.5, keys_transposed, len(key))
            _apply_softmax(weights, cpu.allocate(len(weights), _CHUNK))
            scaled = d_outputs * query.shape[1] ** -0.5
            d_scores = multiply(scaled, values_transposed, len(value))
            d_scores.sub_((scaled * outputs).sum(1, keepdim=True)).mul_(weights)
            d_queries.append(multiply(d_scores, keys, key.shape[1]))
            d_key.add(d_scores, queries)
            d_value.add(weights, d_outputs)
        return torch.cat(d_queries), d_key.total, d_value.total


@simd.vectorise
def _update_maxima(scores: Array, maxima: Array) -> None:
    maxima[...] = scores[...].maximum(maxima[...])


@simd.vectorise
def _exponentiate(scores: Array, peak: Vector, sums: Array) -> None:
    scores[...] = weights = (scores[...] - peak).exp()
    sums[...] += weights


@simd.vectorise
def _scale(weights: Array, factor: Vector) -> None:
    weights[...] *= factor


@cpu.kernel
def _attend(queries: Any, keys: Any, values: Any, jobs: Any, weights: Any, out: Any) -> None:
    """Each job has a buffer of `weights`, whose last row is for partial results."""
    for job in prange(len(jobs)):
        block = weights[job]
        for first in range(jobs[job, 0], jobs[job, 1], BLOCK_CELLS):
            count = min(BLOCK_CELLS, jobs[job, 1] - first)
            matrix_product.multiply(queries[first:], keys, block, count, False)
            for row in range(count):
                _apply_row_softmax(block[row, : values.shape[1]], block[BLOCK_CELLS])
            matrix_product.multiply(block, values, out[first:], count, False)


@cpu.kernel
def _apply_softmax(scores: Any, partials: Any) -> None:
    for index in prange(len(scores)):
        _apply_row_softmax(scores[index], partials[index])


@cpu.nonallocating
def _apply_row_softmax(row: Any, partials: Any) -> None:
    peak, total = row[0], np.float32(0)
    for lane in range(_CHUNK):
        partials[lane] = peak
    for start in range(0, len(row), _CHUNK):
        _update_maxima(min(_CHUNK, len(row) - start), row[start:], partials)
    for lane in range(_CHUNK):
        peak, partials[lane] = max(peak, partials[lane]), 0
    for start in range(0, len(row), _CHUNK):
        _exponentiate(min(_CHUNK, len(row) - start), row[start:], peak, partials)
    for lane in range(_CHUNK):
        total += partials[lane]
    _scale(len(row), row, 1 / total)
