"""`zs_pair` and `zs_prim`: similarity to the embeddings of prompts."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from tasks.fitting.training_set import TrainingSet
from tasks.methods.base import Additive, Method
from tasks.scoring.product import ProductScorer


@dataclass(frozen=True)
class _Prompted(Method):
    data: TrainingSet

    @classmethod
    def fit(cls, data: TrainingSet) -> Self:
        return cls(data.geometry, data)


class PairPrompts(_Prompted):
    """`s(x, text(a, o))`."""

    def scorer(self, points: Tensor) -> ProductScorer:
        geometry, data = self.geometry, self.data
        return ProductScorer(geometry.as_query(points), lambda pairs: geometry.as_key(data.text_points("pair", pairs)))


class ConceptPrompts(_Prompted, Additive):
    """`s(x, text(k))`."""

    def concept_scores(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self.geometry.pairwise_similarity(points, self.data.text_points("attr")), self.object_scores(points)

    def object_scores(self, points: Tensor) -> Tensor:
        return self.geometry.pairwise_similarity(points, self.data.text_points("obj"))
