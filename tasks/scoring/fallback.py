"""Scoring the pairs that one scorer cannot judge by another."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tasks.blocks import row_blocks
from tasks.scoring.ranking import pair_numbers
from tasks.scoring.scorer import BlockScores, Scorer


@dataclass(frozen=True)
class FallbackScorer(Scorer):
    """The scorer that takes `main` for the pairs in the `(A, O)` mask `known`, and `other` for the rest.

    Such a pair lies as far above or below the image's best known pair as it does for `other`, times `weight`. So it
    wins exactly where it wins for `other` alone.
    """

    main: Scorer
    other: Scorer
    known: Tensor
    weight: float

    def blocks(self, mask: Tensor) -> BlockScores:
        every, known, wanted = torch.ones_like(mask), self.known.flatten(), pair_numbers(mask)
        main, other = self.main.blocks(every), self.other.blocks(every)

        def best_known(scores: Tensor) -> Tensor:
            return scores.masked_fill(~known, -torch.inf).amax(dim=1, keepdim=True)

        def some_scores(rows: slice) -> Tensor:
            first, second = main(rows).flatten(1), other(rows).flatten(1)
            fallback = best_known(first) + self.weight * (second - best_known(second))
            return torch.where(known, first, fallback).index_select(1, wanted)

        def scores_of(rows: slice) -> Tensor:
            # The caller's block may suit the few pairs of a closed world, but every pair is scored here.
            steps = row_blocks(rows.stop - rows.start, mask.numel(), mask.device)
            return torch.cat([some_scores(slice(rows.start + s.start, rows.start + s.stop)) for s in steps])[:, None]

        return scores_of
