"""The paper's methods: `zs_*` compare an image with prompts, and the others with primitives that are fitted.

The primitives of `gde_*` are tangent vectors `v_k`, and those of `int_prim` are points.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tasks.fitting.training_set import PromptKeys, TrainingSet
from tasks.geometry.base import unit
from tasks.methods.base import Additive, Method, products
from tasks.scoring.additive import ComposedScorer
from tasks.scoring.product import ProductScorer


@dataclass(frozen=True)
class PairPrompts(Method):
    """The method `zs_pair`, which scores a pair by the similarity to its prompt: `s(x, text(a, o))`.

    Attributes:
        pairs: `(m,)` the numbers of the pairs that have a prompt.
        prompts: `(m, d)` their prompts' embeddings.
    """

    pairs: Tensor
    prompts: Tensor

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

    attrs: Tensor
    objs: Tensor

    @classmethod
    def fit(cls, data: TrainingSet) -> Self:
        attrs, objs = (torch.arange(count, device=data.device) for count in data.labels.shape)
        obj_keys = data.prompt_keys("obj")(objs)
        attr_keys = data.prompt_keys("attr")(attrs) if "attr" in data.texts else obj_keys[:0]
        return cls(data.geometry, attr_keys, obj_keys)

    def concept_scores(self, points: Tensor) -> tuple[Tensor, Tensor]:
        queries = self.geometry.as_query(points)
        return queries @ self.attrs.T, queries @ self.objs.T


@dataclass(frozen=True)
class _Tangent(Method):
    """A method that holds the base point and the tangent primitives of all attributes and objects."""

    base: Tensor
    attrs: Tensor
    objs: Tensor

    @classmethod
    def fit(cls, data: TrainingSet) -> Self:
        primitives = data.primitives
        return cls(data.geometry, primitives.base, primitives.tangent("attr"), primitives.tangent("obj"))

    def _coordinates(self) -> list[Tensor]:
        return [self.geometry.coordinates(self.base, vectors) for vectors in (self.attrs, self.objs)]


class TangentPairs(_Tangent):
    """The method `gde_pair`, which scores a pair as `s(x, Exp_base(v_a + v_o))`.

    No pair's point is built: the score follows from the products of `x` with the base point and with each primitive.
    """

    @classmethod
    def fit(cls, data: TrainingSet, *, base_point: str | None = None) -> Self:
        method = super().fit(data)
        if base_point == "authors":
            # The paper's code composes `Exp_base(v + v_a + v_o)`, where `v` is the mean tangent vector. Each pair has
            # exactly one attribute, so adding `v` to every attribute's primitive gives the same sum.
            return replace(method, attrs=method.attrs + data.primitives.mean_tangent())
        return method

    def scorer(self, points: Tensor) -> ComposedScorer:
        base, (attrs, objs) = self.base, self._coordinates()
        along_base = (self.attrs @ base)[:, None] + self.objs @ base
        alpha, beta = self.geometry.key_coefficients(base, torch.cdist(attrs, -objs), along_base)
        along: list[Tensor] = []

        def query(block: Tensor) -> Tensor:
            along.append((queries := self.geometry.as_query(block)) @ base)
            return queries

        terms = products(points, query, self.attrs, self.objs)
        return ComposedScorer(alpha, beta, torch.cat(along), *terms)


class TangentConcepts(_Tangent, Additive):
    """The method `gde_prim`, which scores a concept as `cos(Log_base x, v_k)` in the tangent inner product."""

    def concept_scores(self, points: Tensor) -> tuple[Tensor, ...]:
        directions = map(unit, self._coordinates())
        return products(points, lambda block: unit(self.geometry.log_coordinates(self.base, block)), *directions)


@dataclass(frozen=True)
class IntrinsicConcepts(Additive):
    """The method that scores a concept `k` as `s(x, mu_k)`, where `mu_k` is the Fréchet mean of its images."""

    attrs: Tensor
    objs: Tensor

    @classmethod
    def fit(cls, data: TrainingSet) -> Self:
        return cls(data.geometry, data.primitives.intrinsic("attr"), data.primitives.intrinsic("obj"))

    def concept_scores(self, points: Tensor) -> tuple[Tensor, ...]:
        return products(points, self.geometry.as_query, *map(self.geometry.as_key, (self.attrs, self.objs)))
