"""The image tower's forward pass: in batches that fit the device, and compiled if the job is long enough."""

import logging
import time
from collections.abc import Callable

import torch
from torch import Tensor

from tasks.encoders.models.base import Tower
from tasks.errors import first_line

_LOG = logging.getLogger(__name__)

_CPU_BATCH = 2  # for each core; larger ones are no quicker, and share out less evenly
_USUAL_SIDE = 224
_GPU_BATCHES = {30 << 30: 256, 14 << 30: 128, 0: 64}  # by the least memory for each

# What compiling a ViT costs, and the share of its time that this saves.
COMPILE_SECONDS = 45.0
COMPILE_SAVING = 0.15


def batch_size_for(device: torch.device, side: int | None = None) -> int:
    """Where to start, for inputs of that `side`. It halves whenever memory runs out."""
    if device.type != "cuda":
        return min(_CPU_BATCH * max(_USUAL_SIDE // (side or _USUAL_SIDE), 1) ** 2, _GPU_BATCHES[0])
    memory = torch.cuda.get_device_properties(device).total_memory
    return next(size for least, size in _GPU_BATCHES.items() if memory >= least)


class Forward:
    """One tower in one precision."""

    def __init__(self, tower: Tower, batch_size: int) -> None:
        self.batch_size, self._tower = batch_size, tower
        self.compiled: Tower | None = None
        self._may_compile = True
        self._seconds_each: float | None = None

    def __call__(self, pixels: Tensor, finish: Callable[[Tensor], Tensor]) -> Tensor:
        """`finish` of the features of all `pixels`."""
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
            # Only now is the error gone, and with it the tensors of its frames.
            self.batch_size, self.compiled, self._may_compile = len(batch) // 2, None, False
            torch.cuda.empty_cache()
        return torch.cat(parts)

    def compile_if_repaid(self, pixels: Tensor, images_left: int) -> None:
        """Compile if that saves more on `images_left` than it costs. A full batch of `pixels` is timed, once."""
        if not self._may_compile or len(pixels) < self.batch_size:
            return
        if self._seconds_each is None:
            self._seconds_each = self.seconds_each(pixels[: self.batch_size])
        if self._may_compile and images_left * self._seconds_each * COMPILE_SAVING > COMPILE_SECONDS:
            self.compiled, self._may_compile = torch.compile(self._tower, dynamic=False), False

    def _features(self, batch: Tensor) -> Tensor:
        if self.compiled is not None and len(batch) == self.batch_size:  # any other size would be compiled anew
            try:
                return self.compiled(batch)
            except Exception as error:  # the compiler needs tools that may be missing, and can't trace every model
                _LOG.warning("The image tower goes on uncompiled: %s", first_line(error))
                self.compiled = None
        return self._tower(batch)

    def seconds_each(self, pixels: Tensor) -> float:
        """Time the forward pass of some pixels, and return the seconds for each image."""
        pixels.sum().item()  # a GPU works behind the program; reading a value waits for it
        return least_seconds(lambda: self(pixels, lambda features: features.flatten()[:1]).sum().item()) / len(pixels)


def least_seconds(work: Callable[[], object]) -> float:
    """Time some work twice and return the lesser time, as a first run also sets up libraries and memory."""
    times = []
    for _ in range(2):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
