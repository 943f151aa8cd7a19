"""A scikit-learn style classifier that fits and predicts on the user's own arrays."""

from dataclasses import dataclass, fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import validate_data

from tasks.atomic import write_output
from tasks.datasets.labels import Labels, Split
from tasks.embeddings import Embeddings
from tasks.encoders.interface import flawed_rows
from tasks.errors import InputError, suggest
from tasks.model.estimator import can_validate
from tasks.model.fitted_model import FittedModel, Guess, fitted_bytes, load_fitted
from tasks.study.axes import AXES
from tasks.study.axis import Axis, Choice, Number, Tuned
from tasks.study.choices import NATIVE
from tasks.study.grid import evaluation_combinations, fit_combinations
from tasks.study.methods import METHODS
from tasks.study.settings import Evaluation, Settings

_METHODS = Choice(tuple(name for name, entry in METHODS.items() if not entry.prompts), takes_plugins=True)
# `method` and `curvature` are not in the table of axes. Describing them as axes lets `_check` validate them too.
_OWN_PARAMETERS = Axis(name="method", values=_METHODS), Axis(name="curvature", values=Number(above=0))


class _NotFittedError(InputError, NotFittedError):  # type: ignore[misc]  # scikit-learn has no type annotations
    """The classifier was used before it was fitted."""


class _BadValueError(InputError, ValueError):
    """A parameter or an array is not usable. scikit-learn's tools expect a `ValueError` for that."""


