"""Splitting rows into blocks, so that intermediate arrays stay small."""

from collections.abc import Iterator

import torch

# On a CPU a block should stay in the processor's cache; a GPU needs a large one to be busy.
_ELEMENTS = {"cpu": 1 << 20}
_ACCELERATOR_ELEMENTS = 1 << 25


def row_blocks(count: int, width: int, device: torch.device) -> Iterator[slice]:
    """Slices that cover `count` rows of `width` elements each."""
    step = max(_ELEMENTS.get(device.type, _ACCELERATOR_ELEMENTS) // max(width, 1), 1)
    for start in range(0, count, step):
        yield slice(start, min(start + step, count))


def blocks_of(matrix: torch.Tensor) -> Iterator[slice]:
    """Slices that cover the rows of `matrix`."""
    return row_blocks(matrix.shape[0], matrix.shape[1], matrix.device)
