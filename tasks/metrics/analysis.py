"""The metrics of the task `analysis`, which describe the training images and their primitives."""

from itertools import combinations, compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasks.datasets.labels import Concept
from tasks.fitting.training_set import TrainingSet
from tasks.geometry.mean import frechet_mean
from tasks.matrices import blocks_of, multiply
from tasks.metrics import Metrics, Result
from tasks.study.settings import Evaluation

_KINDS: tuple[Concept, ...] = ("attr", "obj")
_RANK_CUT = 1e-6  # singular values below this fraction of the largest count as zero
_MI_FLOOR = 1e-9  # keeps the mutual information finite when a canonical correlation is 1


class _ColumnSpace(NamedTuple):
    """A table's left singular vectors, as the columns of `basis`, and its `singular_values`. Zero ones are left out."""

    basis: Tensor
    singular_values: Tensor


def analyse(data: TrainingSet, evaluation: Evaluation) -> Result:
    """Measure the task `analysis`: variances, the dependence between primitives, and radii in a space that has them."""
    primitives, labels = data.primitives, data.labels
    geometry, points, base = primitives.geometry, primitives.points, primitives.base
    centre = frechet_mean(geometry, points)
    distances = [geometry.distance(centre, points[rows]) for rows in blocks_of(points)]
    metrics: Metrics = {"variance": float(torch.cat(distances).square().mean())}

    spaces: dict[str, _ColumnSpace] = {}
    for kind in _KINDS:
        vectors = primitives.coordinates(kind)
        metrics[f"variance_{kind}"] = float(vectors[primitives.present(kind)].square().sum(dim=1).mean())
        spaces[kind] = _space_of_repeated_rows(vectors, primitives.concepts(kind, primitives.seen_pairs))
    if evaluation.intrinsic_variance:
        weighted_centre = frechet_mean(geometry, points, primitives.weights)
        for kind in _KINDS:
            spreads = geometry.distance(weighted_centre, primitives.intrinsic(kind)[primitives.present(kind)])
            metrics[f"variance_{kind}_intrinsic"] = float(spreads.square().mean())
    sums, masses = primitives.pair_sums
    pairs = geometry.coordinates(base, sums / masses[:, None])
    spaces["pair"] = _column_space(pairs - pairs.mean(dim=0))
    metrics |= _dependence({name: spaces[name] for name in ("obj", "attr", "pair")})

    if (radii := geometry.radius(points)) is None:
        return Result(metrics)
    rows: list[tuple[str, str, float]] = []
    for kind, names in zip(_KINDS, (labels.attrs, labels.objs), strict=True):
        present = primitives.present(kind)
        concept_radii = geometry.radius(primitives.intrinsic(kind)[present])
        assert concept_radii is not None
        metrics[f"radius_{kind}"] = float(concept_radii.mean())
        rows += [(kind, *row) for row in zip(compress(names, present.tolist()), concept_radii.tolist(), strict=True)]
    metrics["radius_pair"] = float(radii.mean())
    rows += [("image", str(n), float(radius)) for n, radius in enumerate(np.percentile(radii.cpu(), range(101)))]
    columns = map(list, zip(*rows, strict=True))
    return Result(metrics, {"radii": dict(zip(("kind", "name", "radius"), columns, strict=True))})


def _dependence(spaces: dict[str, _ColumnSpace]) -> Metrics:
    """Return the RV coefficient and the mutual information between every two of some centred `(seen, d)` tables.

    Both are None if either table is constant.
    """
    correlation: Metrics = {}
    information: Metrics = {}
    for first, second in combinations(spaces, 2):
        rv = mi = None
        (basis, values), (other_basis, other_values) = spaces[first], spaces[second]
        if len(values) and len(other_values):
            # With X = U S V', <XX', YY'> = |S_x U_x' U_y S_y|^2, so no pairs-by-pairs Gram matrix is needed.
            overlaps = multiply(basis.T, other_basis)
            inner = (values[:, None] * overlaps * other_values).square().sum()
            rv = float(inner / (values.square().norm() * other_values.square().norm()))
            canonical = torch.linalg.svdvals(overlaps).clamp_max(1)
            mi = float(-0.5 * (1 - canonical**2 + _MI_FLOOR).log().sum())
        correlation[f"corr_{first}_{second}"], information[f"mi_{first}_{second}"] = rv, mi
    return correlation | information


def _column_space(table: Tensor) -> _ColumnSpace:
    basis, singular_values, _ = torch.linalg.svd(table, full_matrices=False)
    kept = singular_values > _RANK_CUT * singular_values[0]
    return _ColumnSpace(basis[:, kept], singular_values[kept])


def _space_of_repeated_rows(vectors: Tensor, rows: Tensor) -> _ColumnSpace:
    """Return the column space of the centred table `vectors[rows]`.

    A row that appears `m` times counts as much as one copy that is `sqrt(m)` times as long, so the decomposition needs
    only the distinct rows.
    """
    distinct, places, counts = rows.unique(return_inverse=True, return_counts=True)
    vectors, counts = vectors[distinct], counts[:, None].to(vectors.dtype)
    basis, singular_values = _column_space((vectors - (counts * vectors).sum(dim=0) / len(rows)) * counts.sqrt())
    return _ColumnSpace((basis / counts.sqrt())[places], singular_values)
