"""Large matrix products, with all their digits and at the device's best speed."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


def multiply(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left @ right`. On a CPU it is NumPy's, which is half again as quick as torch's on AMD's processors.

    NumPy also notices a matrix times its own transpose, and does half the work.
    """
    if left.device.type == "cpu":
        return torch.from_numpy(np.matmul(left.numpy(), right.numpy(), out=None if out is None else out.numpy()))
    with without_tf32():
        return torch.matmul(left, right, out=out)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Make float32 products on a GPU keep all their digits."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
