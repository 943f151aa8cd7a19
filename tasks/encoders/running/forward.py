"""Running the image tower in batches that fit the device, with its blocks compiled if that saves time."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tasks.encoders.models.base import Tower
from tasks.encoders.models.layers import image_blocks
from tasks.errors import WeightsError, first_line
from tasks.hardware.fallback import is_out_of_memory, release_gpu_memory

T = TypeVar("T")

_LOG = logging.getLogger(__name__)


class Forward:
    """The batched forward pass of one image tower in one precision.

    Attributes:
        batch_size: It starts at `full_size`, and is halved whenever the GPU's memory runs out.
    """

    def __init__(self, tower: Tower, dtype: torch.dtype, full_size: int) -> None:
        self._tower, self._dtype = tower, dtype
        self.batch_size = self.full_size = full_size
        self._has_compiled = self._is_compiler_working = self._is_full_batch = False

    def __call__(self, count: int, inputs: Callable[[slice], Tensor], finish: Callable[[Any], T]) -> list[T]:
        """Run the tower on the `inputs` of each batch of `count` images, and return what `finish` makes of each."""
        results: list[T] = []
        start = 0
        while size := min(self.batch_size, count - start):
            try:
                results.append(finish(self._run(inputs(slice(start, start + size)))))
                start += size
                continue
            except RuntimeError as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
            self.batch_size = size // 2
            release_gpu_memory()  # not in the `except` block, where the traceback keeps the tensors alive
        return results

    def compile_blocks(self, network: nn.Module) -> None:
        """Compile the blocks of the tower, whose float32 original is `network`. Only the first call has an effect.

        A transformer's blocks are alike, so the compiler works on one, and takes seconds. A whole tower takes minutes.
        """
        if self._has_compiled or not isinstance(self._tower, nn.Module):
            return
        self._has_compiled = self._is_compiler_working = True
        with suppress(WeightsError):  # its blocks cannot be found
            kinds = tuple({type(block) for block in image_blocks(network)})
            for block in self._tower.modules():
                if isinstance(block, kinds):
                    block.forward = partial(self._run_block, block.forward, torch.compile(block.forward, dynamic=False))

    def _run(self, inputs: Tensor) -> Any:
        self._is_full_batch = len(inputs) == self.full_size  # another size would be compiled anew
        try:
            return self._tower(inputs.to(self._dtype))
        finally:
            self._is_full_batch = False

    def _run_block(self, plain: Callable[..., Any], compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_full_batch and self._is_compiler_working:
            try:
                return compiled(*args, **kwargs)
            except Exception as error:  # the compiler needs tools that may be missing, and can't trace every model
                _LOG.warning("The image tower goes on uncompiled: %s", first_line(error))
                self._is_compiler_working = False
        return plain(*args, **kwargs)
