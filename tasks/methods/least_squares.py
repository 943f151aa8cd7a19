"""`gls_pair`, which ranks pairs by Mahalanobis distance, and `fused_pair`, which mixes the zero-shot score in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from tasks.fitting.training_set import PromptKeys, TrainingSet
from tasks.geometry.base import Geometry
from tasks.methods.base import Method, products
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.product import FallbackScorer, MixedScorer, ProductScorer
from tasks.scoring.scorer import Scorer
from tasks.scoring.summary import Summary

_LEAST_SHRINKAGE = 0.01
# The share of a text that is always right, beside one image of each pair. Validation images favoured it with SigLIP.
_MOST_SHARE = 0.75
_MOST_JUDGED = 1000  # how many training images show how often the text is right


@dataclass(frozen=True)
class LeastSquares(Method):
    """The method that scores a pair as `-1/2 (z - b)' P (z - b)`, where `b = b_a + b_o`.

    `z` is the image's Log at the base point, `b_a` and `b_o` are the effects of a `Regression`, and `P`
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

    base: Tensor
    attrs: Tensor
    objs: Tensor
    attr_keys: Tensor
    obj_keys: Tensor
    shrinkage: Tensor
    priors: Tensor | None = None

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

    def scorer(self, points: Tensor, factor: float = 1.0) -> Scorer:
        """Return the scorer of `(n, d)` points, with every score multiplied by `factor`."""
        terms = *self._terms(points), self._cross()
        return AdditiveScorer(*(term.mul_(factor) for term in terms))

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


@dataclass(frozen=True)
class Fused(Method):
    """The method that scores a pair as `(1 - t) gls_pair / sd + t zs_pair / sd`, where `t` is `text_share`.

    Each `sd` is the standard deviation of that method's scores of the training images, over all pairs, after each
    image's mean score is taken off. The method's points are the cell's points, followed by the output's queries.

    A pair whose attribute or object has no training image is scored by the text alone, whatever `t` is.

    Attributes:
        native: The model's own geometry, in which images are compared with prompts.
        visual: The fitted `gls_pair`.
        pairs: `(m,)` the numbers of the pairs that have a prompt.
        prompts: `(m, d)` their prompts' embeddings.
        weights: `(2,)` the factors `(1 - t) / sd` and `t / sd`.
        trained: If some concept has no training image, `(A, O)` whether both of a pair's concepts have one.
        text_weight: In that case, the text's `1 / sd`.
    """

    native: Geometry
    visual: LeastSquares
    pairs: Tensor
    prompts: Tensor
    weights: Tensor
    trained: Tensor | None = None
    text_weight: Tensor | None = None

    @classmethod
    def fit(cls, data: TrainingSet, *, gls_shrinkage: float, text_share: float, weighting: str | None = None) -> Self:
        visual = LeastSquares.fit(data, gls_shrinkage=gls_shrinkage, weighting=weighting)
        keys = data.prompt_keys("pair")
        visual_spread = visual.spread(*data.tangent_moments, data.scorable) or 1.0
        text_spread = data.text_spread or 1.0
        weights = torch.tensor([(1 - text_share) / visual_spread, text_share / text_spread], dtype=torch.float64)
        fallback = () if data.scorable.all() else (data.scorable, weights.new_tensor(1 / text_spread))
        return cls(data.geometry, keys.geometry, visual, keys.numbers, keys.vectors, weights, *fallback)

    @classmethod
    def from_tensors(cls, geometry: Geometry, native: Geometry, tensors: Mapping[str, Tensor]) -> Self:
        visual = LeastSquares.from_tensors(geometry, native, tensors)
        return super().from_tensors(geometry, native, {**tensors, "native": native, "visual": visual})

    def tensors(self) -> dict[str, Tensor]:
        return self.visual.tensors() | super().tensors()

    @classmethod
    def fallback_settings(cls, data: TrainingSet) -> dict[str, float]:
        """Return the shrinkage of `gls_pair`, and a share that follows the text's accuracy on the training images.

        That accuracy is a fair one, as the text has not been fitted to them. It is squared, because a text that is
        often wrong does more harm than good. The share also falls as the pairs get more images.
        """
        pairs, seen = data.tensor(data.labels.pairs_of("train")), data.tensor(data.labels.mask("train"))
        judged = slice(None, None, len(pairs) // _MOST_JUDGED + 1)
        scorer = ProductScorer(data.queries("train")[judged], data.prompt_keys("pair"))
        summary = scorer.summarise(pairs[judged], seen, torch.ones_like(seen), k=1, softmax=False)
        accuracy, shots = (summary.true_scores >= summary.best_scores).mean(), len(pairs) / int(seen.sum())
        share = round(float(_MOST_SHARE * accuracy**2 / shots**0.5), 2)
        return LeastSquares.fallback_settings(data) | {"text_share": share}

    def scorer(self, points: Tensor) -> Scorer:
        (visual_weight, text_weight), width = self.weights.tolist(), len(self.visual.base)
        scorer = self._mixed(points) if text_weight else self.visual.scorer(points[:, :width], visual_weight)
        if self.trained is None or self.text_weight is None:
            return scorer
        return FallbackScorer(scorer, self._text(points), self.trained, float(self.text_weight))

    @classmethod
    def summarise_trials(
        cls, trials: Sequence[Self], points: Tensor, true_pairs: Tensor, seen: Tensor, candidates: Tensor, *, k: int
    ) -> list[Summary]:
        """Compare the images with the prompts only once for all trials that differ in `text_share` alone."""
        if trials[0].trained is not None or len({float(trial.visual.shrinkage) for trial in trials}) > 1:
            return super().summarise_trials(trials, points, true_pairs, seen, candidates, k=k)
        weightings = [trial.weights.tolist() for trial in trials]
        return trials[0]._mixed(points).summarise_each(weightings, true_pairs, seen, candidates, k=k)

    def _mixed(self, points: Tensor) -> MixedScorer:
        visual = self.visual.scorer(points[:, : len(self.visual.base)])
        return MixedScorer(visual, self._text(points), self.weights.tolist())

    def _text(self, points: Tensor) -> ProductScorer:
        return ProductScorer(points[:, len(self.visual.base) :], PromptKeys(self.native, self.pairs, self.prompts))
