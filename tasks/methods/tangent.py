"""`gde_pair` and `gde_prim`: primitives as vectors in the tangent space at the base point."""

import torch
from torch import Tensor

from tasks.blocks import blocks_of
from tasks.catalog import Concept
from tasks.cells.state import CellState
from tasks.geometry.base import unit
from tasks.scoring.composed import ComposedScorer


def pair_scores(cell: CellState, points: Tensor) -> ComposedScorer:
    """`s(x, Exp_base(v_a + v_o))`, from the products of `x` with the base point and each primitive."""
    geometry, base = cell.geometry, cell.primitives.base
    attrs, objs = cell.primitives.tangent("attr"), cell.primitives.tangent("obj")
    lengths = torch.cdist(geometry.coordinates(base, attrs), -geometry.coordinates(base, objs))
    alpha, beta = geometry.key_coefficients(base, lengths, (attrs @ base)[:, None] + objs @ base)
    queries = geometry.as_query(points)
    return ComposedScorer(alpha, beta, queries @ base, queries @ attrs.T, queries @ objs.T)


def concept_scores(cell: CellState, points: Tensor, kind: Concept) -> Tensor:
    """`cos(Log_base x, v_k)`, in the tangent inner product."""
    geometry, base = cell.geometry, cell.primitives.base
    directions = unit(geometry.coordinates(base, cell.primitives.tangent(kind)))
    scores = points.new_empty(len(points), len(directions))
    for rows in blocks_of(points):
        scores[rows] = unit(geometry.coordinates(base, geometry.log(base, points[rows]))) @ directions.T
    return scores
