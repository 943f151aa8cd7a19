"""What passes between an encoder and the rest of the program. It imports neither torch nor pydantic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


class Encoder(Protocol):
    """A loaded model."""

    def transform(self, image: Image) -> Tensor:
        """An RGB image as the `(3, height, width)` input of the model."""

    def encode_images(self, pixels: Tensor) -> Tensor:
        """`(n, 3, height, width)` inputs as `(n, d)` stored vectors."""


class Mode(NamedTuple):
    """What the hardware adds to a model's identity. Vectors of different modes are never mixed."""

    precision: str = "float32"
    decoder: str = "pil"


@dataclass(frozen=True)
class Profile:
    """What is known of a model only once it is loaded."""

    mode: Mode
    curvature: float | None = None


@dataclass(frozen=True)
class Embedded:
    """The `(n, d)` vectors of the inputs that could be embedded, in order, and why each other one could not."""

    vectors: NDArray[np.float32]
    rejected: dict[int, str]


def flawed_rows(vectors: NDArray[np.float32]) -> dict[int, str]:
    """The rows that no geometry can use, and what is wrong with each."""
    finite, zero = np.isfinite(vectors).all(axis=1), np.count_nonzero(vectors, axis=1) == 0
    return {int(row): "is zero" if zero[row] else "holds NaN or infinity" for row in np.flatnonzero(~finite | zero)}
