"""Splitting rows into blocks, so that intermediate arrays stay small."""

from collections.abc import Iterator

import torch

# On a CPU a block should stay in the processor's cache; a GPU needs a large one to be busy.
_ELEMENTS = {"cpu": 1 << 20}
_ACCELERATOR_ELEMENTS = 1 << 25
_STRIPS = 6


def row_blocks(count: int, width: int, device: torch.device, *, at_least: int = 1) -> Iterator[slice]:
    """Slices that cover `count` rows of `width` elements each, with `at_least` rows in all but the last."""
    step = max(_ELEMENTS.get(device.type, _ACCELERATOR_ELEMENTS) // max(width, 1), at_least)
    for start in range(0, count, step):
        yield slice(start, min(start + step, count))


def blocks_of(matrix: torch.Tensor) -> Iterator[slice]:
    """Slices that cover the rows of `matrix`."""
    return row_blocks(matrix.shape[0], matrix.shape[1], matrix.device)


def add_symmetric_(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Add the lower triangle of `left' right`, which is all that `torch.linalg.eigh` reads, and little more."""
    step = -(-len(total) // _STRIPS)
    for start in range(0, len(total), step):
        total[start : start + step, : start + step].addmm_(left[:, start : start + step].T, right[:, : start + step])
