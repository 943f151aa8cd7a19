"""The method `fused_pair`, which mixes the zero-shot score into that of `gls_pair`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tasks.fitting.prompt_keys import PromptKeys
from tasks.fitting.training_set import TrainingSet
from tasks.geometry.base import Geometry
from tasks.methods.base import Method
from tasks.methods.least_squares import LeastSquares
from tasks.scoring.mixed import FallbackScorer, MixedScorer
from tasks.scoring.product import ProductScorer
from tasks.scoring.scorer import Scorer
from tasks.scoring.summary import Summary

# The share of a text that is always right, beside one image of each pair. Validation images favoured it with SigLIP.
_MOST_SHARE = 0.75
_MOST_JUDGED = 1000  # how many training images show how often the text is right
_TEXT_TENSORS = ("pairs", "prompts", "weights", "trained", "text_weight")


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
        visual_spread = visual.spread(*data.tangent_moments, data.scorable)
        text_spread = data.text_spread or 1.0
        weights = torch.tensor(
            [(1 - text_share) / (visual_spread or 1.0), text_share / text_spread], dtype=torch.float64
        )
        fallback = () if data.scorable.all() else (data.scorable, weights.new_tensor(1 / text_spread))
        return cls(data.geometry, keys.geometry, visual, keys.numbers, keys.vectors, weights, *fallback)

    @classmethod
    def from_tensors(cls, geometry: Geometry, native: Geometry, tensors: Mapping[str, Tensor]) -> Self:
        visual = LeastSquares.from_tensors(geometry, native, tensors)
        return cls(geometry, native, visual, **{name: tensors[name] for name in _TEXT_TENSORS if name in tensors})

    def tensors(self) -> dict[str, Tensor]:
        return self.visual.tensors() | {
            name: tensor for name in _TEXT_TENSORS if (tensor := getattr(self, name)) is not None
        }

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
