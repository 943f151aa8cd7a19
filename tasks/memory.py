"""Tuning a process's memory allocator and garbage collector, and keeping computed values."""

import ctypes
import gc
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameters of glibc's `mallopt`


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector while many lasting objects are made, as by a large import. It would rescan them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def reuse_freed_memory() -> None:
    """Make glibc keep freed blocks of up to 32 MiB for reuse.

    By default glibc returns each large block to the kernel, so the next array or activation pays for its page faults
    again. The setting affects the whole process, so call this only in a process that belongs to orch.
    """
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        library.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


class unlocked_property(cached_property[T]):
    """A `cached_property` that two threads can compute at once. In Python 3.11, all instances share one lock."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = nullcontext()
