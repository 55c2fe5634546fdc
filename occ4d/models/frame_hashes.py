"""The keys by which a stream recognises frames."""

import os
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_128_digest

HASHED_BYTES = 10_000_000  # the most in one task


def hash_frames(content: Sequence[Tensor]) -> list[list[Hashable]]:
    """Hash each frame's content, so that a new scene, a gap or an edit needs no invalidation."""
    arrays = [tensor.contiguous().numpy(force=True) for tensor in content]
    pool = _get_hashing_pool(os.getpid())

    def start_hashing(frame: Sequence[NDArray]) -> list[Future]:
        parts = (np.array_split(array.ravel(), 1 + array.nbytes // HASHED_BYTES) for array in frame)
        return [pool.submit(xxh3_128_digest, part) for part in chain.from_iterable(parts)]

    windows = [list(map(start_hashing, zip(*w, strict=True))) for w in zip(*arrays, strict=True)]
    return [[tuple(map(Future.result, frame)) for frame in window] for window in windows]


@cache
def _get_hashing_pool(_process_id: int) -> ThreadPoolExecutor:
    """One thread hashes a window of images more slowly than a GPU encodes a frame."""
    return ThreadPoolExecutor(8)
