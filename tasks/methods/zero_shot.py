"""`zs_pair` and `zs_prim`: similarity to the embeddings of prompts."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from tasks.cell_data.inputs import Evaluation
from tasks.cell_data.state import CellState
from tasks.methods.base import Additive, Method
from tasks.scoring.product import ProductScorer


@dataclass(frozen=True)
class _Prompted(Method):
    cell: CellState

    @classmethod
    def fit(cls, cell: CellState, evaluation: Evaluation) -> list[Self]:
        return [cls(cell.geometry, cell)]


class PairPrompts(_Prompted):
    """`s(x, text(a, o))`."""

    def scorer(self, points: Tensor) -> ProductScorer:
        geometry, cell = self.geometry, self.cell
        return ProductScorer(geometry.as_query(points), lambda pairs: geometry.as_key(cell.text_points("pair", pairs)))


class ConceptPrompts(_Prompted, Additive):
    """`s(x, text(k))`."""

    def concept_scores(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self.geometry.pairwise_similarity(points, self.cell.text_points("attr")), self.object_scores(points)

    def object_scores(self, points: Tensor) -> Tensor:
        return self.geometry.pairwise_similarity(points, self.cell.text_points("obj"))
