"""Candidate feasibility thresholds: cut-offs below which an unseen pair is dropped as implausible."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tasks.metrics.bootstrap import Floats
from tasks.scoring.summary import Summary, best_of

THRESHOLD = "feasibility_threshold"  # the column of the results that holds the chosen threshold

_STEPS = 20


def thresholds_of(feasibility: Floats) -> list[float]:
    """Return the rising thresholds that drop about 0%, 5%, ... 95% of the pairs that have these feasibilities."""
    ranks = np.arange(_STEPS) * len(feasibility) // _STEPS
    return np.unique(np.sort(feasibility)[ranks]).tolist() if len(feasibility) else [-1.0]


def merge_bands(bands: Sequence[Summary]) -> list[Summary]:
    """Return a summary for each threshold, which covers its own band and all higher ones.

    A threshold's band holds all seen pairs, and the unseen pairs whose feasibility lies between it and the next.
    Scoring the bands visits each unseen pair once, not once for each threshold.
    """
    merged = [bands[-1]]
    for band in reversed(bands[:-1]):
        best = merged[-1]
        pairs, scores = best_of([best.unseen_pairs, band.unseen_pairs], [best.unseen_scores, band.unseen_scores], 1)
        merged.append(replace(best, unseen_pairs=pairs, unseen_scores=scores))
    return merged[::-1]
