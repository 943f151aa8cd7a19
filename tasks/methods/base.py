"""The interface of a method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tasks.blocks import blocks_of
from tasks.cells.inputs import Evaluation
from tasks.cells.state import CellState
from tasks.geometry.base import Geometry, unit
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.scorer import Scorer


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
    def concept_scores(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """`(n, A)` and `(n, O)`."""

    def scorer(self, points: Tensor) -> Scorer:
        return AdditiveScorer(*self.concept_scores(points))

    def object_scores(self, points: Tensor) -> Tensor:
        return self.concept_scores(points)[1]


def tangent_products(
    geometry: Geometry, base: Tensor, points: Tensor, keys: Sequence[Tensor], *, cosine: bool = False
) -> tuple[Tensor, Tensor]:
    """The products of each point's Log with the attributes' and the objects' `keys`, in orthonormal coordinates."""
    stacked = torch.cat(list(keys))
    scores = points.new_empty(len(points), len(stacked))
    for rows in blocks_of(points):
        tangents = geometry.log_coordinates(base, points[rows])
        scores[rows] = (unit(tangents) if cosine else tangents) @ stacked.T
    return scores[:, : len(keys[0])], scores[:, len(keys[0]) :]
