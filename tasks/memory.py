"""Making a worker's allocator and garbage collector suit its work."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def importing() -> Iterator[None]:
    """Spare large imports the garbage collector, which would walk their lasting objects again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def reuse_freed_memory() -> None:
    """Keep freed blocks of up to 32 MiB in this process.

    By default glibc hands each back to the kernel, and the next block or activation pays for its pages again. It
    affects the whole process, so only a process that belongs to orch calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        library.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
