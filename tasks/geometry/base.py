"""The interface of a geometry, which every method is written against.

Points and tangent vectors are float64, in ambient coordinates along the last axis. The base point is the first
argument, and leading axes broadcast. `Log_base(x)` is the tangent vector at `base` that leads to the point `x`, and
`Exp_base` is its inverse.

All three spaces have constant curvature, so Log and Exp are linear combinations of their two arguments. The interface
exposes the coefficients, so that means and pair scores need not build a `d`-wide vector for each image or pair.
"""

import math
import warnings
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from tasks.matrices import multiply

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # geoopt compiles with torch.jit.script, which torch deprecates
    import geoopt

__all__ = ["EPSILON", "Geometry", "along", "geoopt", "unit"]

EPSILON = torch.finfo(torch.float64).eps


def unit(vectors: Tensor) -> Tensor:
    """Scale `vectors` to length 1. A zero vector stays zero, so its cosine with anything is 0."""
    return vectors / vectors.norm(dim=-1, keepdim=True).clamp_min(torch.finfo(vectors.dtype).tiny)


def along(points: Tensor, direction: Tensor) -> Tensor:
    """Return the points' dot products with one direction, or with one of `(G, d)` for each group of `(G, m, d)`."""
    return points @ direction if direction.ndim == 1 else multiply(points, direction[:, :, None])[:, :, 0]


class Geometry(ABC):
    """A manifold, together with the similarity that is used for scoring.

    Attributes:
        manifold: The geoopt manifold. It is used for projection, and for the maps that geoopt computes exactly.
        curved: Whether the space is curved. Curvature gives lengths an absolute scale, which whitening must preserve.
        longest_tangent: The length of tangent vector beyond which Log does not invert Exp.
    """

    manifold: geoopt.Manifold
    curved = True
    longest_tangent = math.inf

    def from_stored(self, vectors: Tensor) -> Tensor:
        """Return the points for the stored vectors of an encoder that is native to this geometry."""
        return self.manifold.projx(vectors)

    def from_foreign(self, vectors: Tensor, *, scale: float) -> Tensor:
        """Return the points for the vectors of an encoder that is native to another geometry.

        `scale` is the RMS length of that encoder's training vectors.
        """
        return self.from_stored(vectors)

    def dimension(self, point: Tensor) -> int:
        """Return the intrinsic dimension of the manifold that `point` lies on."""
        return point.shape[-1] - 1

    def project_mean(self, mean: Tensor) -> Tensor:
        """Project a convex combination of points onto the manifold."""
        return self.manifold.projx(mean)

    def rounding(self, points: Tensor) -> Tensor:
        """Return the length below which a tangent vector at each of the `points` is only rounding error."""
        return 64 * EPSILON * points.norm(dim=-1)

    @abstractmethod
    def log_coefficients(self, base: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return `p` and `q` for each point `x`, such that `Log_base(x) = p x + q base`.

        `base` is a single point, or `(G, d)` with one for each group of `(G, m, d)` points.
        """

    def log(self, base: Tensor, points: Tensor) -> Tensor:
        """Return the tangent vectors at the single point `base` that lead to `points` (the logarithmic map)."""
        of_points, of_base = self.log_coefficients(base, points)
        return (of_points[..., None] * points).addcmul_(of_base[..., None], base)

    def exp(self, base: Tensor, tangents: Tensor) -> Tensor:
        """Return the points that `tangents` lead to from `base` (the exponential map)."""
        return self.manifold.expmap(base, tangents)

    @abstractmethod
    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the geodesic distance between points. It stays accurate for distances near zero."""

    def coordinates(self, base: Tensor, tangents: Tensor) -> Tensor:
        """Return `tangents` in orthonormal coordinates, whose plain dot product is the inner product at `base`."""
        return tangents

    def log_coordinates(self, base: Tensor, points: Tensor) -> Tensor:
        """Return `Log_base(points)` in the orthonormal coordinates of `coordinates`."""
        return self.coordinates(base, self.log(base, points))

    def exp_whitened(self, base: Tensor, coordinates: Tensor) -> Tensor:
        """Map whitened tangent `coordinates`, which were taken at `base`, back to points."""
        return self.exp(base, coordinates)

    def radius(self, points: Tensor) -> Tensor | None:
        """Return each point's distance from the origin, which measures how specific a concept is.

        Return None in a geometry where that distance has no such meaning.
        """
        return None

    def as_query(self, points: Tensor) -> Tensor:
        """Return `points` as queries. The similarity of `x` and `y` is `as_query(x) . as_key(y)`."""
        return points

    def as_key(self, points: Tensor) -> Tensor:
        """Return `points` as keys. The similarity of two points is the dot product of a query and a key."""
        return points

    def pairwise_similarity(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the `(n, m)` similarities between `(n, d)` points and `(m, d)` points."""
        return self.as_query(first) @ self.as_key(second).T

    @abstractmethod
    def key_coefficients(self, base: Tensor, lengths: Tensor, along_base: Tensor) -> tuple[Tensor, Tensor]:
        """Return `alpha` and `beta` such that `as_key(Exp_base(v)) = alpha base + beta v`.

        Args:
            base: A single point.
            lengths: The length of each tangent vector `v`.
            along_base: The plain dot product of each `v` with `base`.
        """
