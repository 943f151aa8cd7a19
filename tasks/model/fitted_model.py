"""A fitted estimator that can label new vectors without its training data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.datasets.labels import Split
from tasks.embeddings import Embeddings, Texts
from tasks.errors import InputError
from tasks.fitting.point_map import PointMap
from tasks.likeness import Typical
from tasks.methods.base import Method
from tasks.metrics.czsl import best_pairs, choose_bias
from tasks.model.estimator import Estimator, Fit
from tasks.model.familiarity import Familiarity
from tasks.model.probabilities import Calibration, ClassScores, calibrate, gaps_of
from tasks.model.vector_scoring import VectorScoring
from tasks.pairs import PairGrid
from tasks.scoring.ranking import best_columns
from tasks.scoring.summary import SOFTMAX_TEMPERATURE
from tasks.study.features import OUTPUT, layer_number, parts_read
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


class Prediction(NamedTuple):
    """A `guess`, with the probabilities of its class, of its attribute (if one is predicted) and of its object."""

    guess: Guess
    probability: float
    attr_probability: float | None
    obj_probability: float


class Probabilities(NamedTuple):
    """Some images' probabilities: `(n, C)` of the classes, `(n, A)` of the attributes, `(n, O)` of the objects."""

    classes: NDArray[np.float64]
    attrs: NDArray[np.float64]
    objs: NDArray[np.float64]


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
        calibration = _calibration(estimator.validating(fit) or [fit], "val", bias)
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
            "calibration": calibration or _calibration([fit], "train", bias),
            "calibrated": calibration is not None or not fits_on_images(settings),
        }
        seen, candidates = data.tensor(labels.mask("train")), data.tensor(fit.candidates("test"))
        familiarity = Familiarity.fit(embeddings.part(names[-1])[labels.rows("train")], labels.pairs_of("train"))
        return cls(about | more, data.cell_points.point_map, data.native_map, fit.method, seen, candidates, familiarity)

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
    def classes(self) -> NDArray[np.int64]:
        """The `(C,)` numbers of the pairs that compete, or of the objects if only those are predicted."""
        return self._class_scores(None).classes.numpy()

    @torch.inference_mode()
    def guesses(self, vectors: Vectors, k: int, bias: float | None = None) -> list[list[Guess]]:
        """Return the `k` best guesses for each of the `(n, d)` vectors, or fewer if fewer candidates compete.

        Unseen pairs get the bias that was chosen on validation data, unless `bias` is given.

        Raises:
            InputError: If the vectors' width differs from that of the training vectors.
        """
        points, k = self._points(vectors), min(k, self.seen.numel())
        if not self.predicts_pairs:
            terms = self.method.object_scores(points).masked_fill(~self.candidates.any(dim=0), -torch.inf)
            scores, objects = best_columns(terms[:, None], k)
            return self._named(objects.numpy(), scores.numpy())
        unknown = torch.zeros(len(points), dtype=torch.int64)
        summary = self.method.scorer(points).summarise(unknown, self.seen, self.candidates, k=k, softmax=False)
        return self._named(*best_pairs(summary, k=k, bias=self._class_scores(bias).bias))

    @torch.inference_mode()
    def probabilities(self, vectors: Vectors, bias: float | None = None) -> Iterator[Probabilities]:
        """Yield the probabilities of the vectors, a few images at a time. A concept's is the sum of its pairs'."""
        scores = self._class_scores(bias)
        for _, block in scores.blocks(self._points(vectors)):
            yield Probabilities(*(part.numpy() for part in scores.probabilities(block, self._calibration)))

    @torch.inference_mode()
    def predictions(self, vectors: Vectors, k: int, bias: float | None = None) -> Iterator[list[Prediction]]:
        """Yield each vector's `guesses` together with their `probabilities`. Each vector is scored only once."""
        scores = self._class_scores(bias)
        for _, block in scores.blocks(self._points(vectors)):
            best, columns = best_columns(block[:, None], min(k, block.shape[1]))
            classes = scores.classes[columns]
            places = columns, *self.grid.split(classes)
            parts = zip(scores.probabilities(block, self._calibration), places, strict=True)
            figures = torch.stack([part.gather(1, place) for part, place in parts], dim=2).tolist()
            for guesses, rows in zip(self._named(classes.numpy(), best.numpy()), figures, strict=True):
                yield [
                    Prediction(guess, of_class, of_attr if self.predicts_pairs else None, of_obj)
                    for guess, (of_class, of_attr, of_obj) in zip(guesses, rows, strict=False)
                ]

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

    @torch.inference_mode()
    def log_odds(self, vectors: Vectors, wanted: NDArray[np.bool_], bias: float | None = None) -> NDArray[np.float64]:
        """Return the `(n,)` log-odds that each image shows one of the classes that the `(C,)` mask `wanted` marks.

        These rank images as their probabilities do, and still differ where those round to 0 or 1.
        """
        inside = torch.from_numpy(wanted)
        blocks = self._logits(vectors, bias)
        return torch.cat(
            [logits[:, inside].logsumexp(dim=1) - logits[:, ~inside].logsumexp(dim=1) for logits in blocks]
        ).numpy()

    def is_unfamiliar(self, vectors: Vectors) -> NDArray[np.bool_]:
        """Return whether each of the `(n, d)` vectors is unlike the training images. This needs a `familiarity`."""
        assert self.familiarity
        return self.familiarity.is_unfamiliar(vectors[:, -len(self.familiarity.centre) :])

    @property
    def _calibration(self) -> Calibration:
        return Calibration(*self.about["calibration"] or [SOFTMAX_TEMPERATURE])

    def _logits(self, vectors: Vectors, bias: float | None) -> Iterator[Tensor]:
        blocks = self._class_scores(bias).blocks(self._points(vectors))
        return (self._calibration.logits(gaps_of(scores)) for _, scores in blocks)

    def _class_scores(self, bias: float | None) -> ClassScores:
        bias = (self.about["bias"] or 0.0) if bias is None else bias
        return ClassScores(self.method, self.predicts_pairs, self.candidates, self.seen, bias)

    def require_width(self, vectors: Vectors) -> None:
        """Raise an `InputError` unless `(n, d)` vectors are as wide as the training vectors."""
        if vectors.shape[1] != (width := self.about["width"]):
            order = f" ({', '.join(self.parts)}, side by side)" if len(self.parts) > 1 else ""
            raise InputError(f"the embeddings are {vectors.shape[1]} wide, and those that were fitted {width}{order}.")

    def contrast(self, part: str, vectors: Vectors) -> str | None:
        """Say how the vectors of one of the `parts` are unlike the training images', or return None."""
        if (typical := self.about["typical"].get(part)) is None:
            return None
        by_length = self.point_map.name != "spherical" and not self.point_map.joining
        return Typical(*typical).contrast(vectors, by_length=by_length)

    def _points(self, vectors: Vectors) -> Tensor:
        """Return `(n, d)` vectors as the method takes them."""
        self.require_width(vectors)
        if not method_entry(self.about["method"]).mixes_in_text:
            return self.point_map.points(torch.tensor(vectors, dtype=torch.float64))
        features = self.about["settings"]["features"]
        fitted = vectors[:, : self.parts[features]] if layer_number(features) else vectors
        fitted_part, output = (
            torch.tensor(part, dtype=torch.float64) for part in (fitted, vectors[:, -self.parts[OUTPUT] :])
        )
        return torch.cat([self.point_map.points(fitted_part), self.native_map.queries(output)], dim=1)


def _calibration(fits: Sequence[Fit], split: Split, bias: float | None) -> Calibration | None:
    """Return the calibration that suits a split's images in all the fits, or None if they have none that could tell."""
    evidence = []
    for fit in fits:
        scoring, task = cast(VectorScoring, fit.scoring), fit.evaluation.task_entry
        data, labels = scoring.data, scoring.labels
        if not (count := len(labels.rows(split))):
            continue
        # A zero-shot method has the prompts of the validation split's unseen pairs only if that split can choose.
        candidates = fit.candidates(
            "test" if fit.evaluation.method_entry.zero_shot and not task.can_choose(labels) else split
        )
        seen = data.tensor(labels.mask("train"))
        scores = ClassScores(fit.method, task.predicts_pairs, data.tensor(candidates), seen, bias or 0.0)
        taken = min(count, _MOST_CALIBRATION_IMAGES // len(fits))
        rows = torch.linspace(0, count - 1, taken, dtype=torch.float64).round().long()
        evidence += scores.evidence(
            scoring.points(split, fit.evaluation)[rows], data.tensor(labels.pairs_of(split))[rows]
        )
    return calibrate(evidence)
