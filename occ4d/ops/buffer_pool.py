"""Reuse of large host buffers.

The C allocator returns them to the operating system, and faulting their pages in again can take as
long as the kernel that fills them.
"""

import weakref
from collections import defaultdict

import numpy as np

ALIGNMENT = 64  # bytes; a cache line
MIN_BYTES = 2**16  # the C allocator reuses smaller blocks itself
MAX_IDLE_BYTES = 2**28

_idle: defaultdict[int, list[np.ndarray]] = defaultdict(list)  # by capacity


def acquire(byte_count: int) -> np.ndarray:
    """Return an aligned, uninitialised uint8 array, which is reused once nothing refers to it."""
    if not MIN_BYTES <= byte_count <= MAX_IDLE_BYTES // 2:
        return _allocate(byte_count)
    step = 1 << byte_count.bit_length() - 4  # so that similar sizes share buffers
    capacity = -(-byte_count // step) * step
    try:
        buffer = _idle[capacity].pop()
    except IndexError:
        buffer = _allocate(capacity)
    # NumPy would make views of a slice refer to the buffer, and not to the slice.
    array = np.frombuffer(buffer.data, np.uint8, byte_count)
    weakref.finalize(array, _recycle, buffer).atexit = False
    return array


def count_idle_bytes() -> int:
    return sum(capacity * len(buffers) for capacity, buffers in _idle.copy().items())


def clear() -> None:
    """Free the idle buffers."""
    _idle.clear()


def _allocate(byte_count: int) -> np.ndarray:
    buffer = np.empty(byte_count + ALIGNMENT, np.uint8)  # NumPy requests huge pages
    offset = -buffer.ctypes.data % ALIGNMENT
    return buffer[offset : offset + byte_count]


def _recycle(buffer: np.ndarray) -> None:
    """Runs in any thread, and possibly inside `acquire`, so it uses only atomic operations."""
    if count_idle_bytes() + len(buffer) > MAX_IDLE_BYTES:
        clear()
    _idle[len(buffer)].append(buffer)
