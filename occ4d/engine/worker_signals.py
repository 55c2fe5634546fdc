"""SIGTERM in worker processes."""

import multiprocessing
import os
import signal
import threading
import time


def restrict_sigterm_to_parent() -> None:
    """Make this worker ignore SIGTERM from any process but the one that started it.

    Slurm and torchrun signal the workers too, whose exit would stop a rank before it saves. Only
    threads that start after this call inherit the signal mask.
    """
    if hasattr(signal, "sigwaitinfo"):  # Linux
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_on_sigterm_from_parent, daemon=True).start()


def _exit_on_sigterm_from_parent() -> None:
    while True:
        sender_pid = signal.sigwaitinfo({signal.SIGTERM}).si_pid
        # `os.getppid()` would be the fork server. The parent is None until unpickling is complete.
        while (parent := multiprocessing.parent_process()) is None:
            time.sleep(0.01)
        if sender_pid == parent.pid:
            os._exit(0)
