"""What passes between an encoder and the rest of the program. It imports neither torch nor pydantic."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Both run from the most exact to the least.
PRECISIONS = ("float32", "float16", "bfloat16")
DECODERS = (
    "pil",  # PIL decodes, and the model's own preprocessing makes float32 inputs
    "uint8",  # PIL decodes, the CPU shrinks large images as bytes, and the device does the rest
    "nvjpeg",  # the GPU decodes, resizes and normalises
)


class Mode(NamedTuple):
    """What the hardware adds to the identity of a model's image vectors. Those of different modes are never mixed."""

    precision: str = "float32"
    decoder: str = "pil"


@dataclass(frozen=True)
class Profile:
    """What is known of a model only once it is loaded: its `curvature`, and the kind of `device` that it is on."""

    curvature: float | None
    device: str


@dataclass(frozen=True)
class Embedded:
    """The `(n, d)` vectors of the inputs that could be embedded, in order, and why each other one could not."""

    vectors: NDArray[np.float32]
    rejected: dict[int, str]


def flawed_rows(vectors: NDArray[np.float32]) -> dict[int, str]:
    """The rows that no geometry can use, and what is wrong with each."""
    finite, zero = np.isfinite(vectors).all(axis=1), np.count_nonzero(vectors, axis=1) == 0
    return {int(row): "is zero" if zero[row] else "holds NaN or infinity" for row in np.flatnonzero(~finite | zero)}
