"""A fitted estimator that can label new vectors without its training data.

A class is a candidate pair or, if only objects are predicted, a candidate object. An object's class has the number of
its pair with attribute 0.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.datasets.labels import PairGrid, Split
from tasks.embeddings import Embeddings, Texts
from tasks.fitting.points import PointMap
from tasks.likeness import Typical
from tasks.matrices import row_blocks
from tasks.methods.base import Method
from tasks.metrics.czsl import best_pairs, choose_bias
from tasks.model.estimator import Estimator, Fit
from tasks.model.probabilities import Calibration, Familiarity, calibrate, evidence_of, gaps_of
from tasks.model.vector_scoring import VectorScoring
from tasks.scoring.scorer import best_columns, pair_numbers
from tasks.scoring.summary import SOFTMAX_TEMPERATURE
from tasks.study.choices import OUTPUT, layer_number, parts_read
from tasks.study.methods import method_entry
from tasks.study.settings import Evaluation, Settings, fits_on_images
from tasks.study.tasks import TASKS

Vectors = NDArray[np.float32]

_MOST_CALIBRATION_IMAGES = 2000  # more would hardly change its two numbers


class Guess(NamedTuple):
    """One predicted pair.

    Attributes:
        attr: The attribute, or None for a `robustness` fit, which predicts only objects.
        obj: The object.
        seen: Whether a training image showed the pair, or None for a `robustness` fit.
        score: The score, including any bias.
    """

    attr: str | None
    obj: str
    seen: bool | None
    score: float


class Probabilities(NamedTuple):
    """Some images' `(n, C)` `scores`, and their probabilities of each class, each attribute and each object."""

    scores: Tensor
    classes: Tensor
    attrs: Tensor
    objs: Tensor


