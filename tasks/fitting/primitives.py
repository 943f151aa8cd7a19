"""Fitting a vector for each attribute and each object: the primitives, and the effects of a regression.

A pair's number is `attr * O + obj`, where `O` is the number of objects. A concept with no training image has no
primitive: its row holds a placeholder, and `Primitives.present` tells which rows are real.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from tasks.datasets.labels import Concept, PairGrid
from tasks.geometry.base import Geometry, unit
from tasks.geometry.mean import frechet_mean, group_means
from tasks.matrices import blocks_of, multiply

RIDGE = 0.1  # the regression's penalty, on a scale where the average seen pair has a total weight of 1


@dataclass
class Primitives:
    """The primitives of weighted training points. Each kind is computed when it is first asked for.

    Attributes:
        geometry: The space of the points.
        points: `(n, d)` training points.
        pairs: `(n,)` their pair numbers.
        weights: `(n,)` their weights.
        shape: How many attributes and objects there are, in all splits.
        weighted_base: Whether the base point is the weighted mean of the points, rather than their plain mean.
    """

    geometry: Geometry
    points: Tensor
    pairs: Tensor
    weights: Tensor
    shape: PairGrid
    weighted_base: bool = True
    _intrinsic: dict[Concept, Tensor] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def base(self) -> Tensor:
        """The `(d,)` base point: the Fréchet mean of the points, at which all tangent vectors are taken."""
        return frechet_mean(self.geometry, self.points, self.weights if self.weighted_base else None)

    @cached_property
    def seen_pairs(self) -> Tensor:
        """The `(seen,)` numbers of the pairs that have a training image, in ascending order."""
        return self.pairs.unique()

    def concepts(self, kind: Concept, pairs: Tensor) -> Tensor:
        """Return the attribute number or the object number, according to `kind`, of each of `pairs`."""
        return self.shape.attr_of(pairs) if kind == "attr" else self.shape.obj_of(pairs)

    def present(self, kind: Concept) -> Tensor:
        """Return a `(concepts,)` mask of the attributes or objects that have a training image."""
        return self.counts(kind) > 0

    def coordinates(self, kind: Concept) -> Tensor:
        """Return the tangent primitives in orthonormal coordinates, with one row per concept."""
        return self.geometry.coordinates(self.base, self.tangent(kind))

    def mean_tangent(self) -> Tensor:
        """Return the `(d,)` weighted mean of all tangent vectors. It is zero if the base point is weighted."""
        sums, masses = self.pair_sums
        return sums.sum(dim=0) / masses.sum()

    def tangent(self, kind: Concept) -> Tensor:
        """Return the `(concepts, d)` tangent primitives.

        A concept's tangent primitive is the weighted mean tangent vector of its images, minus that of all images.
        """
        sums, masses = self.pair_sums
        concepts, present = self.concepts(kind, self.seen_pairs), self.present(kind)
        means = sums.new_zeros(len(present), sums.shape[1]).index_add_(0, concepts, sums)
        means /= torch.bincount(concepts, masses, minlength=len(present))[:, None]
        vectors = means - self.mean_tangent()
        # If every image has a concept, its primitive is zero. Rounding error must not give it a direction.
        real = present & (vectors.norm(dim=1) > self.geometry.rounding(self.base)) & (present.sum() > 1)
        return torch.where(real[:, None], vectors, 0.0)

    def intrinsic(self, kind: Concept) -> Tensor:
        """Return the `(concepts, d)` intrinsic primitives: the weighted Fréchet mean of each concept's images."""
        if kind not in self._intrinsic:
            concepts, count = self.concepts(kind, self.pairs), len(self.counts(kind))
            self._intrinsic[kind] = group_means(self.geometry, self.points, self.weights, concepts, count)
        return self._intrinsic[kind]

    def counts(self, kind: Concept) -> Tensor:
        """Return the `(concepts,)` number of training points of each attribute or object."""
        attrs, objs = self.shape
        return torch.bincount(self.concepts(kind, self.pairs), minlength=objs if kind == "obj" else attrs)

    @cached_property
    def pair_sums(self) -> tuple[Tensor, Tensor]:
        """The `(seen, d)` weighted sum of each seen pair's tangent vectors, and the `(seen,)` sum of its weights."""
        groups = torch.searchsorted(self.seen_pairs, self.pairs)
        sums = self.points.new_zeros(len(self.seen_pairs), self.points.shape[1])
        for rows in blocks_of(self.points):
            tangents = self.geometry.log(self.base, self.points[rows])
            sums.index_add_(0, groups[rows], tangents.mul_(self.weights[rows, None]))
        return sums, torch.bincount(groups, self.weights)


def feasibility(primitives: Primitives, seen: Tensor) -> Tensor:
    """Return the `(A, O)` feasibility of every pair, from -1 to 1. It is meaningful only for unseen pairs.

    The feasibility of `(a, o)` is the mean of two cosines between tangent primitives: the highest between `o` and any
    object seen with `a`, and the highest between `a` and any attribute seen with `o`. If there is no such object or
    attribute, that cosine is -1. The `(A, O)` mask `seen` marks the pairs that have a training image.
    """

    def highest(kind: Concept, marks: Tensor) -> Tensor:
        """Return, for each row of `marks`, every concept's highest cosine with the concepts that the row marks."""
        directions = unit(primitives.coordinates(kind))
        cosines, maxima = directions @ directions.T, directions.new_full(marks.shape, -1)
        for row, marked in zip(maxima, marks.nonzero()[:, 1].split(marks.sum(dim=1).tolist()), strict=True):
            if len(marked):
                torch.amax(cosines.index_select(0, marked), dim=0, out=row)
        return maxima

    mean = (highest("obj", seen) + highest("attr", seen.T).T) / 2
    return mean.round(decimals=10)  # two pairs often share both cosines, and must tie despite rounding error


@dataclass(frozen=True)
class Regression:
    """The weighted ridge regression behind `gls_pair`, with the eigendecomposition of its residuals' covariance.

    An image's tangent vector `t`, in orthonormal coordinates, is modelled as `t ~ b_a + b_o`: the sum of an effect of
    its attribute and an effect of its object.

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
