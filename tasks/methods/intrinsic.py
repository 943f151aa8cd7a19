"""The method `int_prim`, whose primitives are points on the manifold."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from tasks.fitting.training_set import TrainingSet
from tasks.methods.base import Additive, products, saved_as


@dataclass(frozen=True)
class IntrinsicConcepts(Additive):
    """The method that scores a concept `k` as `s(x, mu_k)`, where `mu_k` is the Fréchet mean of its images."""

    attrs: Tensor = saved_as("attrs")
    objs: Tensor = saved_as("objs")

    @classmethod
    def fit(cls, data: TrainingSet) -> Self:
        return cls(data.geometry, data.primitives.intrinsic("attr"), data.primitives.intrinsic("obj"))

    def concept_scores(self, points: Tensor) -> tuple[Tensor, ...]:
        return products(points, self.geometry.as_query, *map(self.geometry.as_key, (self.attrs, self.objs)))
