"""Operations on large matrices, at full precision and with the fastest routine for the device."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


def multiply(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `left @ right`, written to `out` if that is given.

    On a CPU this uses NumPy, which is about 1.5 times as fast as torch on AMD processors. NumPy also detects a matrix
    times its own transpose, and then does half the work.
    """
    if left.device.type == "cpu":
        return torch.from_numpy(np.matmul(left.numpy(), right.numpy(), out=None if out is None else out.numpy()))
    with without_tf32():
        return torch.matmul(left, right, out=out)


def row_maxima(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's largest value and the first column that has it, both `(n, 1)`."""
    if matrix.device.type == "cpu":  # NumPy is three times as fast
        columns = torch.from_numpy(matrix.numpy().argmax(axis=1, keepdims=True))
    else:
        columns = matrix.argmax(dim=1, keepdim=True)
    return matrix.gather(1, columns), columns


def marked_maxima(matrix: Tensor, mask: Tensor, *, empty: float = -torch.inf) -> Tensor:
    """Return `(R, n)` maxima: for each row of the `(R, C)` mask, over the rows of the `(C, n)` matrix that it marks.

    A row that marks nothing gets `empty`. A GPU is waited for twice, however many rows there are.
    """
    maxima = matrix.new_full((len(mask), matrix.shape[1]), empty)
    for row, marked in zip(maxima, mask.nonzero()[:, 1].split(mask.sum(dim=1).tolist()), strict=True):
        if len(marked):
            torch.amax(matrix.index_select(0, marked), dim=0, out=row)
    return maxima


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn off TensorFloat-32 inside the block, so that float32 products on a GPU keep their full precision."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
