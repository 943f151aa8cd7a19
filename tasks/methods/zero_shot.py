"""The zero-shot methods `zs_pair` and `zs_prim`, which compare an image with the embeddings of prompts."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tasks.fitting.training_set import PromptKeys, TrainingSet
from tasks.methods.base import Additive, Method, saved_as
from tasks.scoring.product import ProductScorer


@dataclass(frozen=True)
class PairPrompts(Method):
    """The method `zs_pair`, which scores a pair by the similarity to its prompt: `s(x, text(a, o))`.

    Attributes:
        pairs: `(m,)` the numbers of the pairs that have a prompt.
        prompts: `(m, d)` their prompts' embeddings.
    """

    pairs: Tensor = saved_as("pairs")
    prompts: Tensor = saved_as("prompts")

    @classmethod
    def fit(cls, data: TrainingSet) -> Self:
        keys = data.prompt_keys("pair")
        return cls(data.geometry, keys.numbers, keys.vectors)

    def scorer(self, points: Tensor) -> ProductScorer:
        return ProductScorer(self.geometry.as_query(points), PromptKeys(self.geometry, self.pairs, self.prompts))


@dataclass(frozen=True)
class ConceptPrompts(Additive):
    """The method `zs_prim`, which scores a concept by the similarity to its prompt: `s(x, text(k))`.

    Attributes:
        attrs: `(A, d)` the keys of the attributes' prompts. It has no rows if the task predicts only objects.
        objs: `(O, d)` the keys of the objects' prompts.
    """

    attrs: Tensor = saved_as("attrs")
    objs: Tensor = saved_as("objs")

    @classmethod
    def fit(cls, data: TrainingSet) -> Self:
        attrs, objs = (torch.arange(count, device=data.device) for count in data.labels.shape)
        obj_keys = data.prompt_keys("obj")(objs)
        attr_keys = data.prompt_keys("attr")(attrs) if data.has_prompts("attr") else obj_keys[:0]
        return cls(data.geometry, attr_keys, obj_keys)

    def concept_scores(self, points: Tensor) -> tuple[Tensor, Tensor]:
        queries = self.geometry.as_query(points)
        return queries @ self.attrs.T, queries @ self.objs.T
