"""The set-up of the fork server's process, which preloads this module. Do not import it."""

import gc
import os
import signal

from occ4d.engine.worker_signals import restrict_sigterm_to_parent

_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def _set_worker_signal_mask() -> None:
    """Runs before the worker unpickles its data set, which takes time and may start threads."""
    restrict_sigterm_to_parent()
    is_restricted = hasattr(signal, "sigwaitinfo")
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT} if is_restricted else _SIGNALS)


# Slurm, torchrun and Ctrl-C signal every process of a job. The server must outlive its workers,
# because it reports their exit status. It exits after the training process and the last worker.
signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
os.register_at_fork(after_in_child=_set_worker_signal_mask)

# The server only imports and forks. Collections would slow the imports, and in a worker they would
# copy the shared pages.
gc.disable()
os.register_at_fork(after_in_child=gc.freeze)
os.register_at_fork(after_in_child=gc.enable)

# mmengine calls `torch.cuda.is_available()` on import. The default check initialises the CUDA
# driver, which starts a thread, and a multi-threaded process cannot fork safely.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
