"""Whitening in the tangent space at the training images' mean."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tasks.blocks import blocks_of
from tasks.errors import NumericalError
from tasks.geometry.base import Geometry
from tasks.geometry.mean import TOLERANCE, frechet_mean
from tasks.matrices import multiply

# The lower bound on eigenvalues, as a fraction of their average. It keeps directions without variance from blowing up.
EIGENVALUE_FLOOR = 1e-4


@dataclass(frozen=True)
class Whitening:
    """The map `x -> Exp(matrix Log_mean(x))`, with a symmetric matrix."""

    geometry: Geometry
    mean: Tensor
    matrix: Tensor

    @classmethod
    def fit(cls, geometry: Geometry, points: Tensor, *, shrinkage: float, strength: float) -> Self:
        """Fit the whitening on `(n, d)` training points, without weights.

        Args:
            geometry: The space of the points.
            points: The training points.
            shrinkage: The fraction by which each eigenvalue of the covariance moves towards the average eigenvalue.
            strength: How fully to whiten. The matrix is the shrunk covariance to the power `-strength / 2`.

        Raises:
            NumericalError: If all the points are equal.
        """
        mean = frechet_mean(geometry, points)
        width = geometry.coordinates(mean, mean).shape[-1]
        covariance = points.new_zeros(width, width)
        for rows in blocks_of(points):
            tangents = geometry.log_coordinates(mean, points[rows])
            covariance += multiply(tangents.T, tangents)
        covariance /= max(len(points) - 1, 1)
        total = float(covariance.trace())
        if total**0.5 <= float(geometry.rounding(mean)) + (TOLERANCE if geometry.curved else 0):
            raise NumericalError("whitening needs at least two training images with different embeddings")

        average = total / geometry.dimension(mean)
        variances, axes = torch.linalg.eigh(covariance)
        shrunk = ((1 - shrinkage) * variances + shrinkage * average).clamp_min(EIGENVALUE_FLOOR * average)
        gains = shrunk ** (-strength / 2)
        if geometry.curved:
            gains *= (total / (gains**2 @ variances)).sqrt()  # keeps the training RMS length
        return cls(geometry, mean, (axes * gains) @ axes.T)

    def apply_(self, points: Tensor) -> Tensor:
        """Whiten `(n, d)` points in place, and return them."""
        geometry = self.geometry
        for rows in blocks_of(points):
            tangents = multiply(geometry.log_coordinates(self.mean, points[rows]), self.matrix)
            tangents *= (geometry.longest_tangent / tangents.norm(dim=-1, keepdim=True)).clamp_max(1)
            points[rows] = geometry.exp_whitened(self.mean, tangents)
        return points
