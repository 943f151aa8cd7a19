"""Scoring pairs with two other scorers: by a weighted sum, or by the second where the first cannot judge."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from tasks.scoring.product import parts_of
from tasks.scoring.ranking import pair_numbers
from tasks.scoring.scorer import BlockScores, Scorer, Summariser
from tasks.scoring.summary import Summary


@dataclass(frozen=True)
class MixedScorer(Scorer):
    """The scorer for `weights[0] * first + weights[1] * second`, one block of images at a time."""

    first: Scorer
    second: Scorer
    weights: Sequence[float]

    def blocks(self, mask: Tensor) -> BlockScores:
        first, second = self.first.blocks(mask), self.second.blocks(mask)
        return lambda rows: _mix(first(rows), second(rows), self.weights)

    def summarise(
        self, true_pairs: Tensor, seen: Tensor, candidates: Tensor, *, k: int = 1, softmax: bool = True
    ) -> Summary:
        return self.summarise_each([self.weights], true_pairs, seen, candidates, k=k, softmax=softmax)[0]

    def summarise_each(
        self,
        weightings: Sequence[Sequence[float]],
        true_pairs: Tensor,
        seen: Tensor,
        candidates: Tensor,
        *,
        k: int,
        softmax: bool = False,
    ) -> list[Summary]:
        """Return a summary for each of several `weights`. `first` and `second` are scored only once."""

        def summarise(part: Tensor) -> list[Summary]:
            first, second = self.first.blocks(part), self.second.blocks(part)
            summarisers = [Summariser(true_pairs, seen, part, k=k, softmax=softmax) for _ in weightings]
            for rows in summarisers[0].row_blocks():
                scores = first(rows), second(rows)
                for summariser, weights in zip(summarisers, weightings, strict=True):
                    summariser.add(rows, _mix(*scores, weights))
            return [summariser.summary() for summariser in summarisers]

        return reduce(lambda *both: list(map(Summary.joined, *both)), map(summarise, parts_of(candidates)))


def _mix(first: Tensor, second: Tensor, weights: Sequence[float]) -> Tensor:
    total = first.to(torch.promote_types(first.dtype, second.dtype)) * weights[0]
    return total.add_(second.reshape(total.shape), alpha=weights[1])


@dataclass(frozen=True)
class FallbackScorer(Scorer):
    """The scorer that takes `main` for the pairs in the `(A, O)` mask `known`, and `other` for the rest.

    Such a pair lies as far above or below the image's best known candidate as it does for `other`, times `weight`.
    So it wins exactly where it wins for `other` alone.
    """

    main: Scorer
    other: Scorer
    known: Tensor
    weight: float

    def blocks(self, mask: Tensor) -> BlockScores:
        main, other, known = self.main.blocks(mask), self.other.blocks(mask), self.known.flatten()[pair_numbers(mask)]

        def best_known(scores: Tensor) -> Tensor:
            return scores.masked_fill(~known, -torch.inf).amax(dim=1, keepdim=True)

        def scores_of(rows: slice) -> Tensor:
            first, second = main(rows).flatten(1), other(rows).flatten(1)
            return torch.where(known, first, best_known(first) + self.weight * (second - best_known(second)))[:, None]

        return scores_of
