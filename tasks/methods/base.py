"""The interface of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tasks.blocks import blocks_of
from tasks.cell_data.inputs import Evaluation
from tasks.cell_data.state import CellState
from tasks.geometry.base import Geometry
from tasks.matrices import multiply
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.scorer import Scorer, score_dtype


@dataclass(frozen=True)
class Method(ABC):
    """A fitted method. If its other fields are all tensors, they are what `orch fit` saves, by their names."""

    geometry: Geometry

    @classmethod
    @abstractmethod
    def fit(cls, cell: CellState, evaluation: Evaluation) -> Sequence[Self]:
        """One; or several, of which the validation split chooses."""

    @abstractmethod
    def scorer(self, points: Tensor) -> Scorer:
        """The pairs' scores for `(n, d)` points."""

    def object_scores(self, points: Tensor) -> Tensor:
        """`(n, O)` its object term, if its entry in the catalog says that it has one."""
        raise NotImplementedError

    def chosen(self) -> dict[str, float]:
        """What tells it from the others of its fit."""
        return {}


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
