"""Example windows for benchmarks and exports, and the agreement of two forecasts."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from occ4d.datasets.readers.nuscenes import DEMO_RELEASE
from occ4d.fileio.caches import get_cache_directory
from occ4d.instances import Masks
from occ4d.models.forecaster import Forecaster
from occ4d.synthetic import write_world
from occ4d.tasks import INSTANCES


@contextmanager
def open_example_data(
    config: Config, model: Forecaster, use_test_split: bool, windows: int = 1
) -> Iterator[dict[str, Any]]:
    """Yield overrides of the test data set. Without `use_test_split`, it reads a new demo world."""
    with tempfile.TemporaryDirectory() as directory:
        dataset = config.test_dataloader.dataset
        # The default labels come from boxes, which need no further files.
        source: dict[str, Any] = dict(labels={}) if model.TASK is INSTANCES else {}
        if not use_test_split:
            frames = model.layout.history + model.layout.future + windows - 1
            part = model.TASK.demo_part
            part = "waymo" if "rate" in dataset else "stc" if dataset.get("history_root") else part
            write_world(Path(directory), train_scenes=1, val_scenes=1, frames=frames, parts=[part])
            source.update(data_root=directory, split="val", release=None, scenes=None)
        try:
            yield source
        finally:
            shutil.rmtree(get_cache_directory(Path(directory, DEMO_RELEASE)), ignore_errors=True)


def compute_agreement(plain: Any, tuned: Any, free: int) -> float:
    """Return the fraction of voxels occupied in either forecast on which the two agree."""
    if isinstance(plain, Masks):
        first, second = (  # a voxel in a step
            np.unique(m.voxels + (np.indices(m.counts.shape)[1].repeat(m.counts.ravel()) << 32))
            for m in (plain, tuned)
        )
        union_count, mismatch_count = (
            len(np.union1d(first, second)),
            len(np.setxor1d(first, second)),
        )
    else:
        union_count, mismatch_count = (
            ((plain != free) | (tuned != free)).sum(),
            (plain != tuned).sum(),
        )
    return 1 - int(mismatch_count) / max(1, int(union_count))
