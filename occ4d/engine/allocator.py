"""Settings of glibc's memory allocator."""

import ctypes
import platform

from occ4d.ops import buffer_pool


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory. By default it unmaps large blocks, causing page faults."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3  # <malloc.h>
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 2**27)  # keeping larger blocks fragments the heap by gigabytes


def release_freed_memory() -> None:
    buffer_pool.clear()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
