"""Finding the set elements of large sparse masks."""

import numpy as np
import torch
from torch import Tensor

from occ4d.ops import cpu


def find_indices(mask: Tensor) -> Tensor:
    """Return `mask.nonzero()`. On a CPU, NumPy's flat search is several times as fast."""
    if not cpu.supports(mask):
        return mask.nonzero()
    return torch.from_numpy(np.stack(np.unravel_index(np.flatnonzero(mask.numpy()), mask.shape), 1))
