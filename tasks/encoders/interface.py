"""The types that pass between an encoder and the rest of the program. They need neither torch nor pydantic."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tasks.images.preprocess import Preprocess

PRECISIONS = ("float32", "float16", "bfloat16")
_FINGERPRINT_ROUNDING = 3e-3  # as a share of its length. A plug-in may compute in half precision

# One of the vectors that a network gives for an image: None is its output, a number is an inner layer, and a name is
# its output in another pooling.
Part = int | str | None


@dataclass(frozen=True)
class Profile:
    """The facts that are known only once a model is loaded.

    Attributes:
        curvature: The curvature of a hyperbolic model.
        device: The type of the model's device.
        recipe: How any process can make the model's inputs, or None if only the model's own code can.
        fingerprints: For the output and each other pooling, some numbers from the vectors of fixed inputs. They show
            whether the model has changed in a way that its cache key does not cover, as by a library's upgrade.
        has_unhashed_weights: Whether it loaded weights that its cache key does not cover.
    """

    curvature: float | None
    device: str
    recipe: Preprocess | None
    fingerprints: Mapping[Part, list[float]]
    has_unhashed_weights: bool = False


def same_fingerprint(first: list[float], second: list[float]) -> bool:
    """Return whether two fingerprints differ by no more than rounding."""
    return len(first) == len(second) and math.dist(first, second) <= _FINGERPRINT_ROUNDING * math.hypot(*first)


@dataclass(frozen=True)
class Embedded:
    """The result of embedding some images or prompts.

    Attributes:
        parts: For each part, the `(n, width)` vectors of the inputs that could be embedded, in input order.
        rejected: The reason why each other input could not be embedded, by the input's index.
    """

    parts: Mapping[Part, NDArray[np.float32]]
    rejected: dict[int, str]

    @property
    def vectors(self) -> NDArray[np.float32]:
        """The vectors of the model's output."""
        return self.parts[None]


def flawed_rows(vectors: NDArray[np.float32]) -> dict[int, str]:
    """Return the rows of `(n, d)` vectors that are zero or not finite, as a mapping from index to description."""
    highest, lowest = vectors.max(axis=1, initial=0), vectors.min(axis=1, initial=0)  # both are NaN if any number is
    finite, zero = np.isfinite(highest) & np.isfinite(lowest), (highest == 0) & (lowest == 0)
    return {int(row): "is zero" if zero[row] else "holds NaN or infinity" for row in np.flatnonzero(~finite | zero)}
