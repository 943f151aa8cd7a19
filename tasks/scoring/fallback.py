"""Scoring the pairs that one scorer cannot judge by another."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tasks.scoring.ranking import pair_numbers
from tasks.scoring.scorer import BlockScores, Scorer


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
