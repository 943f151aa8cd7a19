"""The interface of a method, and the code that methods share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from tasks.blocks import blocks_of
from tasks.fitting.training_set import TrainingSet
from tasks.geometry.base import Geometry
from tasks.matrices import multiply
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.scorer import Scorer, score_dtype


def saved_as(name: str) -> Any:
    """Declare a tensor field that a fitted file stores under `name`. Users' saved files depend on that name."""
    return field(metadata={"saved_as": name})


@dataclass(frozen=True)
class Method(ABC):
    """A fitted method.

    A subclass has a class method `fit(data, **settings)`, which takes a `TrainingSet` and the keyword arguments that
    its entry in `tasks.study.methods` names. It can be saved if all its own fields are declared with `saved_as`. A
    field that only saves time has None for `saved_as` in its metadata, and is left out of the file.
    """

    geometry: Geometry

    @classmethod
    def fallback_settings(cls, data: TrainingSet) -> dict[str, float]:
        """Return the hyperparameters to use when validation data cannot choose them.

        A hyperparameter that is left out takes the middle one of its candidate values.
        """
        return {}

    @classmethod
    def saved_fields(cls) -> dict[str, str] | None:
        """Map each tensor's name in a fitted file to its field's name. Return None if the method cannot be saved."""
        own = [each for each in fields(cls) if each.name != "geometry"]
        if not all("saved_as" in each.metadata for each in own):
            return None
        return {each.metadata["saved_as"]: each.name for each in own if each.metadata["saved_as"]}

    @abstractmethod
    def scorer(self, points: Tensor) -> Scorer:
        """Return a `Scorer` that scores `(n, d)` points against every pair."""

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
    return scores.split([len(own) for own in keys], dim=1)
