"""The interface of a method, and the code that methods share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor

from tasks.fitting.training_set import TrainingSet
from tasks.geometry.base import Geometry
from tasks.matrices import blocks_of, multiply
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.scorer import Scorer, score_dtype
from tasks.scoring.summary import Summary


@dataclass(frozen=True)
class Method(ABC):
    """A fitted method.

    A subclass has a class method `fit(data, **settings)`, which takes a `TrainingSet` and the keyword arguments that
    its entry in `tasks.study.methods` names. A fitted file stores the fields that hold tensors, so any other field
    needs a default. Users' saved files depend on those fields' names.
    """

    geometry: Geometry

    @classmethod
    def fallback_settings(cls, data: TrainingSet) -> dict[str, float]:
        """Return the hyperparameters to use without a `val` split, unless folds show that others are better.

        A hyperparameter that is left out takes the middle one of its candidate values.
        """
        return {}

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors that a fitted file stores, by their names there."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @classmethod
    def from_tensors(cls, geometry: Geometry, native: Geometry, tensors: Mapping[str, Any]) -> Self:
        """Rebuild the method from its `tensors`. `geometry` is that of the points, and `native` is the model's own."""
        return cls(geometry, **{field.name: tensors[field.name] for field in fields(cls) if field.name in tensors})

    @abstractmethod
    def scorer(self, points: Tensor) -> Scorer:
        """Return a `Scorer` that scores `(n, d)` points against every pair."""

    @classmethod
    def summarise_trials(
        cls, trials: Sequence[Self], points: Tensor, true_pairs: Tensor, seen: Tensor, candidates: Tensor, *, k: int
    ) -> list[Summary]:
        """Return `Scorer.summarise`, with no softmax, for fits of one cell that differ only in hyperparameters."""
        return [trial.scorer(points).summarise(true_pairs, seen, candidates, k=k, softmax=False) for trial in trials]

    def object_scores(self, points: Tensor) -> Tensor:
        """Return `(n, O)` scores of the objects alone. A method needs this if its entry has `scores_objects`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Additive(Method):
    """A method that scores a pair as the sum of its attribute's score and its object's score."""

    @abstractmethod
    def concept_scores(self, points: Tensor) -> Sequence[Tensor]:
        """Return the `(n, A)` attribute scores and the `(n, O)` object scores of `(n, d)` points."""

    def scorer(self, points: Tensor) -> Scorer:
        return AdditiveScorer(*self.concept_scores(points))

    def object_scores(self, points: Tensor) -> Tensor:
        return self.concept_scores(points)[1]


def products(points: Tensor, query: Callable[[Tensor], Tensor], *keys: Tensor) -> tuple[Tensor, ...]:
    """Return, for each `(m, d)` tensor of `keys`, the `(n, m)` float64 dot products with `query(points)`.

    The mean of all keys is multiplied in float64. Each key's offset from that mean is multiplied in float32, unless
    `score_dtype` finds the terms too large for it.
    """
    stacked = torch.cat(keys)
    rest = stacked - (common := stacked.mean(dim=0))
    scores, longest = points.new_empty(len(points), len(stacked)), rest.norm(dim=1).max()
    for rows in blocks_of(points):
        queries = query(points[rows])
        dtype = score_dtype(queries.norm(dim=1).max() * longest)
        torch.add(multiply(queries.to(dtype), rest.to(dtype).T), (queries @ common)[:, None], out=scores[rows])
    return scores.split([len(part) for part in keys], dim=1)
