"""`gls_pair`: the Mahalanobis distance from an image's Log to the sum of two least-squares effects."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from tasks.cell_data.inputs import Evaluation
from tasks.cell_data.state import CellState
from tasks.methods.base import Method, products
from tasks.scoring.composed import ComposedScorer

SHRINKAGES = (0.01, 0.03, 0.1, 0.3, 0.6, 0.9, 1.0)


@dataclass(frozen=True)
class LeastSquares(Method):
    """`-1/2 (z - b)' P (z - b)` for `b = b_a + b_o`, without its term `z' P z`, which all pairs share.

    Attributes:
        attrs: `(A, d)` the effects `b_a`.
        attr_keys: The same times the precision `P`.
    """

    base: Tensor
    attrs: Tensor
    objs: Tensor
    attr_keys: Tensor
    obj_keys: Tensor
    shrinkage: Tensor

    @classmethod
    def fit(cls, cell: CellState, evaluation: Evaluation) -> list[Self]:
        fit = cell.regression
        if (given := cell.settings.gls_shrinkage) is not None:
            shrinkages = [given]
        elif cell.labels.can_choose(evaluation.task):
            shrinkages = list(SHRINKAGES)
        else:
            shrinkages = [max(fit.oracle_shrinkage(), SHRINKAGES[0])]
        keys = [[fit.precision_times(effects, share) for effects in (fit.attrs, fit.objs)] for share in shrinkages]
        return [
            cls(
                cell.geometry,
                cell.primitives.base,
                fit.attrs,
                fit.objs,
                attr_keys,
                obj_keys,
                attr_keys.new_tensor(share),
            )
            for (attr_keys, obj_keys), share in zip(keys, shrinkages, strict=True)
        ]

    def scorer(self, points: Tensor) -> ComposedScorer:
        cross = -self.attr_keys @ self.objs.T
        return ComposedScorer(cross, torch.ones_like(cross), points.new_ones(len(points)), *self._terms(points))

    def object_scores(self, points: Tensor) -> Tensor:
        return self._terms(points)[1]

    def chosen(self) -> dict[str, float]:
        return {"gls_shrinkage": float(self.shrinkage)}

    def _terms(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The score of each effect alone."""
        attrs, objs = products(points, partial(self.geometry.log_coordinates, self.base), self.attr_keys, self.obj_keys)
        vecdot = torch.linalg.vecdot
        return attrs - vecdot(self.attrs, self.attr_keys) / 2, objs - vecdot(self.objs, self.obj_keys) / 2
