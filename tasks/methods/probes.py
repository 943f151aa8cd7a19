"""The baselines `linear_probe` and `ridge_probe`: one linear model for the attributes, and one for the objects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from tasks.datasets.labels import Concept
from tasks.fitting.logistic import fit_logistic
from tasks.fitting.training_set import TrainingSet
from tasks.methods.base import Additive, products, saved_as


@dataclass(frozen=True)
class _Linear(Additive):
    """Scores that are linear in a point.

    Attributes:
        centre: The `(d,)` point from which points are measured.
        attrs: The `(A, d)` coefficients of the attributes.
        attr_intercepts: Their `(A,)` intercepts.
        objs: The `(O, d)` coefficients of the objects.
        obj_intercepts: Their `(O,)` intercepts.
    """

    centre: Tensor = saved_as("centre")
    attrs: Tensor = saved_as("attrs")
    attr_intercepts: Tensor = saved_as("attr_intercepts")
    objs: Tensor = saved_as("objs")
    obj_intercepts: Tensor = saved_as("obj_intercepts")

    @classmethod
    def _of(cls, data: TrainingSet, solve: Callable[[Concept], tuple[Tensor, Tensor]]) -> Self:
        """Build the method from `solve`, which returns coefficients and intercepts for the standardised features."""
        (attrs, attr_intercepts), (objs, obj_intercepts) = solve("attr"), solve("obj")
        centre, scale = data.features.centre, data.features.scale
        return cls(data.geometry, centre, attrs / scale, attr_intercepts, objs / scale, obj_intercepts)

    def concept_scores(self, points: Tensor) -> tuple[Tensor, ...]:
        attrs, objs = products(points, lambda block: block - self.centre, self.attrs, self.objs)
        return attrs + self.attr_intercepts, objs + self.obj_intercepts


class LinearProbe(_Linear):
    """Scores a concept by its log-probability under a weighted multinomial logistic regression."""

    @classmethod
    def fit(cls, data: TrainingSet, *, linear_penalty: float) -> Self:
        return cls._of(data, lambda kind: fit_logistic(data.features, kind, linear_penalty))

    @classmethod
    def fallback_settings(cls, data: TrainingSet) -> dict[str, float]:
        return {"linear_penalty": 1e-4}

    def concept_scores(self, points: Tensor) -> tuple[Tensor, ...]:
        return tuple(logits.log_softmax(dim=1) for logits in super().concept_scores(points))


class RidgeProbe(_Linear):
    """Scores a concept by the output of a weighted ridge regression on one-hot labels."""

    @classmethod
    def fit(cls, data: TrainingSet, *, ridge_penalty: float) -> Self:
        """Fit with a penalty of `ridge_penalty` times the mean eigenvalue of the features' weighted covariance."""
        variances, axes = data.features.spectrum
        penalised = variances + ridge_penalty * (float(variances.mean()) or 1.0)

        def solve(kind: Concept) -> tuple[Tensor, Tensor]:
            shares, sums = data.features.class_moments(kind)
            return sums @ axes / penalised @ axes.T, shares

        return cls._of(data, solve)
