"""A user's own method: a class with `fit(primitives)`, and `concept_scores(points, kind)` or `pair_scores(points)`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Self

import torch
from torch import Tensor

from tasks.blocks import row_blocks
from tasks.cell_data.inputs import Evaluation
from tasks.cell_data.state import CellState
from tasks.errors import InputError
from tasks.methods.base import Method
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.scorer import BlockScores, Scorer


@dataclass(frozen=True)
class OwnMethod(Method):
    """A fitted instance of it, and how many attributes and objects there are."""

    own: Any
    shape: tuple[int, int]

    @classmethod
    def fit(cls, cell: CellState, evaluation: Evaluation) -> list[Self]:
        (own := resolve_name(str(evaluation.method))()).fit(cell.primitives)
        return [cls(cell.geometry, own, cell.labels.shape)]

    def scorer(self, points: Tensor) -> Scorer:
        if hasattr(self.own, "pair_scores"):
            return _BlockScorer(self, points)
        return AdditiveScorer(self._ask("concept_scores", self.shape[:1], points, "attr"), self.object_scores(points))

    def object_scores(self, points: Tensor) -> Tensor:
        """Without a term of its own, an object has its best pair's score."""
        if hasattr(self.own, "concept_scores"):
            return self._ask("concept_scores", self.shape[1:], points, "obj")
        return torch.cat([block.amax(dim=1) for block in self.pair_blocks(points)])

    def pair_blocks(self, points: Tensor) -> Iterator[Tensor]:
        """`(n, A, O)` scores, a few images at a time."""
        for rows in row_blocks(len(points), self.shape[0] * self.shape[1], points.device):
            yield self._ask("pair_scores", self.shape, points[rows])

    def _ask(self, name: str, shape: tuple[int, ...], points: Tensor, *others: str) -> Tensor:
        scores = torch.as_tensor(getattr(self.own, name)(points, *others), dtype=torch.float64, device=points.device)
        if scores.shape != (wanted := (len(points), *shape)) or not scores.isfinite().all():
            found = f"they are of shape {tuple(scores.shape)}" if scores.shape != wanted else "some are not finite"
            raise InputError(
                f"{type(self.own).__name__}.{name} must return finite scores of shape {wanted}, but {found}."
            )
        return scores


class _BlockScorer(Scorer):
    def __init__(self, method: OwnMethod, points: Tensor) -> None:
        self._method, self._points = method, points

    def blocks(self, mask: Tensor) -> BlockScores:
        return lambda rows: torch.cat([block[:, mask] for block in self._method.pair_blocks(self._points[rows])])[
            :, None
        ]
