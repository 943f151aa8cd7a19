"""`int_prim`: primitives as points on the manifold."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from tasks.cell_data.inputs import Evaluation
from tasks.cell_data.state import CellState
from tasks.methods.base import Additive, products


@dataclass(frozen=True)
class IntrinsicConcepts(Additive):
    """`s(x, mu_k)`."""

    attrs: Tensor
    objs: Tensor

    @classmethod
    def fit(cls, cell: CellState, evaluation: Evaluation) -> list[Self]:
        return [cls(cell.geometry, cell.primitives.intrinsic("attr"), cell.primitives.intrinsic("obj"))]

    def concept_scores(self, points: Tensor) -> tuple[Tensor, ...]:
        return products(points, self.geometry.as_query, *map(self.geometry.as_key, (self.attrs, self.objs)))
