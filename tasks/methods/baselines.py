"""The baselines: `linear_probe` and `ridge_probe`, with a linear model for each kind of concept, and `knn`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tasks.datasets.labels import Concept, PairGrid
from tasks.fitting.features import directions_from, fit_logistic
from tasks.fitting.training_set import TrainingSet
from tasks.matrices import multiply, row_blocks
from tasks.methods.base import Additive, products

_USUALLY_FOUND = 200  # one search for this many neighbours serves every usual value of `k`
_TIE_BREAK = 1e-4


@dataclass(frozen=True)
class _Linear(Additive):
    """Scores that are linear in a point.

    Attributes:
        centre: The `(d,)` point from which points are measured.
        attrs: The `(A, d)` coefficients of the attributes.
        attr_intercepts: Their `(A,)` intercepts.
        objs: The `(O, d)` coefficients of the objects.
        obj_intercepts: Their `(O,)` intercepts.
    """

    centre: Tensor
    attrs: Tensor
    attr_intercepts: Tensor
    objs: Tensor
    obj_intercepts: Tensor

    @classmethod
    def _of(cls, data: TrainingSet, solve: Callable[[Concept], tuple[Tensor, Tensor]]) -> Self:
        """Build the method from `solve`, which returns coefficients and intercepts for the standardised features."""
        (attrs, attr_intercepts), (objs, obj_intercepts) = solve("attr"), solve("obj")
        centre, scale = data.features.centre, data.features.scale
        return cls(data.geometry, centre, attrs / scale, attr_intercepts, objs / scale, obj_intercepts)

    def concept_scores(self, points: Tensor) -> tuple[Tensor, ...]:
        attrs, objs = products(points, lambda block: block - self.centre, self.attrs, self.objs)
        return attrs + self.attr_intercepts, objs + self.obj_intercepts


class LinearProbe(_Linear):
    """Scores a concept by its log-probability under a weighted multinomial logistic regression."""

    @classmethod
    def fit(cls, data: TrainingSet, *, linear_penalty: float) -> Self:
        return cls._of(data, lambda kind: fit_logistic(data.features, kind, linear_penalty))

    @classmethod
    def fallback_settings(cls, data: TrainingSet) -> dict[str, float]:
        return {"linear_penalty": 1e-4}

    def concept_scores(self, points: Tensor) -> tuple[Tensor, ...]:
        return tuple(logits.log_softmax(dim=1) for logits in super().concept_scores(points))


class RidgeProbe(_Linear):
    """Scores a concept by the output of a weighted ridge regression on one-hot labels."""

    @classmethod
    def fit(cls, data: TrainingSet, *, ridge_penalty: float) -> Self:
        """Fit with a penalty of `ridge_penalty` times the mean eigenvalue of the features' weighted covariance."""
        variances, axes = data.features.spectrum
        penalised = variances + ridge_penalty * (float(variances.mean()) or 1.0)

        def solve(kind: Concept) -> tuple[Tensor, Tensor]:
            shares, sums = data.features.class_moments(kind)
            return sums @ axes / penalised @ axes.T, shares

        return cls._of(data, solve)


@dataclass(frozen=True)
class NearestNeighbours(Additive):
    """Scores a concept by the log of its share of the vote of the `k` training images with the highest cosines.

    Cosines are taken around the training mean. A neighbour's vote is its cosine, if that is positive, times its weight.
    Most concepts get no vote, and their order would then depend on how their names are spelled. So a tiny multiple of
    the cosine to the concept's mean is added.

    Attributes:
        mean: The `(d,)` mean of the training points.
        directions: The `(n, d)` unit vectors from the mean to the training points.
        pairs: Their `(n,)` pair numbers.
        weights: Their `(n,)` weights.
        attrs: The `(A, d)` unit vectors from the mean to each attribute's weighted mean.
        objs: The `(O, d)` unit vectors from the mean to each object's weighted mean.
        k: How many neighbours vote.
        smoothing: What is added to each share before the log: one average vote, as in Laplace's rule. Fitted files
            before version 5 have none, and score a concept by the share itself.
        searches: The latest search for neighbours, which fits with other values of `k` share.
    """

    mean: Tensor
    directions: Tensor
    pairs: Tensor
    weights: Tensor
    attrs: Tensor
    objs: Tensor
    k: Tensor
    smoothing: Tensor | None = None
    searches: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def fit(cls, data: TrainingSet, *, knn_k: int) -> Self:
        features, pairs = data.features, data.primitives.pairs
        offset = (features.centre - features.mean) / features.scale
        moments = features.class_moments("attr"), features.class_moments("obj")
        attrs, objs = (normalize(sums + shares[:, None] * offset, dim=1).float() for shares, sums in moments)
        k = pairs.new_tensor(min(knn_k, len(pairs)))
        neighbours = features.directions, pairs, features.shares
        return cls(data.geometry, features.mean, *neighbours, attrs, objs, k, 1 / k.double(), features.searches)

    @classmethod
    def fallback_settings(cls, data: TrainingSet) -> dict[str, float]:
        return {"knn_k": 10}

    def concept_scores(self, points: Tensor) -> tuple[Tensor, ...]:
        queries = directions_from(self.mean, points)
        cosines, rows = self._nearest(points, queries)
        votes = normalize(cosines.clamp_min(0) * self.weights[rows], p=1, dim=1, eps=1e-300)
        voted = PairGrid(len(self.attrs), len(self.objs)).split(self.pairs[rows])
        scores = []
        for means, concepts in zip((self.attrs, self.objs), voted, strict=True):
            shares = votes.new_zeros(len(points), len(means)).scatter_add_(1, concepts, votes)
            if self.smoothing is not None:
                shares.add_(self.smoothing).log_()
            scores.append(shares.add_(multiply(queries, means.T), alpha=_TIE_BREAK))
        return tuple(scores)

    def _nearest(self, points: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `(n, k)` cosines and rows of the nearest training images, given the points' unit `queries`."""
        k, searches = int(self.k), self.searches
        if searches.get("points") is not points or searches["rows"].shape[1] < k:
            count = min(max(k, _USUALLY_FOUND), len(self.directions))
            # Blocks are taller than usual, as each one reads every training image.
            blocks = row_blocks(len(queries), len(self.directions) // 16, queries.device)
            found = [multiply(queries[rows], self.directions.T).topk(count, dim=1) for rows in blocks]
            cosines, rows = map(torch.cat, zip(*found, strict=True))
            searches.update(points=points, cosines=cosines, rows=rows)
        return searches["cosines"][:, :k], searches["rows"][:, :k]
