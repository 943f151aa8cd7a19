"""Splitting rows into blocks, so that intermediate arrays stay small."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

# On a CPU a block should stay in the processor's cache; a GPU needs a large one to be busy.
_ELEMENTS = {"cpu": 1 << 20}
_ACCELERATOR_ELEMENTS = 1 << 25
_SHRINKAGE = 16
_is_smaller = ContextVar("_is_smaller", default=False)


@contextmanager
def smaller_blocks(wanted: bool = True) -> Iterator[None]:
    """Make this thread's blocks on a GPU smaller, which saves its memory at some cost in speed."""
    token = _is_smaller.set(wanted)
    try:
        yield
    finally:
        _is_smaller.reset(token)


def block_limit(usual: int) -> int:
    """Return the `usual` limit of a block's size, or a fraction of it inside `smaller_blocks`."""
    return max(usual // _SHRINKAGE, 1) if _is_smaller.get() else usual


def row_blocks(count: int, width: int, device: torch.device) -> Iterator[slice]:
    """Slices that cover `count` rows of `width` elements each."""
    step = max(_ELEMENTS.get(device.type, block_limit(_ACCELERATOR_ELEMENTS)) // max(width, 1), 1)
    for start in range(0, count, step):
        yield slice(start, min(start + step, count))


def blocks_of(matrix: torch.Tensor) -> Iterator[slice]:
    """Slices that cover the rows of `matrix`."""
    return row_blocks(matrix.shape[0], matrix.shape[1], matrix.device)
