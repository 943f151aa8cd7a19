"""Scoring pairs by a weighted sum of two other scorers' scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from tasks.scoring.product import parts_of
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
