"""The zero-shot methods `zs_pair` and `zs_prim`, which compare an image with the embeddings of prompts."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from tasks.fitting.training_set import TrainingSet
from tasks.methods.base import Additive, Method
from tasks.scoring.product import ProductScorer


@dataclass(frozen=True)
class _Prompted(Method):
    """A method that fits nothing, and keeps the training set only to read the prompts' embeddings."""

    data: TrainingSet

    @classmethod
    def fit(cls, data: TrainingSet) -> Self:
        return cls(data.geometry, data)


class PairPrompts(_Prompted):
    """The method `zs_pair`, which scores a pair by the similarity to its prompt: `s(x, text(a, o))`."""

    def scorer(self, points: Tensor) -> ProductScorer:
        geometry, data = self.geometry, self.data
        return ProductScorer(geometry.as_query(points), lambda pairs: geometry.as_key(data.text_points("pair", pairs)))


class ConceptPrompts(_Prompted, Additive):
    """The method `zs_prim`, which scores a concept by the similarity to its prompt: `s(x, text(k))`."""

    def concept_scores(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self.geometry.pairwise_similarity(points, self.data.text_points("attr")), self.object_scores(points)

    def object_scores(self, points: Tensor) -> Tensor:
        return self.geometry.pairwise_similarity(points, self.data.text_points("obj"))