@dataclass(frozen=True)
class FittedModel:
    """A fitted method with everything that it needs to label new vectors. All tensors are on the CPU.

    A vector holds the encoder's `parts` side by side. For most fits, that is only the output.

    Attributes:
        about: Metadata as JSON values: the `task`, `method`, `world`, `settings`, the values `chosen` on validation
            data, the names in `attrs` and `objs`, the vectors' `width` and that of each of their `parts`, the `bias` of
            unseen pairs (None if none could be chosen), the probabilities' `calibration`, whether it was `calibrated`
            on held-out images, what is `typical` of each part of the training vectors, any `encoder`, and the
            `plugin` of a user's method.
        point_map: The map from the vectors that the method was fitted on to points.
        native_map: The map from the output's vectors to points of the model's own geometry.
        method: The fitted method.
        seen: `(A, O)` whether a pair had a training image.
        candidates: `(A, O)` whether a pair competes.
        familiarity: What the last of the `parts` was like in the training images, if that is known.
    """

    about: Mapping[str, Any]
    point_map: PointMap
    native_map: PointMap
    method: Method
    seen: Tensor
    candidates: Tensor
    familiarity: Familiarity | None = None

    @classmethod
    @torch.inference_mode()
    def fit(cls, settings: Settings, evaluation: Evaluation, embeddings: Embeddings, texts: Texts, **more: Any) -> Self:
        """Fit one method as a cell does, and keep what predicting needs. `more` holds further values for `about`."""
        scoring = VectorScoring(settings, embeddings, texts)
        estimator, data, labels = Estimator(settings, scoring), scoring.data, scoring.labels
        (fit,) = estimator.fit([evaluation])
        bias = choose_bias(estimator.bias_data([fit])[0])
        names = parts_read(settings["features"], embeddings.layers)
        if evaluation.method_entry.mixes_in_text:
            names.append(OUTPUT)
        parts = {name: embeddings.part(name).shape[1] for name in names}
        about = {
            "task": evaluation.task,
            "method": evaluation.method,
            "world": evaluation.world,
            "settings": dict(settings),
            "chosen": fit.chosen,
            "attrs": labels.attrs,
            "objs": labels.objs,
            "width": sum(parts.values()),
            "parts": parts,
            "typical": {name: Typical.of(embeddings.part(name)[labels.rows("train")]) for name in names},
            "bias": bias,
        }
        seen, candidates = data.tensor(labels.mask("train")), data.tensor(fit.candidates("test"))
        familiarity = Familiarity.fit(embeddings.part(names[-1])[labels.rows("train")], labels.pairs_of("train"))
        model = cls(about, data.cell_points.point_map, data.native_map, fit.method, seen, candidates, familiarity)
        held_out = model._calibration(estimator.validating(fit) or [fit], "val")
        about["calibration"] = held_out or model._calibration([fit], "train")
        about["calibrated"] = held_out is not None or not fits_on_images(settings)
        return replace(model, about=about | more)

    @property
    def predicts_pairs(self) -> bool:
        """Whether the model predicts pairs, rather than only objects."""
        return TASKS[self.about["task"]].predicts_pairs

    @property
    def grid(self) -> PairGrid:
        """The numbering of the model's pairs."""
        return PairGrid(*self.seen.shape)

    @property
    def parts(self) -> Mapping[str, int]:
        """The width of each of the encoder's vectors that the model reads, such as `layer_6` and `output`, in order."""
        return self.about["parts"]

    @property
    def is_calibrated(self) -> bool:
        """Whether the probabilities were fitted on held-out images."""
        return self.about["calibrated"]

    @property
    def classes(self) -> Tensor:
        """The `(C,)` numbers of the classes, in ascending order."""
        return pair_numbers(self.candidates if self.predicts_pairs else self.candidates.any(dim=0)[None])

    @torch.inference_mode()
    def guesses(self, vectors: Vectors, k: int) -> list[list[Guess]]:
        """Return the `k` best guesses for each of the `(n, d)` vectors, or fewer if fewer candidates compete."""
        if not self.predicts_pairs:
            return [[guess for guess, *_ in row] for row in self.predictions(vectors, k)]
        scorer, k = self.method.scorer(self._points(vectors)), min(k, self.seen.numel())
        unknown = torch.zeros(len(vectors), dtype=torch.int64)
        summary = scorer.summarise(unknown, self.seen, self.candidates, k=k, softmax=False)
        return self._named(*best_pairs(summary, k=k, bias=self.about["bias"] or 0.0))

    def with_bias(self, bias: float | None) -> Self:
        """Return the model with another bias of the unseen pairs. None keeps the one that validation data chose."""
        return self if bias is None else replace(self, about={**self.about, "bias": bias})

    @torch.inference_mode()
    def probabilities(self, vectors: Vectors) -> Iterator[Probabilities]:
        """Yield the probabilities of the vectors, a few images at a time. A concept's is the sum of its pairs'."""
        concepts = list(zip(self.grid, self.grid.split(self.classes), strict=True))
        for _, scores in self._scores(self._points(vectors)):
            shares = self._logits(scores).softmax(dim=1).nan_to_num_()  # a plug-in may rule out every class
            if shares.shape[1] == self.seen.numel():  # in the open world, summing along axes is several times quicker
                attrs, objs = (shares.view(-1, *self.grid).sum(dim=axis) for axis in (2, 1))
            else:
                attrs, objs = (shares.new_zeros(len(shares), size).index_add_(1, of, shares) for size, of in concepts)
            yield Probabilities(scores, shares, attrs.clamp_max_(1), objs.clamp_max_(1))

    @torch.inference_mode()
    def predictions(self, vectors: Vectors, k: int) -> Iterator[list[tuple[Guess, float, float | None, float]]]:
        """Yield each vector's `guesses`, each with the probability of its class, of any attribute and of its object."""
        classes = self.classes
        for block in self.probabilities(vectors):
            scores, columns = best_columns(block.scores[:, None], min(k, len(classes)))
            best = classes[columns]
            places = columns, *self.grid.split(best)
            shares = torch.dstack([part.gather(1, place) for part, place in zip(block[1:], places, strict=True)])
            for guesses, rows in zip(self._named(best.numpy(), scores.numpy()), shares.tolist(), strict=True):
                yield [
                    (guess, of_class, None if guess.attr is None else of_attr, of_obj)
                    for guess, (of_class, of_attr, of_obj) in zip(guesses, rows, strict=False)
                ]

    @torch.inference_mode()
    def log_odds(self, vectors: Vectors, wanted: Tensor) -> NDArray[np.float64]:
        """Return the `(n,)` log-odds that each image shows one of the classes that the `(C,)` mask `wanted` marks.

        These rank images as their probabilities do, and still differ where those round to 0 or 1.
        """
        blocks = (self._logits(scores) for _, scores in self._scores(self._points(vectors)))
        return torch.cat([each[:, wanted].logsumexp(1) - each[:, ~wanted].logsumexp(1) for each in blocks]).numpy()

    def _points(self, vectors: Vectors) -> Tensor:
        """Return `(n, d)` vectors as the method takes them."""
        joined = torch.tensor(vectors, dtype=torch.float64)
        if not method_entry(self.about["method"]).mixes_in_text:
            return self.point_map.points(joined)
        queries = self.native_map.queries(joined[:, -self.parts[OUTPUT] :].clone())
        features = self.about["settings"]["features"]
        fitted_on = joined[:, : self.parts[features]] if layer_number(features) else joined
        return torch.cat([self.point_map.points(fitted_on), queries], dim=1)

    def _scores(self, points: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield consecutive slices of the points, each with its `(images, C)` float64 scores, including the bias."""
        classes = self.classes
        if not self.predicts_pairs:
            yield slice(None), self.method.object_scores(points)[:, classes].double()
            return
        scores_of = self.method.scorer(points).blocks(self.candidates)
        biases = (self.about["bias"] or 0.0) * (~self.seen.flatten()[classes]).double()
        for rows in row_blocks(len(points), len(classes), points.device):
            yield rows, scores_of(rows).flatten(1).double() + biases

    def _logits(self, scores: Tensor) -> Tensor:
        return Calibration(*self.about["calibration"] or [SOFTMAX_TEMPERATURE]).logits(gaps_of(scores))

    def _named(self, classes: NDArray[np.int64], scores: NDArray[np.float64]) -> list[list[Guess]]:
        """Return `(n, k)` classes as guesses, without the last ones of a row if their score is minus infinity."""
        attrs, objs, has_pairs = self.about["attrs"], self.about["objs"], self.predicts_pairs
        parts = *self.grid.split(classes), self.seen.flatten().numpy()[classes], scores
        return [
            [
                Guess(attrs[attr], objs[obj], seen, score) if has_pairs else Guess(None, objs[obj], None, score)
                for attr, obj, seen, score in zip(*row, strict=True)
                if score > -np.inf
            ]
            for row in zip(*(part.tolist() for part in parts), strict=True)
        ]

    def _calibration(self, fits: Sequence[Fit], split: Split) -> Calibration | None:
        """Return the calibration that suits a split's images in all the fits, or None if they have none to tell."""
        evidence = []
        for fit in (fit for fit in fits if len(fit.scoring.labels.rows(split))):
            scoring, evaluation, labels = cast(VectorScoring, fit.scoring), fit.evaluation, fit.scoring.labels
            # A zero-shot method has the prompts of the validation split's unseen pairs only if that split can choose.
            lacks_prompts = evaluation.method_entry.zero_shot and not evaluation.task_entry.can_choose(labels)
            candidates = torch.tensor(fit.candidates("test" if lacks_prompts else split))
            model = replace(self, method=fit.method, seen=torch.tensor(labels.mask("train")), candidates=candidates)
            pairs = torch.tensor(labels.pairs_of(split))
            taken = min(len(pairs), _MOST_CALIBRATION_IMAGES // len(fits))
            rows = torch.linspace(0, len(pairs) - 1, taken, dtype=torch.float64).round().long()
            truths = pairs[rows] if self.predicts_pairs else self.grid.obj_of(pairs[rows])
            evidence.append(evidence_of(model._scores(scoring.points(split, evaluation)[rows]), model.classes, truths))
        return calibrate(evidence)
