"""Choosing, on the validation split, how feasible an unseen pair must be to compete."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tasks.datasets.labels import Labels
from tasks.metrics.bootstrap import Flags, Floats
from tasks.metrics.observations import criterion
from tasks.scoring.summary import Summary

_STEPS = 20


class Thresholds:
    """Those that drop about 0%, 5%, ... 95% of the unseen pairs that are `allowed`. Seen pairs are never dropped."""

    def __init__(self, feasibility: Floats, labels: Labels, allowed: Flags) -> None:
        self._feasibility, self._labels, self._seen, self._allowed = feasibility, labels, labels.mask("train"), allowed
        unseen = np.sort(feasibility[allowed & ~self._seen])
        self._values = np.unique(unseen[np.arange(_STEPS) * len(unseen) // _STEPS]) if len(unseen) else np.array([-1.0])

    def kept(self, threshold: float) -> Flags:
        """`(A, O)` the pairs that compete."""
        return self._seen | (self._allowed & (self._feasibility >= threshold))

    def bands(self) -> list[Flags]:
        """The seen pairs, with the unseen ones from each threshold up to the next. So each of those is scored once."""
        tops = np.append(self._values[1:], np.inf)
        return [self._seen | (self.kept(low) & ~self.kept(top)) for low, top in zip(self._values, tops, strict=True)]

    def choose(self, summaries: Sequence[Summary]) -> float:
        """The best by `auc_exact`, and the lowest of equals, from the validation split's summary for each band."""
        best, values = summaries[-1], []
        for band in reversed(summaries):
            tied = (band.unseen_scores == best.unseen_scores) & (band.unseen_pairs < best.unseen_pairs)
            better = (band.unseen_scores > best.unseen_scores) | tied
            best = replace(
                best,
                unseen_pairs=np.where(better, band.unseen_pairs, best.unseen_pairs),
                unseen_scores=np.where(better, band.unseen_scores, best.unseen_scores),
            )
            values.append(criterion(best, self._labels))
        return float(self._values[np.argmax(values[::-1])])
