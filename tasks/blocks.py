"""Splitting rows into blocks, so that intermediate arrays stay small."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

# Elements per block. On a CPU a block should fit in the processor's cache; a GPU needs large blocks to stay busy.
_ELEMENTS = {"cpu": 1 << 20}
_ACCELERATOR_ELEMENTS = 1 << 25
_REDUCTION_FACTOR = 16
_is_smaller = ContextVar("_is_smaller", default=False)


@contextmanager
def smaller_blocks(wanted: bool = True) -> Iterator[None]:
    """Use smaller GPU blocks in this thread, which saves GPU memory at some cost in speed."""
    token = _is_smaller.set(wanted)
    try:
        yield
    finally:
        _is_smaller.reset(token)


def block_limit(usual: int) -> int:
    """Return the limit on a block's size: `usual`, or a fraction of it inside `smaller_blocks`."""
    return max(usual // _REDUCTION_FACTOR, 1) if _is_smaller.get() else usual


def row_blocks(count: int, width: int, device: torch.device) -> Iterator[slice]:
    """Yield consecutive slices over `count` rows of `width` elements, each sized to suit `device`."""
    elements = _ELEMENTS.get(device.type, block_limit(_ACCELERATOR_ELEMENTS))
    step = max(elements // max(width, 1), 1)
    for start in range(0, count, step):
        yield slice(start, min(start + step, count))


def blocks_of(matrix: torch.Tensor) -> Iterator[slice]:
    """Yield consecutive slices over the rows of `matrix`, each sized to suit its device."""
    return row_blocks(matrix.shape[0], matrix.shape[1], matrix.device)
