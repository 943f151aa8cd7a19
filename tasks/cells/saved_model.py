"""A fitted estimator that can label new vectors without its training data, and its safetensors file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.catalog import METHODS
from tasks.cell_data.point_map import PointMap
from tasks.cells.estimator import Estimator
from tasks.errors import InputError, first_line
from tasks.fitting.whitening import Whitening
from tasks.methods.base import Method
from tasks.metrics.czsl import best_pairs
from tasks.metrics.observations import choose_bias
from tasks.ownership import require_replaceable, starts_like
from tasks.scoring.ranking import best_columns
from tasks.scoring.summary import NO_PAIR, Summary
from tasks.textfile import require_file

FORMAT_VERSION = 1

_VERSION, _HEADER = "orch.format_version", "orch.fitted"


class Guess(NamedTuple):
    """A pair, whether training images showed it, and its score with the bias. In `robustness` it is an object alone."""

    attr: str | None
    obj: str
    seen: bool | None
    score: float


@dataclass(frozen=True)
class Fitted:
    """Its tensors are on the CPU.

    Attributes:
        about: JSON values: the `task`, `method`, `world`, `settings`, what was `chosen`, the `attrs` and `objs`, the
            vectors' `width`, the `bias` of unseen pairs (None if nothing could choose one), and any `encoder`.
        seen: `(A, O)` whether a pair had a training image.
        candidates: `(A, O)` whether it competes.
    """

    about: Mapping[str, Any]
    point_map: PointMap
    method: Method
    seen: Tensor
    candidates: Tensor

    @classmethod
    def of(cls, fit: Estimator, width: int, **more: Any) -> Self:
        """Keep what an estimator needs for predicting. `more` holds further JSON values for `about`."""
        cell, labels, validation = fit.cell, fit.cell.labels, fit.validation()
        about = {name: getattr(fit.evaluation, name) for name in ("task", "method", "world")}
        about |= {"settings": vars(cell.settings), "chosen": fit.chosen, "attrs": labels.attrs, "objs": labels.objs}
        about |= {"width": width, "bias": choose_bias(validation, labels) if isinstance(validation, Summary) else None}
        return cls(about | more, cell.point_map, fit.method, cell.tensor(labels.mask("train")), fit.candidates("test"))

    @torch.inference_mode()
    def guesses(self, vectors: NDArray[np.float32], k: int, bias: float | None = None) -> list[list[Guess]]:
        """Each vector's `k` best, or as many as compete; with the calibrated bias, unless another is given.

        Raises:
            InputError: If the vectors have another width.
        """
        attrs, objs, width = self.about["attrs"], self.about["objs"], self.about["width"]
        if vectors.shape[1] != width:
            raise InputError(f"the embeddings are {vectors.shape[1]} wide, and those that were fitted {width}.")
        points, k = self.point_map.points(torch.tensor(vectors, dtype=torch.float64)), min(k, self.seen.numel())
        if self.about["task"] != "czsl":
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
        """The content of its file.

        Raises:
            InputError: If its method has more than tensors.
        """
        require_savable(self.about["method"])
        tensors = {f"method.{name}": getattr(self.method, name) for name in _tensor_names(type(self.method))}
        tensors |= {"seen": self.seen, "candidates": self.candidates}
        if whitening := self.point_map.whitening:
            tensors |= {"whitening.mean": whitening.mean, "whitening.matrix": whitening.matrix}
        place = {name: getattr(self.point_map, name) for name in ("name", "curvature", "scale")}
        metadata = {_VERSION: str(FORMAT_VERSION), _HEADER: json.dumps({**self.about, "geometry": place})}
        return safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, metadata)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a file. It cannot make any code run.

        Raises:
            InputError: If it is missing, damaged, or of another format.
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
            return cls._assembled(json.loads(metadata[_HEADER]), tensors)
        except (safetensors.SafetensorError, OSError, LookupError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"{path}: this is no file of `orch fit`, or it is damaged ({first_line(error)})."
            ) from None

    @classmethod
    def _assembled(cls, about: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        point_map, kind = PointMap(**about.pop("geometry")), resolve_name(METHODS[about["method"]].code)
        if "whitening.mean" in tensors:
            whitening = Whitening(point_map.geometry, tensors["whitening.mean"], tensors["whitening.matrix"])
            point_map = replace(point_map, whitening=whitening)
        method = kind(point_map.geometry, *(tensors[f"method.{name}"] for name in _tensor_names(kind)))
        fitted = cls(about, point_map, method, tensors["seen"], tensors["candidates"])
        fitted.guesses(np.ones((1, about["width"]), np.float32), 1)  # whether its parts fit together
        return fitted


def require_fitted_or_free(path: Path) -> None:
    """Refuse to write a fit over any other file, such as a model's weights."""
    require_replaceable(path, "a fitted file", starts_like(rb'(?s).{8}\{"__metadata__":\{.*"orch\.fitted":'))


def require_savable(method: str) -> None:
    """Refuse a method whose fit is no set of tensors."""
    if method not in METHODS or METHODS[method].zero_shot:
        savable = [name for name, entry in METHODS.items() if not entry.zero_shot]
        raise InputError(f"the method {method} cannot be saved. These can: {', '.join(savable)}.")


def _tensor_names(kind: type[Method]) -> list[str]:
    return [field.name for field in fields(kind) if field.name != "geometry"]
