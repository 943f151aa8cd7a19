"""A fitted estimator that labels new vectors without its training data, and its file (see `docs/results.md`).

A class is a candidate pair or, if only objects are predicted, a candidate object. An object's class has the number of
its pair with attribute 0.
"""

import json
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self, cast

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.datasets.labels import PairGrid, Split
from tasks.embeddings import Embeddings, Texts
from tasks.errors import InputError, first_line
from tasks.fitting.points import Joining, PointMap, Whitening
from tasks.likeness import Typical
from tasks.matrices import row_blocks
from tasks.methods.base import Method
from tasks.methods.plugin import PluginMethod
from tasks.metrics.czsl import best_pairs, choose_bias
from tasks.migration import upgraded_fit
from tasks.model.estimator import Estimator, Fit
from tasks.model.probabilities import Calibration, Familiarity, calibrate, evidence_of, gaps_of
from tasks.model.vector_scoring import VectorScoring
from tasks.plugins import Code, as_reference, installed
from tasks.scoring.scorer import best_columns, pair_numbers
from tasks.scoring.summary import SOFTMAX_TEMPERATURE
from tasks.study.choices import OUTPUT, layer_number, parts_read
from tasks.study.methods import METHODS, method_entry
from tasks.study.settings import Evaluation, Settings, fits_on_images
from tasks.study.tasks import TASKS
from tasks.textfile import require_file

Vectors = NDArray[np.float32]

_MOST_CALIBRATION_IMAGES = 2000  # more would hardly change its two numbers
FORMAT_VERSIONS = ("1", "2", "3", "4", "5")
_VERSION, _HEADER, _METHOD, _FAMILIARITY = "orch.format_version", "orch.fitted", "method.", "familiarity."

# A function that returns the folder of a user's method, given the entry `plugin` of a fitted file; or None.
PluginFolder = Callable[[Mapping[str, Any]], Path | None]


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


def fitted_bytes(model: FittedModel) -> bytes:
    """Return the content of a model's file.

    Raises:
        InputError: If the model's method cannot be saved.
    """
    if (name := model.about["method"]) not in METHODS and "plugin" not in model.about:
        raise InputError(f"the method {name} cannot be saved from here. `orch fit` saves a method of your own.")
    point_map, native = model.point_map, model.native_map
    tensors = {_METHOD + name: tensor for name, tensor in model.method.tensors().items()}
    tensors |= {"seen": model.seen, "candidates": model.candidates}
    if whitening := point_map.whitening:
        tensors |= {"whitening.mean": whitening.mean, "whitening.matrix": whitening.matrix}
    if joining := point_map.joining:
        tensors |= {"joining.mean": joining.mean, "joining.scales": joining.scales}
    if familiarity := model.familiarity:
        tensors |= {_FAMILIARITY + name: tensor for name, tensor in familiarity._asdict().items()}
    geometry = {
        "name": point_map.name,
        "curvature": point_map.curvature,
        "scale": point_map.scale,
        "native": [native.name, native.curvature],
    }
    metadata = {_VERSION: FORMAT_VERSIONS[-1], _HEADER: json.dumps({**model.about, "geometry": geometry})}
    return safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, metadata)


