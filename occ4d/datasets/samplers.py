"""Samplers, which distribute windows over ranks."""

from collections.abc import Iterator, Sized
from itertools import count
from typing import Any

import numpy as np
from mmengine.dataset import DefaultSampler
from mmengine.dist import get_dist_info
from torch.utils.data import Sampler

from occ4d.registry import DATA_SAMPLERS


class SeededIndex(int):
    """An index that carries the seed of its sample's augmentation into the loader's workers."""

    seed: tuple[int, ...]


@DATA_SAMPLERS.register_module()
class SeededSampler(DefaultSampler):
    """mmengine's shuffling sampler, with a seed for each (run, epoch, window).

    A sample's augmentation then depends on neither the workers, the ranks nor the batch size.

    Args:
        endless: chain the epochs, so that an iteration-based loop has no short batch.
    """

    def __init__(self, *arguments: Any, endless: bool = False, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.is_infinite = endless

    def __iter__(self) -> Iterator[int]:
        for epoch in count(self.epoch) if self.is_infinite else [self.epoch]:
            self.set_epoch(epoch)
            for index in map(SeededIndex, super().__iter__()):
                index.seed = (self.seed, epoch, int(index))
                yield index


@DATA_SAMPLERS.register_module()
class ContiguousSampler(Sampler):
    """Assigns each rank one contiguous range of windows, without duplicates.

    mmengine's sampler pads the last round, which would count some windows twice.

    Args:
        workers, batch_size: those of the loader, which assigns batches to its workers round-robin.
            Each worker then gets consecutive windows too, and need not read a frame twice.
    """

    def __init__(
        self, dataset: Sized, seed: int | None = None, workers: int = 0, batch_size: int = 1
    ) -> None:
        rank, rank_count = get_dist_info()
        rank_indices = range(
            len(dataset) * rank // rank_count, len(dataset) * (rank + 1) // rank_count
        )
        full_batch_count = len(rank_indices) // batch_size
        worker_batches = np.array_split(
            np.reshape(
                rank_indices[: full_batch_count * batch_size], (full_batch_count, batch_size)
            ),
            workers or 1,
        )
        interleaved = [
            batches[step]
            for step in range(len(worker_batches[0]))
            for batches in worker_batches
            if step < len(batches)
        ]
        self.indices = [
            *map(int, np.ravel(interleaved)),
            *rank_indices[full_batch_count * batch_size :],
        ]

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)
