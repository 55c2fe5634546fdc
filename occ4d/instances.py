"""Objects as sparse voxels: the labels and forecasts of instance forecasters.

Shapes use N for instances and T for frames. Everything is in the present LiDAR frame, on the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

Voxels = NDArray[np.int32]  # flat indices into a grid's shape, ascending and without repeats


@dataclass(frozen=True)
class Masks:
    """The voxels of N instances in T frames. Instances may overlap.

    Attributes:
        voxels: the concatenated `Voxels` of all masks, ordered by instance and then by frame.
        counts: (N, T) sizes of the masks; 0 where an instance is absent.
    """

    voxels: NDArray[np.int32]
    counts: NDArray[np.int64]

    @classmethod
    def from_voxel_lists(cls, masks: Sequence[Sequence[ArrayLike]], frames: int) -> "Masks":
        """Pack `masks[instance][frame]`, each of which is `Voxels`."""
        voxel_arrays = [np.asarray(mask, np.int32) for instance in masks for mask in instance]
        counts = np.array([len(voxels) for voxels in voxel_arrays], np.int64).reshape(
            len(masks), frames
        )
        return cls(np.concatenate([np.empty(0, np.int32), *voxel_arrays]), counts)

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """(N, T) position of each mask in `voxels`."""
        return self.counts.cumsum().reshape(self.counts.shape) - self.counts

    def get_voxels(self, instance: int, frame: int) -> Voxels:
        start = self.starts[instance, frame]
        return self.voxels[start : start + self.counts[instance, frame]]

    def select(self, instances: NDArray | slice, frames: slice = slice(None)) -> "Masks":
        rows = np.arange(len(self.counts))[instances]
        columns = range(self.counts.shape[1])[frames]
        return Masks.from_voxel_lists(
            [[self.get_voxels(n, t) for t in columns] for n in rows], len(columns)
        )


@dataclass(frozen=True)
class Instances:
    """Objects that keep their identity over T frames.

    Attributes:
        ids: (N,) identities, unique within a window.
        scores: (N,) confidences from 0 to 1; labels have 1.
        centres: (N, T, 3) in metres; NaN where an instance is absent.
    """

    ids: NDArray[np.int64]
    scores: NDArray[np.float32]
    centres: NDArray[np.float32]
    masks: Masks

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, instances: NDArray | slice, frames: slice = slice(None)) -> "Instances":
        rows = np.arange(len(self))[instances]
        masks = self.masks.select(rows, frames)
        return Instances(self.ids[rows], self.scores[rows], self.centres[rows, frames], masks)