def load_fitted(path: Path, folder_of: PluginFolder = lambda plugin: None) -> FittedModel:
    """Load a model from its file. No code is run but that of a user's method, in the folder that `folder_of` gives.

    Raises:
        InputError: If the file is missing, damaged, or in another format.
    """
    require_file(path, "the fitted model")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.offset_keys()}
        if (version := metadata[_VERSION]) not in FORMAT_VERSIONS:
            raise InputError(
                f"{path}: it has format version {version}, and this orch reads up to {FORMAT_VERSIONS[-1]}. Upgrade "
                "orch, or run `orch fit` again."
            )
        about = upgraded_fit(json.loads(metadata[_HEADER]))
        code = _own_code(path, about["plugin"], folder_of(about["plugin"])) if "plugin" in about else None
        with ExitStack() as stack:
            stack.enter_context(installed([code] if code else []))
            model = _model_of(about, tensors)
            weakref.finalize(model.method, stack.pop_all().close)  # a user's method may import its modules later
        return model
    except (safetensors.SafetensorError, OSError, LookupError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{path}: this is no file of `orch fit`, or it is damaged ({first_line(error)}).") from None


def _model_of(about: dict[str, Any], tensors: dict[str, Tensor]) -> FittedModel:
    """Build a model from a fitted file's metadata and tensors."""
    geometry = about.pop("geometry")
    point_map = PointMap(geometry["name"], geometry["curvature"], geometry["scale"])
    native_map = PointMap(*geometry["native"])
    if "whitening.mean" in tensors:
        whitening = Whitening(point_map.geometry, tensors["whitening.mean"], tensors["whitening.matrix"])
        point_map = replace(point_map, whitening=whitening)
    if "joining.mean" in tensors:
        joining = Joining(list(about["parts"].values()), tensors["joining.mean"], tensors["joining.scales"])
        point_map = replace(point_map, joining=joining)
    of_method = {name.removeprefix(_METHOD): tensor for name, tensor in tensors.items() if name.startswith(_METHOD)}
    if plugin := about.get("plugin"):
        method = _own_method(plugin, point_map, of_method, PairGrid(*tensors["seen"].shape))
    else:
        kind = resolve_name(METHODS[about["method"]].code)
        method = kind.from_tensors(point_map.geometry, native_map.geometry, of_method)
    familiar = [tensors[name] for field in Familiarity._fields if (name := _FAMILIARITY + field) in tensors]
    familiarity = Familiarity(*familiar) if familiar else None
    fitted = FittedModel(about, point_map, native_map, method, tensors["seen"], tensors["candidates"], familiarity)
    fitted.guesses(np.ones((1, about["width"]), np.float32), 1)  # raises if the parts do not fit together
    return fitted


def require_restorable(model: FittedModel, vectors: Vectors) -> None:
    """Raise an `InputError` unless a user's method gives some vectors the same scores once it is restored."""
    plugin = model.about["plugin"]
    advice = f"{plugin['reference']}: `load_state_dict` must restore all that `fit` learnt from what `state_dict` gives"
    saved = {name: tensor.clone() for name, tensor in model.method.tensors().items()}
    try:
        restored = replace(model, method=_own_method(plugin, model.point_map, saved, model.grid)).guesses(vectors, 3)
    except Exception as error:  # a user's class may raise anything
        raise InputError(f"{advice}, but there was an error: {error!r}") from error
    before, after = ([guess.score for row in rows for guess in row] for rows in (model.guesses(vectors, 3), restored))
    if len(before) != len(after) or not np.allclose(before, after):
        raise InputError(f"{advice}, but the scores differ afterwards.")


def _own_method(plugin: Mapping[str, Any], point_map: PointMap, tensors: dict[str, Tensor], grid: PairGrid) -> Method:
    instance = resolve_name(plugin["reference"])(**plugin["options"])
    instance.load_state_dict(tensors)
    return PluginMethod(point_map.geometry, instance, grid)


def _own_code(path: Path, plugin: Mapping[str, Any], folder: Path | None) -> Code:
    """Return the code of a fitted file's method. A file must not choose what runs, so that has to be in `folder`."""
    if as_reference(reference := str(plugin["reference"])) != reference:
        raise ValueError("it names no class")
    if folder is None:
        raise InputError(
            f"{path} needs the plug-in {reference}. If you trust that code, name its folder with --plugins."
        )
    module, files = reference.partition(":")[0].replace(".", "/"), {}
    if not (mains := {f"{module}.py", f"{module}/__init__.py"} & {*plugin["files"]}):
        raise ValueError("it does not list its method's code")
    for name in plugin["files"]:
        places = [folder] if name in mains else [folder, *map(Path, sys.path)]  # a base class may be a library's
        found = (place / name for place in places if re.fullmatch(r"([\w-]+/)*[\w-]+\.py", name))
        if (file := next(filter(Path.is_file, found), None)) is None:
            raise InputError(f"{path} needs {name} of the plug-in {reference}. Name its folder with --plugins.")
        files[name] = file.read_bytes()
    if (code := Code(reference, files)).digest != plugin["digest"]:
        raise InputError(
            f"{path} was fitted with other code of {reference} than is in {folder}. Restore it, or fit again."
        )
    return code
