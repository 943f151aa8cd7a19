"""The devices that torch computes on: whether a GPU works, going on when its memory runs out, and CPU threads.

`torch.cuda.is_available()` is not enough. It is false, with no reason given, when the driver is too old; and it is
true for a card that torch has no code for, whose first operation then fails.

Run as a program, this module prints the version of torch and the state of each GPU, as JSON.
"""

import gc
import json
import re
import socket
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

from tasks.errors import first_line
from tasks.hardware.cards import PUBLISHED_BUILDS, Build, explain, find_cards
from tasks.matrices import smaller_blocks

T = TypeVar("T")

# Only torch's own allocator raises `OutOfMemoryError`. CUDA and its libraries report a lack of memory in these words.
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "ALLOC_FAILED", "cusolverDnCreate")
_STEPS = ("as usual", "in smaller blocks", "on the CPU")
# A torch without CUDA raises AssertionError. A check that torch defers until CUDA starts raises DeferredCudaCallError.
_CUDA_FAILURES = (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether an error says that a GPU has run out of memory."""
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY_MESSAGES)


class MemoryFallback:
    """A runner that retries work which runs out of GPU memory, first in smaller blocks and then on the CPU.

    Once a fallback has been needed, all later work starts with that fallback.
    """

    def __init__(self, device: torch.device | str) -> None:
        self._device, self._step = torch.device(device), 0

    @property
    def notice(self) -> str | None:
        """A message for the user if memory has run out. It completes a sentence that starts with the work's name."""
        return f"ran out of GPU memory, so it was computed {_STEPS[self._step]}" if self._step else None

    def run(self, work: Callable[[torch.device], T]) -> T:
        """Return `work(device)`. `work` may be called again after a failure, so it must leave nothing half done."""
        while True:
            step = self._step
            last = self._device.type == "cpu" or step == len(_STEPS) - 1
            try:
                with smaller_blocks(step > 0):
                    return work(torch.device("cpu") if last else self._device)
            except RuntimeError as error:
                if last or not is_out_of_memory(error):
                    raise
            self._step = max(self._step, step + 1)  # another thread may have gone further meanwhile
            release_gpu_memory()  # not in the `except` block, where the traceback keeps the tensors alive


def release_gpu_memory() -> None:
    """Hand the memory of tensors that are no longer used back to the driver, for other processes on the same GPU."""
    gc.collect()
    torch.cuda.empty_cache()


def use_threads(count: int) -> None:
    """Give the calling thread's torch operations this many threads."""
    # Reading the count also initialises a new thread's default, which would otherwise overwrite the setting later.
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def limit_threads(count: int) -> None:
    """Limit both torch and NumPy's BLAS, whose threads torch's setting does not reach, to this many threads."""
    use_threads(count)
    _native_libraries().limit(limits=count, user_api="blas")


@cache
def _native_libraries() -> ThreadpoolController:
    return ThreadpoolController()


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


def choose_device(*, use_gpu: bool) -> tuple[torch.device, str | None]:
    """Return the device to compute on, and the reason if that is the CPU although a GPU was to be used."""
    if use_gpu and (problem := gpu_problem()):
        return torch.device("cpu"), f"torch cannot use a GPU of {socket.gethostname()}: {problem}"
    return torch.device("cuda" if use_gpu else "cpu"), None


def gpu_problem(index: int = 0) -> str | None:
    """Try a small computation on a GPU. Return None if it works, and otherwise why it failed and how to fix that."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's warnings would duplicate the explanation below
            torch.ones(2, device=torch.device("cuda", index)).sum().item()
    except _CUDA_FAILURES as error:
        return explain(find_cards(), _installed_build(), first_line(error))
    return None


def _installed_build() -> Build | None:
    if (cuda := torch.version.cuda) is None:
        return None
    # torch lists the cards that it has code for only while it can see one.
    names = re.findall(r"sm_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if listed := [(int(major), int(minor)) for major, minor in names]:
        return Build(cuda, min(listed), max(listed))
    return next((build for build in PUBLISHED_BUILDS if build.cuda == cuda), Build(cuda, (0, 0), (99, 0)))


def _describe(index: int) -> tuple[str, str | None]:
    if problem := gpu_problem(index):
        return f"GPU {index}", problem
    known = torch.cuda.get_device_properties(index)
    return f"GPU {index}, {known.name}, {known.total_memory / 2**30:.0f} GiB", None


if __name__ == "__main__":
    count = torch.cuda.device_count() or int(bool(find_cards()))
    print("\n" + json.dumps([torch.__version__, dict(map(_describe, range(count)))]))
