"""The Lorentz model of hyperbolic space, compared by the Lorentz product.

The curvature is `-c`, with `c > 0`. Points satisfy `<x, x> = -1/c` and have time first, as in geoopt. Encoders
emit, and files store, the space coordinates alone.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from tasks.geometry.base import EPSILON, Geometry, geoopt


def _sinh_ratio(values: Tensor) -> Tensor:
    """`sinh(x) / x`, which is 1 at 0."""
    values = values.clamp_min(1e-100)
    return values.sinh() / values


class Hyperbolic(Geometry):
    """Log, Exp and distance are closed forms, because geoopt's take every length under 1e-4 for 1e-4."""

    def __init__(self, curvature: float = 1.0) -> None:
        self.curvature = curvature
        self._root = math.sqrt(curvature)
        self.manifold = geoopt.Lorentz(k=torch.tensor(1 / curvature, dtype=torch.float64))

    def from_stored(self, vectors: Tensor) -> Tensor:
        return self.manifold.projx(pad(vectors, (1, 0)))

    def from_foreign(self, vectors: Tensor, *, scale: float) -> Tensor:
        return self.exp_origin(vectors / scale)

    def exp_origin(self, coordinates: Tensor) -> Tensor:
        """Exp at the origin, of tangent vectors given by their space coordinates."""
        return self.from_stored(_sinh_ratio(self._root * coordinates.norm(dim=-1, keepdim=True)) * coordinates)

    def project_mean(self, mean: Tensor) -> Tensor:
        # A convex combination lies above the hyperboloid; the bound only undoes rounding.
        height = (-self.curvature * self.manifold.inner(mean, mean, keepdim=True)).clamp_min(1)
        return self.manifold.projx(mean / height.sqrt())

    def rounding(self, point: Tensor) -> float:
        # A Lorentz product is a difference of two numbers of this size.
        return 16 * EPSILON * self._root * float(point @ point)

    def log_coefficients(self, base: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        cosh = (-self.curvature * (points @ self.as_query(base))).clamp_min(1)  # the bound undoes rounding
        ratio = 1 / _sinh_ratio(cosh.acosh())
        return ratio, -ratio * cosh

    def exp(self, base: Tensor, tangents: Tensor) -> Tensor:
        angle = self._root * self.coordinates(base, tangents).norm(dim=-1, keepdim=True)
        return self.manifold.projx(angle.cosh() * base + _sinh_ratio(angle) * tangents)

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        difference = first - second
        chord = self.manifold.inner(first, difference).clamp_min(0).sqrt()
        near = 2 * torch.asinh(self._root * chord / 2)
        # The chord is exact for close points, and the product for distant ones.
        cosh = -self.curvature * self.manifold.inner(first, first, second)
        return torch.where(cosh < 2, near, cosh.clamp_min(1).acosh()) / self._root

    def coordinates(self, base: Tensor, tangents: Tensor) -> Tensor:
        """The space coordinates, after the boost that takes `base` to the origin."""
        return tangents[..., 1:] - tangents[..., :1] * (base[..., 1:] / (base[..., :1] + 1 / self._root))

    def exp_whitened(self, base: Tensor, coordinates: Tensor) -> Tensor:
        return self.exp_origin(coordinates)

    def radius(self, points: Tensor) -> Tensor:
        return torch.asinh(self._root * points[..., 1:].norm(dim=-1)) / self._root

    def as_query(self, points: Tensor) -> Tensor:
        return torch.cat([-points[..., :1], points[..., 1:]], dim=-1)

    def key_coefficients(self, base: Tensor, lengths: Tensor, along_base: Tensor) -> tuple[Tensor, Tensor]:
        angle = self._root * lengths
        return angle.cosh(), _sinh_ratio(angle)
