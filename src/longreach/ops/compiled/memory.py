"""The CPU's counterpart of CUDA's caching allocator."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # From malloc.h.


def keep_freed_memory() -> None:
    """From now on, this process reuses the memory that it frees, rather than returning it.

    A training step frees its gradients and activations, and the next asks for as much again. glibc
    hands large blocks back to the system, which must then map and clear them a page at a time.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """From now on, every block of 128 KiB or more goes back to the system when it is freed.

    FSDP gathers and frees one block's weights after another. On glibc's heap each leaves a hole
    that is too small for the next, aligned one, until a rank takes more than the whole model.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 17)
