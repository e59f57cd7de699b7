"""The CPU's counterpart of CUDA's caching allocator."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From malloc.h.


def keep_freed_memory() -> None:
    """From now on, this process reuses the memory that it frees, rather than returning it.

    A training step frees its gradients and activations, and the next asks for as much again. glibc
    hands large blocks back to the system, which must then map and clear them a page at a time.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
