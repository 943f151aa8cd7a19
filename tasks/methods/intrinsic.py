"""`int_prim`: primitives as points on the manifold."""

from torch import Tensor

from tasks.catalog import Concept
from tasks.cells.state import CellState


def concept_scores(cell: CellState, points: Tensor, kind: Concept) -> Tensor:
    """`s(x, mu_k)`."""
    return cell.geometry.pairwise_similarity(points, cell.primitives.intrinsic(kind))
