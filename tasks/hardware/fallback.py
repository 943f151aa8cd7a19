"""Recovering when a GPU runs out of memory, by retrying in smaller blocks and then on the CPU."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from tasks.blocks import smaller_blocks

T = TypeVar("T")

# Only torch's own allocator raises `OutOfMemoryError`. CUDA and its libraries report a lack of memory in these words.
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "ALLOC_FAILED", "cusolverDnCreate")
_STEPS = ("as usual", "in smaller blocks", "on the CPU")


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether an error says that a GPU has run out of memory."""
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY_MESSAGES)


class MemoryFallback:
    """A runner that retries work which runs out of GPU memory, first in smaller blocks and then on the CPU.

    Once a fallback has been needed, all later work starts with that fallback.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._step = device, 0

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