@dataclass(eq=False, repr=False, kw_only=True)
class PrimitiveClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier of attribute-object pairs, in which every combination competes (the open world).

    The parameters have the same names and meanings as the keys of an experiment in a sweep file.

    Attributes:
        curvature: The curvature of a hyperbolic encoder. Set it if the vectors are such an encoder's space coordinates.
        classes_: After fitting, the `(C, 2)` attribute and object of each pair that competes.
        attrs_: After fitting, the attributes in sorted order.
        objs_: After fitting, the objects in sorted order.
        feature_names_in_: After fitting on a data frame, its headings.
    """

    method: str = "gls_pair"
    geometry: str = "spherical"
    weighting: str | None = None
    whitening: str = "none"
    base_point: str = "weighted"
    feasibility: str = "none"
    shrinkage: float | None = None
    strength: float | None = None
    afr_gamma: float | None = None
    gls_shrinkage: float | None = None
    linear_penalty: float | None = None
    ridge_penalty: float | None = None
    knn_k: int | None = None
    curvature: float | None = None

    def fit(
        self, X: ArrayLike, y: ArrayLike, *, X_val: ArrayLike | None = None, y_val: ArrayLike | None = None
    ) -> Self:
        """Fit on `(n, d)` vectors `X` and `(n, 2)` labels `y`, whose columns are the attribute and the object.

        The bias, the method's setting, the feasibility threshold and the probabilities' calibration are chosen on
        `X_val` and `y_val` if those contain both seen and unseen pairs. Otherwise those are not used; all is chosen
        on pairs and rows that are held out of `X` in turn, and the method is then fitted on all of `X`.

        Raises:
            InputError: If a parameter or an array is not usable.
        """
        given: dict[Split, tuple[Any, Any]] = {"train": (X, y)}
        if X_val is not None or y_val is not None:
            given["val"] = X_val, y_val
        checker = PrimitiveClassifier()  # it learns the columns of `X`, so a fit that fails leaves `self` as it was
        vectors = {split: checker._vectors(rows, reset=split == "train") for split, (rows, _) in given.items()}
        pairs = np.concatenate([_pairs(names, len(vectors[split])) for split, (_, names) in given.items()])
        splits = [split for split, rows in vectors.items() for _ in rows]
        try:
            labels = Labels.from_names(pairs[:, 0].tolist(), pairs[:, 1].tolist(), splits)
        except InputError as error:
            raise _BadValueError(str(error)) from None
        evaluation = Evaluation("czsl", self.method, "open")
        settings = self._settings(evaluation)
        for name, value in settings.items():
            if AXES[name].needs_validation and value and not can_validate(labels, settings, evaluation):
                raise _BadValueError(f"{name} needs more rows, or X_val and y_val with both seen and unseen pairs.")
        curvature = _plain(self.curvature)
        native = "euclidean" if curvature is None else "hyperbolic"
        embeddings = Embeddings(labels, np.concatenate(list(vectors.values())), native, curvature)
        about = {"curvature": curvature, "feature_names": list(getattr(checker, "feature_names_in_", ())) or None}
        return self._set_fitted(FittedModel.fit(settings, evaluation, embeddings, {}, **about))

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the `(n, 2)` predicted attributes and objects. A `robustness` fit gives None for every attribute."""
        return _label_array([guesses[0][:2] if guesses else (None, None) for guesses in self.predict_top(X, 1)])

    def predict_top(self, X: ArrayLike, k: int = 3) -> list[list[Guess]]:
        """Return the `k` best pairs for each vector, as guesses with an `attr`, `obj`, `seen` and `score`."""
        if k < 1:
            raise _BadValueError(f"k must be 1 or more, not {k}.")
        return self._model().guesses(self._vectors(X), k)

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the `(n, C)` probabilities of the pairs, in the order of `classes_`."""
        return np.concatenate([block.classes for block in self._model().probabilities(self._vectors(X))])

    def predict_attr_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the `(n, A)` probabilities of the attributes, in the order of `attrs_`."""
        if not self._model().predicts_pairs:
            raise _BadValueError("a fit of the task robustness predicts no attributes.")
        return np.concatenate([block.attrs for block in self._model().probabilities(self._vectors(X))])

    def predict_obj_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the `(n, O)` probabilities of the objects, in the order of `objs_`."""
        return np.concatenate([block.objs for block in self._model().probabilities(self._vectors(X))])

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the fraction of vectors, from 0 to 1, whose attribute and object are both predicted correctly.

        A `robustness` fit predicts only objects, so only objects count, and `y` may hold just the objects.
        """
        predicted = self.predict(X)
        if self._model().predicts_pairs:
            right = (predicted == _pairs(y, len(predicted))).all(axis=1)
        else:
            pairs = _pairs([[obj, obj] for obj in np.asarray(y)] if np.ndim(y) == 1 else y, len(predicted))
            right = predicted[:, 1] == pairs[:, 1].astype(str)
        return float(np.average(right, weights=None if sample_weight is None else np.asarray(sample_weight, float)))

    def set_params(self, **parameters: Any) -> Self:
        """Change parameters for the next fit.

        Raises:
            InputError: If the classifier has no parameter of one of these names.
        """
        for name in parameters:
            if name not in self.get_params():
                raise _BadValueError(f"unknown parameter {name!r}. {suggest(name, self.get_params())}")
        return super().set_params(**parameters)

    def save(self, path: str | Path) -> None:
        """Write the fitted model to `path`, in the same format as `orch fit`.

        Raises:
            InputError: If the path holds a file that is not as orch wrote it.
        """
        write_output(Path(path).expanduser(), fitted_bytes(self._model()))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Load a fitted classifier from a file that `save` or `orch fit` wrote."""
        fitted = load_fitted(Path(path).expanduser())
        curvature = fitted.about.get("curvature", fitted.point_map.curvature)
        known = fitted.about["settings"] | {"method": fitted.about["method"], "curvature": curvature}
        return cls(**{f.name: known[f.name] for f in fields(cls) if known.get(f.name) is not None})._set_fitted(fitted)

    def _set_fitted(self, fitted: FittedModel) -> Self:
        self.fitted_, self.chosen_, self.bias_ = fitted, fitted.about["chosen"], fitted.about["bias"]
        self.attrs_, self.objs_ = tuple(fitted.about["attrs"]), tuple(fitted.about["objs"])
        attrs, objs = fitted.grid.split(fitted.classes.numpy())
        names = self.attrs_ if fitted.predicts_pairs else (None,)
        labels = _label_array([(label,) for label in (*names, *self.objs_)])[:, 0]
        self.classes_ = labels[np.column_stack([attrs, len(names) + objs])]
        self.n_features_in_ = fitted.about["width"]
        if headings := fitted.about.get("feature_names"):
            self.feature_names_in_ = np.array(headings, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    def _vectors(self, given: Any, *, reset: bool = False) -> NDArray[np.float32]:
        """Return the argument `X` as an `(n, d)` array. Unless `reset` is set, its columns must be the fitted ones."""
        array = given.detach().cpu().float().numpy() if isinstance(given, torch.Tensor) else given
        try:
            vectors = validate_data(self, array, reset=reset, dtype=np.float32, order="C", ensure_all_finite=False)
        except (TypeError, ValueError) as error:
            raise _BadValueError(str(error)) from None
        for row, flaw in flawed_rows(vectors).items():
            raise _BadValueError(f"row {row} of X {flaw}.")
        return vectors

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output, tags.target_tags.single_output = True, False
        return tags

    def _model(self) -> FittedModel:
        if not hasattr(self, "fitted_"):
            raise _NotFittedError("call `fit` first.")
        return self.fitted_

    def _settings(self, evaluation: Evaluation) -> Settings:
        """Check the parameters against the table of axes, and return the settings of the cell that they describe."""
        given = {name: _plain(value) for name, value in self.get_params().items()}
        for axis in (*_OWN_PARAMETERS, *AXES.values()):
            if given.get(axis.name) is not None or axis.name == "method":
                _check(axis, given[axis.name])
        asked = {name: axis.default if given.get(name) is None else (given[name],) for name, axis in AXES.items()}
        shared, _ = next(fit_combinations(asked, [evaluation]))
        values = next(evaluation_combinations(asked, shared, evaluation))
        for name, value in values.items():
            if isinstance(value, Tuned):
                raise _BadValueError(f"these parameters need a number for {name}. Only a sweep can choose one.")
        return Settings(**values)


def _check(axis: Axis, value: Any) -> None:
    """Raise an `InputError` if `value` is invalid for `axis`, or needs an encoder or prompts, which arrays lack."""
    if isinstance(axis.values, Number):
        if value not in axis.values:
            raise _BadValueError(f"{axis.name} must be {axis.values}, not {value!r}.")
    elif axis.values.takes_plugins and ":" in str(value):
        try:
            resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            raise _BadValueError(f"cannot import the {axis.name} {value}: {error}") from None
    elif value not in (names := [name for name in axis.values.names if name not in (NATIVE, *axis.text_values)]):
        raise _BadValueError(f"unknown {axis.name} {str(value)!r}. {suggest(str(value), names)}")


def _plain(value: Any) -> Any:
    """Return a NumPy scalar as the Python value that it stands for, and any other value as it is."""
    return value.item() if isinstance(value, np.generic) else value


def _label_array(pairs: list[tuple[Any, ...]]) -> NDArray[Any]:
    """Return tuples of labels as the rows of an array, without turning numbers or None into text."""
    return np.array(pairs, dtype=None if len({type(label) for pair in pairs for label in pair}) == 1 else object)


def _pairs(given: Any, count: int) -> NDArray[Any]:
    """Validate the argument `y`, and return it as a `(count, 2)` array of plain Python labels."""
    pairs = np.asarray(given).astype(object) if hasattr(given, "shape") else np.array(given, object)
    if pairs.shape != (count, 2):
        raise _BadValueError(
            f"y must hold an attribute and an object for each of {count:,} rows, but has the shape {pairs.shape}."
        )
    pairs = np.vectorize(_plain, otypes=[object])(pairs)
    if any(set(map(type, column)) not in ({str}, {int}, {bool}) for column in pairs.T):
        raise _BadValueError("each column of y must hold texts alone, or whole numbers alone, with none missing.")
    return pairs
