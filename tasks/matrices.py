"""Operations on large matrices, at full precision and with the fastest routine for the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

_BACKENDS: Any = torch.backends  # it makes most of its settings at run time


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
