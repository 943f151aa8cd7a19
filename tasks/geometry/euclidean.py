"""Euclidean geometry: embeddings are used as they are, and compared by cosine."""

import torch
from torch import Tensor

from tasks.geometry.base import EPSILON, Geometry, geoopt, unit


class Euclidean(Geometry):
    """Flat space, in which `Log_base(x) = x - base` and `Exp_base(v) = base + v`."""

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
