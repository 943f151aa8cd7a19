"""Spherical geometry: embeddings are scaled to length 1, and compared by dot product."""

import math

import torch
from torch import Tensor

from tasks.geometry.base import Geometry, along, geoopt


class Spherical(Geometry):
    """The unit sphere.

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
