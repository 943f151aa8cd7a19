"""Scoring pairs by a weighted sum of two other scorers' scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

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

    def summarise_each(
        self, weightings: Sequence[Sequence[float]], true_pairs: Tensor, seen: Tensor, candidates: Tensor, *, k: int
    ) -> list[Summary]:
        """Return a summary without a softmax for each of several `weights`. Both parts are scored only once."""
        first, second = self.first.blocks(candidates), self.second.blocks(candidates)
        summarisers = [Summariser(true_pairs, seen, candidates, k=k, softmax=False) for _ in weightings]
        for rows in summarisers[0].row_blocks():
            parts = first(rows), second(rows)
            for summariser, weights in zip(summarisers, weightings, strict=True):
                summariser.add(rows, _mix(*parts, weights))
        return [summariser.summary() for summariser in summarisers]


def _mix(first: Tensor, second: Tensor, weights: Sequence[float]) -> Tensor:
    total = first.to(torch.promote_types(first.dtype, second.dtype)) * weights[0]
    return total.add_(second.reshape(total.shape), alpha=weights[1])
