"""Comparing embeddings: which are the same, whether they all are, and whether two sets could be of one model."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# These are fractions of the vectors' length. With a trained encoder, the spread exceeds 0.3.
_LEAST_SPREAD = 0.01
_ROUNDING, _MOST_TOLERANCE = 1e-5, 0.01  # float16 moves a vector by 0.0002, and bfloat16 by 0.002
_LEAST_WIDTH = 8  # with fewer dimensions, different images have nearly the same direction by chance
_SAMPLE, _PROJECTIONS, _NEIGHBOURS = 4096, 8, 4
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
        sample = _sample(vectors)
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


def linked_rows(count: int, rows: NDArray[np.int64], others: NDArray[np.int64]) -> NDArray[np.int64]:
    """Link `rows[i]` with `others[i]`, and return for each of `count` rows the first that links lead to from it."""
    if (rows == others).all():
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    _, components = connected_components(coo_array((np.ones(len(rows)), (rows, others)), shape=(count, count)))
    return np.unique(components, return_index=True)[1][components]


def is_collapsed(vectors: NDArray[np.float32]) -> bool:
    """Return whether `(n, d)` vectors are all nearly equal, as those of blank images or of a broken model are."""
    return _spread(_sample(vectors)) < _LEAST_SPREAD


def equal_vectors(vectors: NDArray[np.float32]) -> NDArray[np.int64]:
    """Return for each of `(n, d)` vectors the first that is the same but for rounding and, if they are wide, scale.

    Directions count as the same if they differ by a small part of their spread. That part is 3%, and less below 30
    dimensions, where different images come closer by chance.
    """
    from scipy.spatial import KDTree

    (count, width), sample = vectors.shape, _sample(vectors)
    scales = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))[:, None]
    spread = _spread(sample / np.linalg.norm(sample, axis=1, keepdims=True))
    tolerance = np.clip(spread * min(width, 30) / 1000, _ROUNDING, _MOST_TOLERANCE)
    if width < _LEAST_WIDTH:
        scales[:], tolerance = np.median(scales), _ROUNDING
    # A projection on a random direction keeps a difference's size, on average. So a few of them find the candidates.
    along = vectors @ np.random.default_rng(0).standard_normal((width, _PROJECTIONS), np.float32) / scales
    reach = 2 * np.sqrt(_PROJECTIONS) * tolerance
    _, nearest = KDTree(along, balanced_tree=False).query(along, _NEIGHBOURS, distance_upper_bound=reach)
    rows, places = np.nonzero((nearest < count) & (nearest != np.arange(count)[:, None]))
    others = nearest[rows, places]
    gaps = (np.linalg.norm(vectors[a] / scales[a] - vectors[b] / scales[b]) for a, b in zip(rows, others, strict=True))
    is_equal = np.fromiter(gaps, float) <= tolerance
    return linked_rows(count, rows[is_equal], others[is_equal])


def _sample(vectors: NDArray[np.float32]) -> NDArray[np.float64]:
    return vectors[:: max(len(vectors) // _SAMPLE, 1)].astype(np.float64)


def _spread(vectors: NDArray[np.float64]) -> float:
    """Return the vectors' typical distance from their mean, as a fraction of their length."""
    return float(np.linalg.norm(vectors - vectors.mean(axis=0)) / np.linalg.norm(vectors))
