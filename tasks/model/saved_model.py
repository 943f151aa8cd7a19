"""A fitted estimator that can label new vectors without its training data, and its safetensors file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.embeddings import Embeddings, Texts
from tasks.errors import InputError, first_line
from tasks.fitting.point_map import PointMap
from tasks.fitting.whitening import Whitening
from tasks.methods.base import Method
from tasks.metrics.czsl import best_pairs, choose_bias
from tasks.model.estimator import Estimator
from tasks.model.vector_scoring import VectorScoring
from tasks.ownership import require_replaceable, starts_like
from tasks.scoring.ranking import best_columns
from tasks.scoring.summary import NO_PAIR, Summary
from tasks.study.methods import METHODS
from tasks.study.settings import Evaluation, Settings
from tasks.study.tasks import TASKS
from tasks.textfile import require_file

FORMAT_VERSION = 1

_VERSION, _HEADER = "orch.format_version", "orch.fitted"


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


@dataclass(frozen=True)
class FittedModel:
    """A fitted method with everything that it needs to label new vectors. All tensors are on the CPU.

    Attributes:
        about: Metadata as JSON values: the `task`, `method`, `world`, `settings`, the values `chosen` on validation
            data, the names in `attrs` and `objs`, the vectors' `width`, the `bias` of unseen pairs (None if none could
            be chosen), and any `encoder`.
        point_map: The map from stored vectors to points.
        method: The fitted method.
        seen: `(A, O)` whether a pair had a training image.
        candidates: `(A, O)` whether a pair competes.
    """

    about: Mapping[str, Any]
    point_map: PointMap
    method: Method
    seen: Tensor
    candidates: Tensor

    @classmethod
    @torch.inference_mode()
    def fit(cls, settings: Settings, evaluation: Evaluation, embeddings: Embeddings, texts: Texts, **more: Any) -> Self:
        """Fit one method as a cell does, and keep what predicting needs. `more` holds further values for `about`."""
        scoring = VectorScoring(settings, embeddings, texts)
        estimator, data, labels = Estimator(settings, scoring), scoring.data, scoring.labels
        (fit,) = estimator.fit([evaluation])
        (validation,) = estimator.calibration_data([fit])
        about = {
            "task": evaluation.task,
            "method": evaluation.method,
            "world": evaluation.world,
            "settings": dict(settings),
            "chosen": fit.chosen,
            "attrs": labels.attrs,
            "objs": labels.objs,
            "width": embeddings.vectors.shape[1],
            "bias": choose_bias(validation, labels) if isinstance(validation, Summary) else None,
        }
        seen, candidates = data.tensor(labels.mask("train")), data.tensor(fit.candidates(labels, "test"))
        return cls(about | more, data.point_map, fit.method, seen, candidates)

    @property
    def predicts_pairs(self) -> bool:
        """Whether the model predicts pairs, rather than only objects."""
        return TASKS[self.about["task"]].predicts_pairs

    @torch.inference_mode()
    def guesses(self, vectors: NDArray[np.float32], k: int, bias: float | None = None) -> list[list[Guess]]:
        """Return the `k` best guesses for each of the `(n, d)` vectors, or fewer if fewer candidates compete.

        Unseen pairs get the bias that was chosen on validation data, unless `bias` is given.

        Raises:
            InputError: If the vectors' width differs from that of the training vectors.
        """
        attrs, objs, width = self.about["attrs"], self.about["objs"], self.about["width"]
        if vectors.shape[1] != width:
            raise InputError(f"the embeddings are {vectors.shape[1]} wide, and those that were fitted {width}.")
        points, k = self.point_map.points(torch.tensor(vectors, dtype=torch.float64)), min(k, self.seen.numel())
        if not self.predicts_pairs:
            terms = self.method.object_scores(points).masked_fill(~self.candidates.any(dim=0), -torch.inf)
            rows = zip(*(part.tolist() for part in best_columns(terms[:, None], k)), strict=True)
            return [[Guess(None, objs[o], None, s) for s, o in zip(*row, strict=True) if s > -np.inf] for row in rows]
        unknown, seen = torch.zeros(len(points), dtype=torch.int64), self.seen.flatten().tolist()
        summary = self.method.scorer(points).summarise(unknown, self.seen, self.candidates, k=k, softmax=False)
        best = best_pairs(summary, k=k, bias=(self.about["bias"] or 0.0) if bias is None else bias)
        return [
            [
                Guess(attrs[p // len(objs)], objs[p % len(objs)], seen[p], s)
                for p, s in zip(*row, strict=True)
                if p != NO_PAIR
            ]
            for row in zip(*(part.tolist() for part in best), strict=True)
        ]

    def to_bytes(self) -> bytes:
        """Return the content of the model's safetensors file.

        Raises:
            InputError: If the method cannot be saved, because its state is more than a set of tensors.
        """
        saved = require_savable(self.about["method"])
        tensors = {f"method.{name}": getattr(self.method, field) for name, field in saved.items()}
        tensors |= {"seen": self.seen, "candidates": self.candidates}
        if whitening := self.point_map.whitening:
            tensors |= {"whitening.mean": whitening.mean, "whitening.matrix": whitening.matrix}
        geometry = {"name": self.point_map.name, "curvature": self.point_map.curvature, "scale": self.point_map.scale}
        metadata = {_VERSION: str(FORMAT_VERSION), _HEADER: json.dumps({**self.about, "geometry": geometry})}
        return safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, metadata)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Load a model from a fitted file. Loading never runs code from the file.

        Raises:
            InputError: If the file is missing, damaged, or in another format.
        """
        require_file(path, "the fitted model")
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.offset_keys()}
            if (version := metadata[_VERSION]) != str(FORMAT_VERSION):
                raise InputError(
                    f"{path}: it has format version {version}, and this orch reads {FORMAT_VERSION}. Upgrade orch, or "
                    "run `orch fit` again."
                )
            return cls._from_parts(json.loads(metadata[_HEADER]), tensors)
        except (safetensors.SafetensorError, OSError, LookupError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"{path}: this is no file of `orch fit`, or it is damaged ({first_line(error)})."
            ) from None

    @classmethod
    def _from_parts(cls, about: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """Build a model from a fitted file's metadata and tensors."""
        geometry = about.pop("geometry")
        point_map = PointMap(geometry["name"], geometry["curvature"], geometry["scale"])
        method_class = resolve_name(METHODS[about["method"]].code)
        if "whitening.mean" in tensors:
            whitening = Whitening(point_map.geometry, tensors["whitening.mean"], tensors["whitening.matrix"])
            point_map = replace(point_map, whitening=whitening)
        parts = {field: tensors[f"method.{name}"] for name, field in method_class.saved_fields().items()}
        method = method_class(point_map.geometry, **parts)
        fitted = cls(about, point_map, method, tensors["seen"], tensors["candidates"])
        fitted.guesses(np.ones((1, about["width"]), np.float32), 1)  # raises if the parts do not fit together
        return fitted


def require_fitted_or_free(path: Path) -> None:
    """Raise an `InputError` if `path` holds anything but a fitted file, such as an encoder's weights."""
    require_replaceable(path, "a fitted file", starts_like(rb'(?s).{8}\{"__metadata__":\{.*"orch\.fitted":'))


def require_savable(method: str) -> dict[str, str]:
    """Return a mapping from the name of each of a method's tensors in a fitted file to its field's name.

    Raises:
        InputError: If the method's fit is more than a set of tensors.
    """
    saved = {name: resolve_name(entry.code).saved_fields() for name, entry in METHODS.items()}
    if not saved.get(method):
        raise InputError(f"the method {method} cannot be saved. These can: {', '.join(filter(saved.get, saved))}.")
    return saved[method]
