"""Choosing settings: on validation images, or on folds of the training images. Every such choice is made here.

A trial scores one candidate. For a setting given as `{tune: ...}`, each trial needs a fit of its own, and is run as a
cell is. Trials of a method's hyperparameters and of feasibility thresholds share one fit of the cell, so the estimator
runs those itself.

A fold is the cell's labels with some training images moved to `val`: all those of some pairs, which then stand for the
unseen pairs, and a share of the others. Settings, the bias and the calibration are chosen over several folds, and the
method is then fitted on all the training images.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tasks.datasets.labels import NO_SPLIT, SPLITS, Labels
from tasks.errors import NumericalError
from tasks.metrics import Metrics
from tasks.metrics.bootstrap import Floats
from tasks.scoring.summary import Summary, best_of
from tasks.study.settings import Evaluation, Settings, fits_on_images
from tasks.study.tasks import TASKS

Candidate = Mapping[str, float]  # a value for each setting that is being chosen
THRESHOLD = "feasibility_threshold"  # the column of the results that holds the chosen threshold

_STEPS = 20
_PARTS = 5  # each fold holds out one of so many parts of a pair's images
_PAIR_SHARE = 0.1  # holding out more pairs would make a fold's method much worse than the final one
_FEW_PAIRS = 50  # with fewer, each part is held out twice, so that more pairs get a turn
_MOST_IMAGES = 50_000  # in all folds together; a large dataset needs fewer folds, and has room for fewer


class Search:
    """The scores of the candidates of one choice, in the order in which they were tried.

    Attributes:
        criterion: The metric to maximise: the first of the task's `criteria` that the validation images define.
        scores: The criterion's value for each candidate. It is None if the trial gave none.
    """

    def __init__(self, task: str) -> None:
        self._criteria = TASKS[task].criteria
        self.criterion, self.scores = self._criteria[0], list[float | None]()

    def record(self, metrics: Metrics) -> float | None:
        """Record and return the next candidate's score, given its metrics on the validation split."""
        self.criterion = next((name for name in self._criteria if metrics.get(name) is not None), self.criterion)
        self.scores.append(metrics.get(self.criterion))
        return self.scores[-1]

    def best(self, least_gain: float = 0.0) -> int:
        """Return the index of the candidate with the highest score. The first one wins a tie.

        The first candidate also wins if no other beats it by `least_gain`.

        Raises:
            NumericalError: If no trial gave a score.
        """
        answered = {place: score for place, score in enumerate(self.scores) if score is not None}
        if not answered:
            raise NumericalError("none of the values to try gives a result; run one untuned to see why")
        first, best = min(answered), max(answered, key=answered.__getitem__)
        return best if answered[best] - answered[first] >= least_gain else first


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


def needs_folds(labels: Labels, settings: Settings, evaluation: Evaluation) -> bool:
    """Return whether an evaluation is fitted on training images, and has no `val` split that can choose."""
    return fits_on_images(settings) and not evaluation.task_entry.can_choose(labels)


def has_unseen_candidates(labels: Labels, evaluation: Evaluation) -> bool:
    """Return whether unseen pairs compete in an evaluation, so that its folds have to hold out pairs."""
    return bool(evaluation.world and (labels.candidates(evaluation.world, "test") & ~labels.mask("train")).any())


def can_validate(labels: Labels, settings: Settings, evaluation: Evaluation) -> bool:
    """Return whether an evaluation has any images on which to choose a setting."""
    if needs_folds(labels, settings, evaluation):
        return any(draw_folds(labels, with_pairs=has_unseen_candidates(labels, evaluation)))
    return evaluation.task_entry.can_choose(labels)


def draw_folds(labels: Labels, *, with_pairs: bool) -> Iterator[Labels]:
    """Yield the folds of the training images. There are none if no image can be spared."""
    rows, seen = labels.rows("train"), labels.mask("train")
    pairs, clusters = labels.pairs[rows], rows if labels.clusters is None else labels.clusters[rows]
    _, firsts, members = np.unique(clusters, return_index=True, return_inverse=True)
    parts, spare = _parts(pairs)[firsts], _spare_pairs(seen)
    # Clusters that show several pairs, such as sites, may all begin in the same part. So they are dealt out in turn.
    mixed = np.unique(members[pairs != pairs[firsts][members]])
    parts[mixed] = np.arange(len(mixed)) % _PARTS
    wanted = _PARTS * (2 if with_pairs and seen.sum() < _FEW_PAIRS else 1)
    for number in range(np.clip(_MOST_IMAGES // len(rows), 1, wanted)):
        is_unseen = np.isin(pairs, next(spare) if with_pairs else [])
        is_trained = ~is_unseen & (parts[members] != number % _PARTS)
        splits = np.full_like(labels.splits, NO_SPLIT)
        splits[rows[~np.isin(members, members[is_trained])]] = SPLITS.index("val")
        splits[rows[is_trained]] = SPLITS.index("train")
        if is_trained.any() and len((fold := replace(labels, splits=splits, repeats={})).rows("val")):
            yield fold


def _parts(pairs: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the part of its pair's images that each image is in, or -1 if it is its pair's only one.

    A part is a run of consecutive rows, because neighbouring rows are often nearly the same picture.
    """
    order = pairs.argsort(kind="stable")
    start, end = (pairs[order].searchsorted(pairs, side) for side in ("left", "right"))
    parts = ((order.argsort() - start) * _PARTS // (end - start) + pairs) % _PARTS
    return np.where(end - start > 1, parts, -1)


def _spare_pairs(seen: NDArray[np.bool_]) -> Iterator[NDArray[np.int64]]:
    """Yield, for one fold after another, the seen pairs to hold out. Those that have had the fewest turns go first.

    Seen pairs link attributes to objects. A pair is spare if its two concepts stay linked through others, as only then
    can their effects be told apart. As in a split that orch makes, those are preferred whose concepts each keep two
    other pairs. If no pair is spare, one will do whose concepts each keep one.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import minimum_spanning_tree

    pairs, (attrs, objs), random = np.flatnonzero(seen), seen.nonzero(), np.random.RandomState(0)
    ends, size, turns = np.array([attrs, len(seen) + objs], np.int32), sum(seen.shape), np.zeros(len(pairs))
    others = np.minimum(seen.sum(axis=1)[attrs], seen.sum(axis=0)[objs]) - 1
    while True:
        urgency = (others > 1) + 1 / (1 + turns + random.rand(len(pairs)))
        tree = minimum_spanning_tree(coo_array((urgency, tuple(ends)), shape=(size, size)))
        is_spare, most = ~np.isin(urgency, tree.data), max(round(_PAIR_SHARE * len(pairs)), 1)
        if (is_spare & (others > 1)).any():
            is_spare &= others > 1
        elif not is_spare.any():
            is_spare, most = others > 0, 1
        chosen = np.flatnonzero(is_spare)[(-urgency[is_spare]).argsort()[:most]]
        turns[chosen] += 1
        yield pairs[chosen]
