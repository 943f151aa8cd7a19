"""The three spaces. Their points are compared by cosine, by dot product and by Lorentz product."""

import math

import torch
from torch import Tensor

from tasks.geometry.base import EPSILON, Geometry, along, geoopt, unit


class Euclidean(Geometry):
    """Flat space, where embeddings are used as they are: `Log_base(x) = x - base` and `Exp_base(v) = base + v`."""

    curved = False

    def __init__(self) -> None:
        self.manifold = geoopt.Euclidean(ndim=1)

    def dimension(self, point: Tensor) -> int:
        return point.shape[-1]

    def log_coefficients(self, base: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        ones = points.new_ones(points.shape[:-1])
        return ones, -ones

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        return self.manifold.dist(first, second)

    def as_query(self, points: Tensor) -> Tensor:
        return unit(points)

    def as_key(self, points: Tensor) -> Tensor:
        return unit(points)

    def key_coefficients(self, base: Tensor, lengths: Tensor, along_base: Tensor) -> tuple[Tensor, Tensor]:
        size = base @ base + lengths**2
        squared = size + 2 * along_base  # |base + v|^2
        # Where v cancels the base point, what is left is rounding error and has no direction: its cosine is 0.
        inverse = torch.where(squared > 64 * EPSILON * size, squared.rsqrt(), 0.0)
        return inverse, inverse


class Spherical(Geometry):
    """The unit sphere, onto which embeddings are scaled.

    Log and distance are written out here, because geoopt's versions never return a length under 4e-4.
    """

    longest_tangent = math.pi - 1e-3

    def __init__(self) -> None:
        self.manifold = geoopt.Sphere()

    def log_coefficients(self, base: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        # The upper bound guards against rounding error. The lower bound keeps Log finite at the antipode, where its
        # direction is undefined.
        cosine = along(points, base).clamp(-1 + 1e-12, 1)
        ratio = 1 / torch.sinc(cosine.acos() / math.pi)  # angle / sin(angle)
        return ratio, -ratio * cosine

    def exp(self, base: Tensor, tangents: Tensor) -> Tensor:
        return self.manifold.projx(super().exp(base, tangents))

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        return 2 * torch.atan2((first - second).norm(dim=-1), (first + second).norm(dim=-1))

    def key_coefficients(self, base: Tensor, lengths: Tensor, along_base: Tensor) -> tuple[Tensor, Tensor]:
        return lengths.cos(), torch.sinc(lengths / math.pi)


def _sinh_ratio(values: Tensor) -> Tensor:
    """Return `sinh(x) / x` for `x >= 0`, with the limit 1 at 0."""
    values = values.clamp_min(1e-100)
    return values.sinh() / values


class Hyperbolic(Geometry):
    """Hyperbolic space in the Lorentz model.

    The curvature is `-c`, where `c > 0` is the parameter `curvature`. Points satisfy `<x, x> = -1/c` and have the time
    coordinate first, as in geoopt. Encoders emit, and files store, only the space coordinates.

    Log, Exp and distance are written out here, because geoopt's versions round every length under 1e-4 up to 1e-4.
    """

    def __init__(self, curvature: float = 1.0) -> None:
        self.curvature = curvature
        self._root = math.sqrt(curvature)
        self.manifold = geoopt.Lorentz(k=torch.tensor(1 / curvature, dtype=torch.float64))

    def from_stored(self, vectors: Tensor) -> Tensor:
        # geoopt's projection gives the same points, but it needs padded vectors and so copies them more often.
        times = (vectors.norm(dim=-1, keepdim=True) ** 2 + 1 / self.curvature).sqrt()
        return torch.cat([times, vectors], dim=-1)

    def from_foreign(self, vectors: Tensor, *, scale: float) -> Tensor:
        return self.exp_origin(vectors / scale)

    def exp_origin(self, coordinates: Tensor) -> Tensor:
        """Return Exp at the origin, for tangent vectors given by their space coordinates."""
        return self.from_stored(_sinh_ratio(self._root * coordinates.norm(dim=-1, keepdim=True)) * coordinates)

    def project_mean(self, mean: Tensor) -> Tensor:
        # A convex combination lies above the hyperboloid; the clamp only guards against rounding error.
        height = (-self.curvature * self.manifold.inner(mean, mean, keepdim=True)).clamp_min(1)
        return self.manifold.projx(mean / height.sqrt())

    def rounding(self, points: Tensor) -> Tensor:
        # A Lorentz product subtracts two numbers of about a point's squared length, so its error grows with that.
        return 16 * EPSILON * self._root * torch.linalg.vecdot(points, points)

    def log_coefficients(self, base: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        cosh = (-self.curvature * along(points, self.as_query(base))).clamp_min(1)  # rounding can take it below 1
        ratio = 1 / _sinh_ratio(cosh.acosh())
        return ratio, -ratio * cosh

    def exp(self, base: Tensor, tangents: Tensor) -> Tensor:
        angle = self._root * self.coordinates(base, tangents).norm(dim=-1, keepdim=True)
        return self.manifold.projx(angle.cosh() * base + _sinh_ratio(angle) * tangents)

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        difference = first - second
        chord = self.manifold.inner(first, difference).clamp_min(0).sqrt()
        near = 2 * torch.asinh(self._root * chord / 2)
        # The chord formula is accurate for close points, and the Lorentz product for distant ones.
        cosh = -self.curvature * self.manifold.inner(first, first, second)
        return torch.where(cosh < 2, near, cosh.clamp_min(1).acosh()) / self._root

    def coordinates(self, base: Tensor, tangents: Tensor) -> Tensor:
        """Return the space coordinates of `tangents` after the Lorentz boost that takes `base` to the origin."""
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
