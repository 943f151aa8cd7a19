"""Operations on large matrices: at full precision, by the device's fastest routine, and in blocks of rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

_BACKENDS: Any = torch.backends  # it makes most of its settings at run time
# Elements per block. On a CPU a block should fit in the processor's cache; a GPU needs large blocks to stay busy.
_ELEMENTS = {"cpu": 1 << 20}
_ACCELERATOR_ELEMENTS = 1 << 25
_REDUCTION_FACTOR = 16
_is_smaller = ContextVar("_is_smaller", default=False)


def multiply(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `left @ right`, written to `out` if that is given.

    On a CPU this uses NumPy, which is about 1.5 times as fast as torch on AMD processors. NumPy also detects a matrix
    times its own transpose, and then does half the work.
    """
    if left.device.type == "cpu":
        return torch.from_numpy(np.matmul(left.numpy(), right.numpy(), out=None if out is None else out.numpy()))
    with true_float32():
        return torch.matmul(left, right, out=out)


def row_maxima(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's largest value and the first column that has it, both `(n, 1)`."""
    if matrix.device.type == "cpu":  # NumPy is three times as fast
        columns = torch.from_numpy(matrix.numpy().argmax(axis=1, keepdims=True))
    else:
        columns = matrix.argmax(dim=1, keepdim=True)
    return matrix.gather(1, columns), columns


@contextmanager
def true_float32() -> Iterator[None]:
    """Keep float32 products at their full precision inside the block, whatever the process has allowed torch."""
    before = {backend: backend.fp32_precision for backend in (_BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul)}
    for backend in before:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in before.items():
            backend.fp32_precision = precision


def forbid_reduced_float32() -> None:
    """Keep this process's float32 products and convolutions out of TensorFloat-32 and bfloat16 from now on."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    cudnn, mkldnn = _BACKENDS.cudnn, _BACKENDS.mkldnn
    for backend in (_BACKENDS.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv):
        backend.fp32_precision = "ieee"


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
