"""The method `gls_pair`, which ranks pairs by Mahalanobis distance in the tangent space."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from tasks.fitting.training_set import TrainingSet
from tasks.methods.base import Method, products, saved_as
from tasks.scoring.crossed import CrossedScorer

_LEAST_SHRINKAGE = 0.01


@dataclass(frozen=True)
class LeastSquares(Method):
    """The method that scores a pair as `-1/2 (z - b)' P (z - b)`, where `b = b_a + b_o`.

    `z` is the image's Log at the base point, `b_a` and `b_o` are the effects from `tasks.fitting.regression`, and `P`
    is the precision matrix of the residuals. The term in `z' P z` is left out, because it is the same for all pairs.

    That is a log-likelihood. With `sample` weights, which say how common each concept is, Bayes' rule adds the log
    prior `ln p(a) + ln p(o)`, where `p` is a concept's share of the training images. An object's score by itself gets
    none, as `robustness` is judged by its worst group.

    Attributes:
        base: The base point.
        attrs: `(A, d)` the attributes' effects `b_a`.
        objs: `(O, d)` the objects' effects `b_o`.
        attr_keys: `(A, d)` the attributes' effects times `P`.
        obj_keys: `(O, d)` the objects' effects times `P`.
        shrinkage: The shrinkage with which `P` was computed.
        priors: `(A + O,)` the log priors of the attributes and then of the objects, if they are added.
    """

    base: Tensor = saved_as("base")
    attrs: Tensor = saved_as("attrs")
    objs: Tensor = saved_as("objs")
    attr_keys: Tensor = saved_as("attr_keys")
    obj_keys: Tensor = saved_as("obj_keys")
    shrinkage: Tensor = saved_as("shrinkage")
    priors: Tensor | None = saved_as("priors", optional=True)

    @classmethod
    def fit(cls, data: TrainingSet, *, gls_shrinkage: float, weighting: str | None = None) -> Self:
        fit = data.regression
        attr_keys, obj_keys = (fit.precision_times(effects, gls_shrinkage) for effects in (fit.attrs, fit.objs))
        shrinkage = attr_keys.new_tensor(gls_shrinkage)
        primitives, priors = data.primitives, None
        if weighting == "sample":
            counts = torch.cat([primitives.counts("attr"), primitives.counts("obj")]).double()
            priors = (counts.clamp_min(1) / len(primitives.pairs)).log()  # a concept with no image does not compete
        return cls(data.geometry, primitives.base, fit.attrs, fit.objs, attr_keys, obj_keys, shrinkage, priors)

    @classmethod
    def fallback_settings(cls, data: TrainingSet) -> dict[str, float]:
        return {"gls_shrinkage": max(data.regression.oracle_shrinkage(), _LEAST_SHRINKAGE)}

    def scorer(self, points: Tensor, factor: float = 1.0) -> CrossedScorer:
        """Return the scorer of `(n, d)` points, with every score multiplied by `factor`."""
        terms = self._cross(), *self._terms(points)
        return CrossedScorer(*(term.mul_(factor) for term in terms))

    def object_scores(self, points: Tensor) -> Tensor:
        return self._terms(points)[1]

    def spread(self, mean: Tensor, squares: Tensor, pairs: Tensor) -> float:
        """Return the RMS, over some images, of the standard deviation of their scores. No image is scored for this.

        `mean` and `squares` are the means of `z` and of `z z'` over the images. The `(A, O)` mask `pairs` holds every
        combination of some attributes and objects. Over those, a score is the sum of three uncorrelated terms: one of
        the attribute, one of the object, and an interaction that no image affects.
        """

        def variance(effects: Tensor, keys: Tensor, offsets: Tensor) -> Tensor:
            """Return the mean, over the images, of the variance of `z . key + constant` over the concepts."""
            constants = offsets - torch.linalg.vecdot(effects, keys) / 2
            keys, constants = keys - keys.mean(dim=0), constants - constants.mean()
            return (torch.linalg.vecdot(keys @ squares, keys) + 2 * constants * (keys @ mean) + constants**2).mean()

        attrs, objs = pairs.any(dim=1), pairs.any(dim=0)
        cross = self._cross()[attrs][:, objs]
        of_attrs, of_objs = cross.mean(dim=1), cross.mean(dim=0)
        total = variance(self.attrs[attrs], self.attr_keys[attrs], of_attrs)
        total += variance(self.objs[objs], self.obj_keys[objs], of_objs)
        return float((total + (cross - of_attrs[:, None] - of_objs).var(correction=0)).clamp_min(0).sqrt())

    def _cross(self) -> Tensor:
        """Return the `(A, O)` part of each pair's score that no image affects, beside that of each effect by itself."""
        cross = -self.attr_keys @ self.objs.T
        if self.priors is None:
            return cross
        return cross + self.priors[: len(cross), None] + self.priors[len(cross) :]

    def _terms(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `(n, A)` and `(n, O)` scores `z' P b - 1/2 b' P b` of each effect `b` by itself."""
        attrs, objs = products(points, partial(self.geometry.log_coordinates, self.base), self.attr_keys, self.obj_keys)
        vecdot = torch.linalg.vecdot
        return attrs - vecdot(self.attrs, self.attr_keys) / 2, objs - vecdot(self.objs, self.obj_keys) / 2
