"""The interface of a method."""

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
    """Declare a tensor of a method that a fitted file keeps under `name`. Users' files rely on that name."""
    return field(metadata={"saved_as": name})


@dataclass(frozen=True)
class Method(ABC):
    """A fitted method.

    A subclass has a class method `fit(data, **settings)`, which takes a `TrainingSet` and the keyword arguments that
    its entry in `tasks.study.methods` names. It can be saved if all its own fields are declared with `saved_as`.
    """

    geometry: Geometry

    @classmethod
    def fallback_settings(cls, data: TrainingSet) -> dict[str, float]:
        """Return hyperparameters to use when validation data cannot choose. Any others take their middle candidate."""
        return {}

    @classmethod
    def saved_fields(cls) -> dict[str, str] | None:
        """Return the field behind each of its tensors in a fitted file, or None if it cannot be saved."""
        own = [each for each in fields(cls) if each.name != "geometry"]
        if not all("saved_as" in each.metadata for each in own):
            return None
        return {each.metadata["saved_as"]: each.name for each in own}

    @abstractmethod
    def scorer(self, points: Tensor) -> Scorer:
        """Return the scores of all pairs for `(n, d)` points."""

    def object_scores(self, points: Tensor) -> Tensor:
        """Return `(n, O)` scores of the objects alone. A method needs this if its entry has `scores_objects`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Additive(Method):
    """A pair's score is its attribute's plus its object's."""

    @abstractmethod
    def concept_scores(self, points: Tensor) -> Sequence[Tensor]:
        """`(n, A)` and `(n, O)`."""

    def scorer(self, points: Tensor) -> Scorer:
        return AdditiveScorer(*self.concept_scores(points))

    def object_scores(self, points: Tensor) -> Tensor:
        return self.concept_scores(points)[1]


def products(points: Tensor, query: Callable[[Tensor], Tensor], *keys: Tensor) -> tuple[Tensor, ...]:
    """For each set of `keys`, their float64 products with the `query` of each point.

    What the keys have in common is multiplied in float64, and the rest in float32 wherever that loses nothing.
    """
    stacked = torch.cat(keys)
    rest = stacked - (common := stacked.mean(dim=0))
    scores, longest = points.new_empty(len(points), len(stacked)), rest.norm(dim=1).max()
    for rows in blocks_of(points):
        queries = query(points[rows])
        dtype = score_dtype(queries.norm(dim=1).max() * longest)
        torch.add(multiply(queries.to(dtype), rest.to(dtype).T), (queries @ common)[:, None], out=scores[rows])
    return scores.split([len(own) for own in keys], dim=1)
