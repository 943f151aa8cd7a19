"""Making the C allocator suit arrays that come and go."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_freed_memory() -> None:
    """Keep freed blocks of up to 32 MiB in this process.

    By default glibc hands each back to the kernel, and the next block or activation pays for its pages again. It
    affects the whole process, so only a process that belongs to orch calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        library.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
