"""Handling SIGTERM, which a cluster scheduler sends to preempt a job."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from occ4d.engine.launch import is_true_on_any_rank
from occ4d.engine.workers import configure_workers

EXIT_STATUS = 128 + signal.SIGTERM


class Preempted(Exception):
    """Raised on all ranks together."""


class StopRequest:
    """Records whether this process has received SIGTERM."""

    is_set = False

    @contextmanager
    def handle_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # cannot set handlers
            yield
            return
        previous_handler = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_set", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)

    def stop_if_requested(self) -> None:
        """Raise `Preempted` if any rank received SIGTERM. All ranks must call this together."""
        if is_true_on_any_rank(self.is_set):
            raise Preempted


class InterruptibleLoader:
    """A loader that stops early on `stop_request`. Its length may differ between ranks."""

    def __init__(self, loader: DataLoader, stop_request: StopRequest) -> None:
        self.loader, self.stop_request = configure_workers(loader), stop_request

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            if self.stop_request.is_set:
                break
            yield batch
        self.stop_request.stop_if_requested()
