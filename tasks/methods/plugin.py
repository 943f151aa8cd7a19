"""Running a plug-in as a method.

The plug-in's class must have `fit(primitives)`, and `concept_scores(points, kind)` or `pair_scores(points)`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Self

import torch
from torch import Tensor

from tasks.blocks import row_blocks
from tasks.errors import InputError
from tasks.fitting.training_set import TrainingSet
from tasks.methods.base import Method
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.scorer import BlockScores, Scorer


@dataclass(frozen=True)
class PluginMethod(Method):
    """A fitted instance of the user's class, adapted to `Method`. `shape` counts the attributes and the objects."""

    plugin: Any
    shape: tuple[int, int]

    @classmethod
    def fit(cls, data: TrainingSet, *, reference: str) -> Self:
        plugin = resolve_name(reference)()
        plugin.fit(data.primitives)
        return cls(data.geometry, plugin, data.labels.shape)

    def scorer(self, points: Tensor) -> Scorer:
        if hasattr(self.plugin, "pair_scores"):
            return _BlockScorer(self, points)
        return AdditiveScorer(self._call("concept_scores", self.shape[:1], points, "attr"), self.object_scores(points))

    def object_scores(self, points: Tensor) -> Tensor:
        """Return `(n, O)` object scores. Without `concept_scores`, an object gets the score of its best pair."""
        if hasattr(self.plugin, "concept_scores"):
            return self._call("concept_scores", self.shape[1:], points, "obj")
        return torch.cat([block.amax(dim=1) for block in self.pair_blocks(points)])

    def pair_blocks(self, points: Tensor) -> Iterator[Tensor]:
        """Yield the plug-in's `(images, A, O)` pair scores, a few images at a time."""
        for rows in row_blocks(len(points), self.shape[0] * self.shape[1], points.device):
            yield self._call("pair_scores", self.shape, points[rows])

    def _call(self, name: str, shape: tuple[int, ...], points: Tensor, *others: str) -> Tensor:
        """Call the plug-in's method `name`, and check that it returns usable scores of shape `(n, *shape)`."""
        scores = torch.as_tensor(getattr(self.plugin, name)(points, *others), dtype=torch.float64, device=points.device)
        if scores.shape != (wanted := (len(points), *shape)) or not (scores < torch.inf).all():
            found = f"they are of shape {tuple(scores.shape)}" if scores.shape != wanted else "some are NaN or +inf"
            raise InputError(
                f"{type(self.plugin).__name__}.{name} must return finite scores of shape {wanted}, or -inf for what "
                f"is never to be predicted, but {found}."
            )
        return scores


class _BlockScorer(Scorer):
    """The scorer for a plug-in that has `pair_scores`."""

    def __init__(self, method: PluginMethod, points: Tensor) -> None:
        self._method, self._points = method, points

    def blocks(self, mask: Tensor) -> BlockScores:
        def scores_of(rows: slice) -> Tensor:
            scores = torch.cat([block[:, mask] for block in self._method.pair_blocks(self._points[rows])])
            return scores[:, None]

        return scores_of
