"""Pools of threads that do not each spread their work over every core."""

from concurrent.futures import ThreadPoolExecutor

import torch


def use_threads(count: int) -> None:
    """Give the calling thread's torch operations this many threads."""
    if torch.get_num_threads() != count:  # asking also settles a new thread's default, which would undo the setting
        torch.set_num_threads(count)


def thread_pool(size: int, *, torch_threads: int = 1) -> ThreadPoolExecutor:
    """A pool whose threads each compute with `torch_threads`."""
    return ThreadPoolExecutor(size, initializer=use_threads, initargs=(torch_threads,))
