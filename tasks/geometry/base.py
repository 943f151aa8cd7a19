"""The interface that every method is written against.

Points and tangent vectors are float64, in ambient coordinates along the last axis. The base point comes first,
and leading axes broadcast.

All three spaces have constant curvature, so Log and Exp are combinations of their two arguments. Exposing the
coefficients is what lets means and pair scores avoid a full-width operation for each image or pair.
"""

import math
import warnings
from abc import ABC, abstractmethod

import torch
from torch import Tensor

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # geoopt compiles with torch.jit.script, which torch deprecates
    import geoopt

__all__ = ["EPSILON", "Geometry", "geoopt", "unit"]

EPSILON = torch.finfo(torch.float64).eps


def unit(vectors: Tensor) -> Tensor:
    """`vectors` at length 1. A zero vector stays zero, so its cosine with anything is 0."""
    return vectors / vectors.norm(dim=-1, keepdim=True).clamp_min(torch.finfo(vectors.dtype).tiny)


class Geometry(ABC):
    """A manifold, with the similarity that scores use.

    Attributes:
        manifold: geoopt's manifold. It projects, and maps tangent vectors wherever it does so exactly.
        curved: Whether lengths have a scale of their own, which whitening must keep.
        longest_tangent: The length beyond which Exp is no longer undone by Log.
    """

    manifold: geoopt.Manifold
    curved = True
    longest_tangent = math.inf

    def from_stored(self, vectors: Tensor) -> Tensor:
        """The points of an encoder whose own geometry this is."""
        return self.manifold.projx(vectors)

    def from_foreign(self, vectors: Tensor, *, scale: float) -> Tensor:
        """The points of an encoder of another geometry, whose training vectors have RMS length `scale`."""
        return self.from_stored(vectors)

    def dimension(self, point: Tensor) -> int:
        """The manifold's own dimension."""
        return point.shape[-1] - 1

    def project_mean(self, mean: Tensor) -> Tensor:
        """The point nearest to a convex combination of points."""
        return self.manifold.projx(mean)

    def rounding(self, point: Tensor) -> float:
        """The length below which a tangent vector at `point` is rounding error."""
        return 64 * EPSILON * float(point.norm())

    @abstractmethod
    def log_coefficients(self, base: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """`p` and `q`, one for each point `x`, with `Log_base(x) = p x + q base`. `base` is a single point."""

    def log(self, base: Tensor, points: Tensor) -> Tensor:
        """The tangent vectors at the single point `base` that lead to `points`."""
        of_points, of_base = self.log_coefficients(base, points)
        return torch.addcmul(of_points[..., None] * points, of_base[..., None], base)

    def exp(self, base: Tensor, tangents: Tensor) -> Tensor:
        """The points that `tangents` lead to."""
        return self.manifold.expmap(base, tangents)

    @abstractmethod
    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        """The geodesic distance, accurate down to zero."""

    def coordinates(self, base: Tensor, tangents: Tensor) -> Tensor:
        """`tangents` in coordinates whose plain dot product is the tangent inner product."""
        return tangents

    def log_coordinates(self, base: Tensor, points: Tensor) -> Tensor:
        """`log` in those coordinates."""
        return self.coordinates(base, self.log(base, points))

    def exp_whitened(self, base: Tensor, coordinates: Tensor) -> Tensor:
        """The points that whitening makes of tangent `coordinates` taken at `base`."""
        return self.exp(base, coordinates)

    def radius(self, points: Tensor) -> Tensor | None:
        """The distance from the origin, in a space where that measures how specific a concept is."""
        return None

    def as_query(self, points: Tensor) -> Tensor:
        """The left factor of the similarity, which is the dot product of a query and a key."""
        return points

    def as_key(self, points: Tensor) -> Tensor:
        """The right factor of the similarity."""
        return points

    def pairwise_similarity(self, first: Tensor, second: Tensor) -> Tensor:
        """`(n, d)` and `(m, d)` points give `(n, m)` similarities."""
        return self.as_query(first) @ self.as_key(second).T

    @abstractmethod
    def key_coefficients(self, base: Tensor, lengths: Tensor, along_base: Tensor) -> tuple[Tensor, Tensor]:
        """`alpha` and `beta` with `as_key(Exp_base(v)) = alpha base + beta v`.

        Args:
            base: A single point.
            lengths: The length of each tangent vector `v`.
            along_base: The plain dot product of each `v` with `base`.
        """
