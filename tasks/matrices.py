"""Large matrix products at full precision, using the fastest routine for the device."""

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


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn off TensorFloat-32 inside the block, so that float32 products on a GPU keep their full precision."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
