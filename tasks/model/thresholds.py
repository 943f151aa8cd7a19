"""Candidate feasibility thresholds: cut-offs below which an unseen pair is dropped as implausible."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tasks.metrics.bootstrap import Flags, Floats
from tasks.scoring.summary import Summary, best_of

THRESHOLD = "feasibility_threshold"  # the column of the results that holds the chosen threshold

_STEPS = 20


@dataclass(frozen=True)
class Thresholds:
    """The pairs that compete under a threshold of feasibility. Seen pairs are never dropped.

    Attributes:
        feasibility: `(A, O)` how plausible each pair is.
        seen: `(A, O)` whether a pair has a training image.
        allowed: `(A, O)` whether a pair could compete without a threshold.
    """

    feasibility: Floats
    seen: Flags
    allowed: Flags

    def values(self) -> list[float]:
        """Return the thresholds that drop about 0%, 5%, ... 95% of the allowed unseen pairs, in rising order."""
        unseen = np.sort(self.feasibility[self.allowed & ~self.seen])
        return np.unique(unseen[np.arange(_STEPS) * len(unseen) // _STEPS]).tolist() if len(unseen) else [-1.0]

    def kept(self, threshold: float) -> Flags:
        """Return an `(A, O)` mask of the pairs that compete under `threshold`."""
        return self.seen | (self.allowed & (self.feasibility >= threshold))

    def bands(self, values: Sequence[float]) -> list[Flags]:
        """Return one `(A, O)` mask, called a band, for each of some rising thresholds.

        A band holds all seen pairs, and the unseen pairs whose feasibility lies between its threshold and the next.
        Scoring the bands and combining them with `merge_bands` visits each unseen pair once, not once per threshold.
        """
        return [self.seen | (self.kept(low) & ~self.kept(top)) for low, top in pairwise([*values, np.inf])]


def merge_bands(bands: Sequence[Summary]) -> list[Summary]:
    """Combine the bands' summaries into one summary per threshold, which covers its own band and all higher ones."""
    merged = [bands[-1]]
    for band in reversed(bands[:-1]):
        best = merged[-1]
        pairs, scores = best_of([best.unseen_pairs, band.unseen_pairs], [best.unseen_scores, band.unseen_scores], 1)
        merged.append(replace(best, unseen_pairs=pairs, unseen_scores=scores))
    return merged[::-1]
