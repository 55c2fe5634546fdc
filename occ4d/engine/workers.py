"""Starting and initialising data loader workers.

Workers start by `forkserver`. The training process has threads (OpenMP, gloo, NCCL, progress bars),
so a `fork` of it can inherit a held lock and deadlock. `spawn` would import PyTorch in each worker.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import forkserver
from unittest.mock import patch

from mmengine.config import Config
from torch.utils.data import DataLoader

from occ4d.configuration.accessors import get_loader_configs
from occ4d.engine.allocator import keep_freed_memory
from occ4d.engine.worker_signals import restrict_sigterm_to_parent
from occ4d.opencv import cv2


def apply_start_method(config: Config) -> None:
    """Select the config's start method. If its loaders need the fork server, start that too."""
    start_method = config.get("env_cfg", {}).get("mp_cfg", {}).get("mp_start_method")
    if start_method not in multiprocessing.get_all_start_methods():
        return
    # A progress bar or `init_dist` would select another one, about which the runner warns.
    multiprocessing.set_start_method(start_method, force=True)
    has_workers = any(loader.get("num_workers") for loader in get_loader_configs(config))
    if start_method == "forkserver" and has_workers:
        _start_fork_server()


def _start_fork_server() -> None:
    """Have the server import the plugin in the background, with this process's `sys.path`."""
    forkserver.set_forkserver_preload(["occ4d.engine.fork_server", "occ4d.plugin"])
    # It runs as `python -c`, so a `copy.py` in the working directory would shadow the real one.
    with patch.dict(os.environ, PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()


def configure_workers(loader: DataLoader) -> DataLoader:
    """Wrap `loader.worker_init_fn` in a `WorkerInitialiser`. Idempotent."""
    if not isinstance(loader.worker_init_fn, WorkerInitialiser):
        loader.worker_init_fn = WorkerInitialiser(loader.worker_init_fn, cv2.getNumThreads())
    return loader


@dataclass(frozen=True)
class WorkerInitialiser:
    """Applies the settings that a worker does not inherit, then calls `worker_init_fn`."""

    worker_init_fn: Callable[[int], None] | None
    opencv_thread_count: int

    def __call__(self, worker_id: int) -> None:
        restrict_sigterm_to_parent()  # for start methods other than `forkserver`
        cv2.setNumThreads(self.opencv_thread_count)
        keep_freed_memory()
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker_id)
