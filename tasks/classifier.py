"""Fitting and predicting on one's own arrays, in scikit-learn's manner."""

import uuid
import warnings
from dataclasses import dataclass, fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from tasks import catalog
from tasks.cell_data.inputs import Embeddings, Evaluation, Settings
from tasks.cell_data.state import CellState
from tasks.cells.estimator import Estimator
from tasks.cells.saved_model import Fitted, Guess, require_fitted_or_free
from tasks.datasets.labels import Labels, Split
from tasks.diagnostics import whitening_warning
from tasks.encoders.interface import flawed_rows
from tasks.errors import InputError, suggest

_CHOICES = {
    "method": [name for name, entry in catalog.METHODS.items() if not entry.zero_shot],
    "geometry": list(catalog.GEOMETRIES),
    "weighting": [name for name in catalog.WEIGHTINGS if not catalog.is_aligned(name)],
    "whitening": catalog.WHITENINGS,
    "base_point": catalog.BASE_POINTS,
    "feasibility": catalog.FEASIBILITIES,
}


@dataclass(eq=False, kw_only=True)
class PrimitiveClassifier:
    """Recognises attribute-object pairs in the open world. Its parameters are an experiment's keys.

    Attributes:
        curvature: Give it if the vectors are the space coordinates of a hyperbolic encoder.
    """

    method: str = "gls_pair"
    geometry: str = "spherical"
    weighting: str = "uniform"
    whitening: str = "none"
    base_point: str = "weighted"
    feasibility: str = "none"
    shrinkage: float | None = None
    strength: float | None = None
    gls_shrinkage: float | None = None
    curvature: float | None = None

    @torch.inference_mode()
    def fit(
        self, X: ArrayLike, y: ArrayLike, *, X_val: ArrayLike | None = None, y_val: ArrayLike | None = None
    ) -> Self:
        """Fit on `(n, d)` vectors and their `(n, 2)` attributes and objects.

        Validation data with both seen and unseen pairs chooses the bias, the shrinkage and the feasibility threshold.

        Raises:
            InputError: If a parameter or an array is not usable.
        """
        given: dict[Split, tuple[Any, Any]] = {"train": (X, y)}
        if X_val is not None or y_val is not None:
            given["val"] = X_val, y_val
        vectors = {split: _vectors(rows) for split, (rows, _) in given.items()}
        pairs = np.concatenate([_pairs(names, len(vectors[split])) for split, (_, names) in given.items()])
        if len(widths := {rows.shape[1] for rows in vectors.values()}) > 1:
            raise InputError("X and X_val are not equally wide.")
        splits = [split for split, rows in vectors.items() for _ in rows]
        labels = Labels.from_names(pairs[:, 0].tolist(), pairs[:, 1].tolist(), splits)
        settings = self._settings()
        if settings.feasibility and not labels.can_choose():
            raise InputError("feasibility needs X_val and y_val, with both seen and unseen pairs.")
        if warning := whitening_warning(settings, labels, min(widths)):
            warnings.warn(warning, stacklevel=3)  # the decorator is one level
        native = "euclidean" if self.curvature is None else "hyperbolic"
        embeddings = Embeddings(labels, np.concatenate(list(vectors.values())), native, self.curvature)
        cell = CellState(settings, embeddings, {}, torch.device("cpu"))
        return self._take(
            Fitted.of(
                Estimator.fit(cell, Evaluation("czsl", self.method, "open")), widths.pop(), curvature=self.curvature
            )
        )

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """`(n, 2)` each vector's attribute and object. A `robustness` fit has None for every attribute."""
        pairs = [guesses[0][:2] for guesses in self.predict_top(X, 1)]
        return np.array(pairs, dtype=None if type(pairs[0][0]) is type(pairs[0][1]) else object)

    def predict_top(self, X: ArrayLike, k: int = 3) -> list[list[Guess]]:
        """Each vector's `k` best pairs, each with its `attr`, `obj`, `seen` and `score`."""
        if k < 1:
            raise InputError(f"k must be 1 or more, not {k}.")
        return self._model().guesses(_vectors(X), k)

    def score(self, X: ArrayLike, y: ArrayLike) -> float:
        """The share of vectors whose whole pair is predicted, from 0 to 1.

        A `robustness` fit predicts objects alone, so only they count, and `y` may be the objects without attributes.
        """
        predicted = self.predict(X)
        if self._model().about["task"] == "robustness":
            objects = _pairs([[obj, obj] for obj in np.asarray(y)] if np.ndim(y) == 1 else y, len(predicted))[:, 1]
            return float((predicted[:, 1] == objects.astype(str)).mean())
        return float((predicted == _pairs(y, len(predicted))).all(axis=1).mean())

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters, by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **parameters: Any) -> Self:
        """Change parameters for the next fit."""
        for name, value in parameters.items():
            if name not in self.get_params():
                raise InputError(f"unknown parameter {name!r}. {suggest(name, self.get_params())}")
            setattr(self, name, value)
        return self

    def save(self, path: str | Path) -> None:
        """Write the fit, in the format of `orch fit`.

        Raises:
            InputError: If the path holds another kind of file.
        """
        content, target = self._model().to_bytes(), Path(path).expanduser()
        require_fitted_or_free(target)
        (partial := target.with_name(f".{uuid.uuid4().hex}.part")).write_bytes(content)
        partial.replace(target)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """A fitted classifier, from a file of `save` or of `orch fit`."""
        fitted = Fitted.load(Path(path).expanduser())
        known = fitted.about["settings"] | {
            "method": fitted.about["method"],
            "curvature": fitted.about.get("curvature", fitted.point_map.curvature),
        }
        return cls(**{f.name: known[f.name] for f in fields(cls) if known.get(f.name) is not None})._take(fitted)

    def _take(self, fitted: Fitted) -> Self:
        self.fitted_, self.chosen_, self.bias_ = fitted, fitted.about["chosen"], fitted.about["bias"]
        self.attrs_, self.objs_ = tuple(fitted.about["attrs"]), tuple(fitted.about["objs"])
        return self

    def _model(self) -> Fitted:
        if not hasattr(self, "fitted_"):
            raise InputError("call `fit` first.")
        return self.fitted_

    def _settings(self) -> Settings:
        for name, choices in _CHOICES.items():
            value = str(getattr(self, name))
            if name in ("method", "weighting") and ":" in value:
                try:
                    resolve_name(value)
                except (ImportError, AttributeError, ValueError) as error:
                    raise InputError(f"cannot import the {name} {value}: {error}") from None
            elif value not in choices:
                raise InputError(f"unknown {name} {value!r}. {suggest(value, choices)}")
        usual = catalog.usual_numbers(self.geometry)
        shrinkage, strength = (
            usual[n] if getattr(self, n) is None else getattr(self, n) for n in ("shrinkage", "strength")
        )
        positive = all(number is None or 0 < number < np.inf for number in (self.gls_shrinkage, self.curvature))
        if not (positive and 0 <= shrinkage <= 1 and 0 <= strength < np.inf and (self.gls_shrinkage or 1) <= 1):
            raise InputError(
                "shrinkage must be 0 to 1, gls_shrinkage above 0 to 1, strength 0 or more, curvature above 0."
            )
        axes = (self.geometry, self.weighting, self.whitening, self.base_point)
        feasibility = None if self.feasibility == "none" else self.feasibility
        return Settings(*axes, None, shrinkage, strength, self.gls_shrinkage, feasibility)


def _vectors(given: Any) -> NDArray[np.float32]:
    try:
        vectors = np.asarray(
            given.detach().cpu().float() if isinstance(given, torch.Tensor) else given, dtype=np.float32
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"X must be an array of numbers: {error}") from None
    if vectors.ndim != 2 or not vectors.size:
        raise InputError(f"X must have a row for each image, but has the shape {vectors.shape}.")
    if flaws := flawed_rows(vectors):
        raise InputError("row {} of X {}.".format(*next(iter(flaws.items()))))
    return np.ascontiguousarray(vectors)  # torch refuses a reversed view


def _pairs(given: Any, count: int) -> NDArray[Any]:
    if (pairs := np.asarray(given).astype(object) if hasattr(given, "shape") else np.array(given, object)).shape != (
        count,
        2,
    ):
        raise InputError(
            f"y must hold an attribute and an object for each of {count:,} rows, but has the shape {pairs.shape}."
        )
    pairs = np.vectorize(lambda label: label.item() if isinstance(label, np.generic) else label, otypes=[object])(pairs)
    if any(set(map(type, column)) not in ({str}, {int}, {bool}) for column in pairs.T):
        raise InputError("each column of y must hold texts alone, or whole numbers alone, with none missing.")
    return pairs
