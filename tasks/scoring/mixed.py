"""Scoring pairs by a weighted sum of other scorers' scores."""

from collections.abc import Sequence

from torch import Tensor

from tasks.scoring.scorer import BlockScores, Scorer


class MixedScorer(Scorer):
    """The scorer for the sum of `weight * score` over some `(weight, scorer)` parts, one block of images at a time."""

    def __init__(self, parts: Sequence[tuple[float, Scorer]]) -> None:
        self._parts = parts

    def blocks(self, mask: Tensor) -> BlockScores:
        (first_weight, first), *others = ((weight, scorer.blocks(mask)) for weight, scorer in self._parts)

        def scores_of(rows: slice) -> Tensor:
            total = first(rows).mul_(first_weight)
            for weight, other in others:
                total = total.add(other(rows).reshape(total.shape), alpha=weight)
            return total

        return scores_of
