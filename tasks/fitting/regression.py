"""The weighted ridge regression behind `gls_pair`.

An image's tangent vector `t`, in orthonormal coordinates, is modelled as `t ~ b_a + b_o`: the sum of an effect of its
attribute and an effect of its object.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tasks.fitting.primitives import Primitives
from tasks.matrices import blocks_of, multiply

RIDGE = 0.1  # the penalty, on a scale where the average seen pair has a total weight of 1


@dataclass(frozen=True)
class Regression:
    """The fitted effects, and the eigendecomposition of the residuals' weighted covariance.

    Attributes:
        attrs: `(A, d)` the attributes' effects. A concept with no training image has a zero effect.
        objs: `(O, d)` the objects' effects.
        variances: `(d,)` the eigenvalues.
        axes: `(d, d)` the eigenvectors, as columns.
        dimension: The dimension of the manifold.
        freedom: The degrees of freedom: the effective number of images under the weights, minus the number of effects.
    """

    attrs: Tensor
    objs: Tensor
    variances: Tensor
    axes: Tensor
    dimension: int
    freedom: float

    @classmethod
    def fit(cls, primitives: Primitives) -> Self:
        """Fit the regression on the points and weights of `primitives`."""
        geometry, base = primitives.geometry, primitives.base
        attrs, objs = primitives.shape
        sums, masses = primitives.pair_sums
        seen, weights = primitives.seen_pairs, primitives.weights
        sums, scale = geometry.coordinates(base, sums), len(seen) / masses.sum()

        def unknowns(pairs: Tensor) -> tuple[Tensor, Tensor]:
            """Return the rows of each pair's two effects in the linear system, where attributes come first."""
            return primitives.shape.attr_of(pairs), attrs + primitives.shape.obj_of(pairs)

        gram, moments = sums.new_zeros(attrs + objs, attrs + objs), sums.new_zeros(attrs + objs, sums.shape[1])
        for row in unknowns(seen):
            moments.index_add_(0, row, sums * scale)
            for column in unknowns(seen):
                gram.index_put_((row, column), masses * scale, accumulate=True)
        gram.diagonal().add_(RIDGE)
        effects = torch.linalg.solve(gram, moments)

        covariance = sums.new_zeros(sums.shape[1], sums.shape[1])
        for rows in blocks_of(primitives.points):
            attr, obj = unknowns(primitives.pairs[rows])
            residuals = geometry.log_coordinates(base, primitives.points[rows]) - effects[attr] - effects[obj]
            residuals *= weights[rows, None].sqrt()
            covariance += multiply(residuals.T, residuals)
        variances, axes = torch.linalg.eigh(covariance / weights.sum())
        fitted = int(primitives.present("attr").sum() + primitives.present("obj").sum())
        freedom = float(weights.sum() ** 2 / weights.square().sum()) - fitted
        return cls(effects[:attrs], effects[attrs:], variances.clamp_min(0), axes, geometry.dimension(base), freedom)

    def precision_times(self, vectors: Tensor, shrinkage: float) -> Tensor:
        """Multiply `(m, d)` vectors by the precision matrix, which is the inverse of the shrunk covariance.

        If all residuals are zero, the covariance is taken to be isotropic.
        """
        average = float(self.variances.sum()) / self.dimension or 1.0
        return vectors @ self.axes / ((1 - shrinkage) * self.variances + shrinkage * average) @ self.axes.T

    def oracle_shrinkage(self) -> float:
        """Return the oracle approximating shrinkage of Chen, Wiesel, Eldar and Hero (2010), for large dimensions."""
        total, squares = float(self.variances.sum()), float(self.variances.square().sum())
        spread = (max(self.freedom, 0) + 1) * (squares - total**2 / self.dimension)
        return min((squares + total**2) / spread, 1.0) if spread > 0 else 1.0
