"""Going on when a GPU's memory runs out: first in smaller blocks, and then on the CPU."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from tasks.blocks import smaller_blocks

T = TypeVar("T")

# Only torch's own allocator raises `OutOfMemoryError`. CUDA and its libraries report the same lack in these words.
_SIGNS = ("out of memory", "ALLOC_FAILED", "cusolverDnCreate")
_STEPS = ("as usual", "in smaller blocks", "on the CPU")


def is_out_of_memory(error: RuntimeError) -> bool:
    """Whether an error says that a GPU has too little memory left."""
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS)


class MemoryFallback:
    """Runs work on a device. Once that has run out of memory, all later work starts at the step that was enough."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._step = device, 0

    @property
    def notice(self) -> str | None:
        """What to tell the user, if memory has run out. It completes a sentence that starts with the work's name."""
        return f"ran out of GPU memory, so it was computed {_STEPS[self._step]}" if self._step else None

    def run(self, work: Callable[[torch.device], T]) -> T:
        """Return `work(device)`. It may be called again, so it must leave nothing half done."""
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
            release_gpu_memory()  # only now is the error gone, and with it the tensors of its frames


def release_gpu_memory() -> None:
    """Hand the memory of tensors that are no longer used back to the driver, for other processes on the same GPU."""
    gc.collect()
    torch.cuda.empty_cache()
