"""Thread pools that limit how many cores torch uses in each thread."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch


def use_threads(count: int) -> None:
    """Give the calling thread's torch operations this many threads."""
    # Reading the count also initialises a new thread's default, which would otherwise overwrite the setting later.
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


@contextmanager
def keeping_threads() -> Iterator[None]:
    """Restore torch's number of threads after the block, as a pool's setting becomes new threads' default."""
    before = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(before)


def thread_pool(size: int, *, torch_threads: int = 1) -> ThreadPoolExecutor:
    """Return a pool of `size` threads, in each of which torch uses `torch_threads` threads."""
    return ThreadPoolExecutor(size, initializer=use_threads, initargs=(torch_threads,))
