"""Telling whether two sets of vectors could come from one model, when no file says which model made them."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

_SAMPLE = 4096
_MOST_LENGTH_RATIO = 1.5
# A model's vectors lie in a cone, and another model's are about orthogonal to its axis. Vectors that were centred have
# no axis, and their direction is not compared.
_LEAST_CONCENTRATION, _LEAST_SHARE_OF_CONCENTRATION = 0.3, 0.25


class Typical(NamedTuple):
    """What a set of vectors is like: their median `length`, and the `(d,)` mean of their `direction`s."""

    length: float
    direction: list[float]

    @classmethod
    def of(cls, vectors: NDArray[np.float32]) -> Self:
        """Describe `(n, d)` vectors, none of which is zero."""
        sample = vectors[:: max(len(vectors) // _SAMPLE, 1)].astype(np.float64)
        lengths = np.linalg.norm(sample, axis=1, keepdims=True)
        return cls(float(np.median(lengths)), (sample / lengths).mean(axis=0).round(4).tolist())

    def contrast(self, vectors: NDArray[np.float32], *, by_length: bool) -> str | None:
        """Say how `(n, d)` vectors are unlike these, or return None if they are alike.

        Lengths count only if `by_length` is set, as they do not matter to a fit on the sphere.
        """
        other, concentration = self.of(vectors), float(np.linalg.norm(self.direction))
        if by_length and not 1 / _MOST_LENGTH_RATIO <= other.length / self.length <= _MOST_LENGTH_RATIO:
            return f"their typical length is {other.length:.3g}, and that of the training vectors {self.length:.3g}"
        along = float(np.dot(other.direction, self.direction)) / (concentration or 1)
        if concentration >= _LEAST_CONCENTRATION and along < _LEAST_SHARE_OF_CONCENTRATION * concentration:
            return (
                f"their mean cosine with the training vectors' mean is {along:.2f}, and those have {concentration:.2f}"
            )
        return None
