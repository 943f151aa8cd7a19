"""Running the image tower in batches that fit the device, and compiling it when that saves time."""

import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tasks.encoders.models.base import Tower
from tasks.errors import first_line

_LOG = logging.getLogger(__name__)

_CPU_BATCH = 4  # images per core. Fewer would wait for the weights to be read, and more are no quicker
_USUAL_SIDE = 224
_GPU_BATCHES = {30 << 30: 256, 14 << 30: 128, 0: 64}  # the least GPU memory in bytes, and the batch size for it

# The time that compiling a ViT takes, and the fraction of the forward pass's time that compiling saves.
COMPILE_SECONDS = 45.0
COMPILE_SAVING = 0.15


def batch_size_for(device: torch.device, side: int | None = None) -> int:
    """Return the initial batch size for inputs of `side` by `side` pixels. It is halved whenever memory runs out."""
    if device.type != "cuda":
        return min(_CPU_BATCH * max(_USUAL_SIDE // (side or _USUAL_SIDE), 1) ** 2, _GPU_BATCHES[0])
    memory = torch.cuda.get_device_properties(device).total_memory
    return next(size for least, size in _GPU_BATCHES.items() if memory >= least)


class Forward:
    """The batched forward pass of one image tower in one precision."""

    def __init__(self, tower: Tower, batch_size: int) -> None:
        self.batch_size, self._tower = batch_size, tower
        self.compiled: Tower | None = None
        self._may_compile = True
        self._seconds_each: float | None = None

    def __call__(self, pixels: Tensor, finish: Callable[[Any], Tensor]) -> Tensor:
        """Run the tower on `(n, 3, height, width)` pixels in batches, apply `finish` to each, and join the results."""
        parts, start = [], 0
        while start < len(pixels):
            batch = pixels[start : start + self.batch_size]
            try:
                parts.append(finish(self._features(batch)))
                start += len(batch)
                continue
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
            # Free memory outside the `except` block: inside it, the traceback keeps the failed batch's tensors alive.
            self.batch_size, self.compiled, self._may_compile = len(batch) // 2, None, False
            torch.cuda.empty_cache()
        return torch.cat(parts)

    def compile_if_repaid(self, pixels: Tensor, images_left: int) -> None:
        """Compile the tower if the time saved on `images_left` images exceeds the time that compiling takes.

        The saving is estimated by timing the first full batch of `pixels`.
        """
        if not self._may_compile or len(pixels) < self.batch_size:
            return
        if self._seconds_each is None:
            self._seconds_each = self.seconds_each(pixels[: self.batch_size])
        if self._may_compile and images_left * self._seconds_each * COMPILE_SAVING > COMPILE_SECONDS:
            self.compiled, self._may_compile = torch.compile(self._tower, dynamic=False), False

    def _features(self, batch: Tensor) -> Any:
        if self.compiled is not None and len(batch) == self.batch_size:  # another size would trigger a recompilation
            try:
                return self.compiled(batch)
            except Exception as error:  # the compiler needs tools that may be missing, and can't trace every model
                _LOG.warning("The image tower goes on uncompiled: %s", first_line(error))
                self.compiled = None
        return self._tower(batch)

    def seconds_each(self, pixels: Tensor) -> float:
        """Time the forward pass of some pixels, and return the seconds for each image."""
        pixels.sum().item()  # a GPU runs asynchronously; reading a value waits for it to finish
        return least_seconds(lambda: self(pixels, lambda returned: returned[0].flatten()[:1]).sum().item()) / len(
            pixels
        )


def least_seconds(work: Callable[[], object]) -> float:
    """Run `work` twice and return the shorter time, because a first run also sets up libraries and memory."""
    times = []
    for _ in range(2):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
