"""`zs_pair` and `zs_prim`: similarity to the embeddings of prompts."""

from torch import Tensor

from tasks.catalog import Concept
from tasks.cells.state import CellState
from tasks.scoring.product import ProductScorer


def pair_scores(cell: CellState, points: Tensor) -> ProductScorer:
    """`s(x, text(a, o))`."""
    geometry = cell.geometry
    return ProductScorer(geometry.as_query(points), lambda pairs: geometry.as_key(cell.text_points("pair", pairs)))


def concept_scores(cell: CellState, points: Tensor, kind: Concept) -> Tensor:
    """`s(x, text(k))`."""
    return cell.geometry.pairwise_similarity(points, cell.text_points(kind))
