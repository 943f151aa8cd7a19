"""The baseline `knn`: a vote among the training images that are most similar to an image."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tasks.blocks import row_blocks
from tasks.fitting.features import directions_from
from tasks.fitting.training_set import TrainingSet
from tasks.matrices import multiply
from tasks.methods.base import Additive, saved_as
from tasks.pairs import PairGrid

_USUALLY_FOUND = 100  # one search for this many neighbours serves every usual value of `k`
_TIE_BREAK = 1e-4


@dataclass(frozen=True)
class NearestNeighbours(Additive):
    """Scores a concept by its share of the vote of the `k` training images with the highest cosines.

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
        searches: The latest search for neighbours, which fits with other values of `k` share.
    """

    mean: Tensor = saved_as("mean")
    directions: Tensor = saved_as("directions")
    pairs: Tensor = saved_as("pairs")
    weights: Tensor = saved_as("weights")
    attrs: Tensor = saved_as("attrs")
    objs: Tensor = saved_as("objs")
    k: Tensor = saved_as("k")
    searches: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def fit(cls, data: TrainingSet, *, knn_k: int) -> Self:
        features, pairs = data.features, data.primitives.pairs
        offset = (features.centre - features.mean) / features.scale
        moments = features.class_moments("attr"), features.class_moments("obj")
        attrs, objs = (normalize(sums + shares[:, None] * offset, dim=1).float() for shares, sums in moments)
        k = pairs.new_tensor(min(knn_k, len(pairs)))
        directions = features.directions
        return cls(data.geometry, features.mean, directions, pairs, features.shares, attrs, objs, k, features.searches)

    def concept_scores(self, points: Tensor) -> tuple[Tensor, ...]:
        queries = directions_from(self.mean, points)
        cosines, rows = self._nearest(points, queries)
        votes = normalize(cosines.clamp_min(0) * self.weights[rows], p=1, dim=1, eps=1e-300)
        voted = PairGrid(len(self.attrs), len(self.objs)).split(self.pairs[rows])
        return tuple(
            (_TIE_BREAK * multiply(queries, means.T).double()).scatter_add_(1, concepts, votes)
            for means, concepts in zip((self.attrs, self.objs), voted, strict=True)
        )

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
