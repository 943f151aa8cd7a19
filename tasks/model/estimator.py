"""The estimator behind a sweep's cells, `orch fit` and the classifier, with every choice on validation images.

It needs no torch, because it leaves the arithmetic to a `Scoring`. That works either on embeddings in this process, or
on image patches in the processes that hold an encoder. No choice depends on a test image.

A trial scores one candidate. For a setting given as `{tune: ...}`, each trial needs a fit of its own, and is run as a
cell is. Trials of a method's hyperparameters and of feasibility thresholds share one fit of the cell, so the estimator
runs those itself.

A fold is the cell's labels with some training images moved to `val`: all those of some pairs, which then stand for the
unseen pairs, and a share of the others. Settings, the bias and the calibration are chosen over several folds, and the
method is then fitted on all the training images.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import inf
from statistics import fmean, stdev
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from tasks.datasets.labels import NO_SPLIT, SPLITS, Labels, Split
from tasks.errors import NumericalError
from tasks.metrics import Metrics, Result
from tasks.metrics.bootstrap import Flags, Floats
from tasks.metrics.observations import Observation, Scored
from tasks.scoring.summary import Summary, best_of
from tasks.study.settings import Evaluation, Settings, fits_on_images
from tasks.study.tasks import TASKS

Candidate = Mapping[str, float]  # a value for each setting that is being chosen
THRESHOLD = "feasibility_threshold"  # the column of the results that holds the chosen threshold

_STEPS = 20  # how many feasibility thresholds are tried
_PARTS = 5  # each fold holds out one of so many parts of a pair's images
_PAIR_SHARE = 0.1  # holding out more pairs would make a fold's method much worse than the final one
_FEW_PAIRS = 50  # with fewer, each part is held out twice, so that more pairs get a turn
_MOST_IMAGES = 50_000  # in all folds together; a large dataset needs fewer folds, and has room for fewer


class Scoring(Protocol):
    """Fits methods and scores images for one cell."""

    labels: Labels

    def fit(self, evaluation: Evaluation, hyperparameters: Candidate) -> Any:
        """Return an evaluation's method, fitted on the training images."""

    def fallback_settings(self, evaluation: Evaluation) -> Candidate:
        """Return the hyperparameters that the method takes when validation data cannot choose them."""

    def scorable_pairs(self, evaluation: Evaluation) -> Flags:
        """Return an `(A, O)` mask of the pairs that the evaluation's method is able to score."""

    def feasibility(self) -> Floats:
        """Return the `(A, O)` feasibility of the pairs, which says how plausible each one is."""

    def observe(self, split: Split, fits: Sequence["Fit"]) -> list[Observation]:
        """Score a split's images with each fit's method and candidates, and return one observation for each fit."""

    def folds(self, *, with_pairs: bool) -> Sequence["Scoring"]:
        """Return a scoring of each fold of the training images. See `draw_folds`."""


@dataclass
class Fit:
    """One evaluation's fitted method.

    Attributes:
        scoring: What it was fitted by, and is scored by.
        allowed: `(A, O)` the pairs that the method can score and that are feasible.
        chosen: The method's hyperparameters, and its feasibility threshold if it has one.
        on_folds: The method with the same choices, fitted on each fold, if those have been needed.
        observations: The observation of each split that has been scored so far.
    """

    scoring: Scoring
    evaluation: Evaluation
    method: Any
    allowed: Flags
    chosen: dict[str, float]
    on_folds: Sequence["Fit"] = ()
    observations: dict[Split, Observation] = field(default_factory=dict)

    @classmethod
    def of(cls, scoring: Scoring, evaluation: Evaluation, chosen: dict[str, float]) -> "Fit":
        """Fit an evaluation's method with the `chosen` hyperparameters."""
        return cls(scoring, evaluation, scoring.fit(evaluation, chosen), scoring.scorable_pairs(evaluation), chosen)

    def candidates(self, split: Split) -> Flags:
        """Return an `(A, O)` mask of the pairs that compete for a split's images."""
        return self.allowed & self.scoring.labels.candidates(self.evaluation.world or "open", split)

    def scored(self, split: Split) -> Scored[Any]:
        """Return the scores of a split that `observe` has been given."""
        return Scored(self.evaluation, self.scoring.labels, split, self.observations[split])


def observe(split: Split, fits: Sequence[Fit]) -> list[Observation]:
    """Return each fit's observation of a split. No fit scores a split twice, and each scoring is asked once."""
    waiting = [fit for fit in fits if split not in fit.observations]
    for scoring in dict.fromkeys(fit.scoring for fit in waiting):
        asking = [fit for fit in waiting if fit.scoring is scoring]
        for fit, observation in zip(asking, scoring.observe(split, asking), strict=True):
            fit.observations[split] = observation
    return [fit.observations[split] for fit in fits]


class Estimator:
    """Fits and evaluates the methods of one cell, choosing on validation images whatever the settings leave open.

    Those are the images of `val` or, if that split cannot choose, the ones that folds of the training images hold out.
    Each step takes all the cell's evaluations at once, so that a `Scoring` can serve them in one pass over the images.
    """

    def __init__(self, settings: Settings, scoring: Scoring) -> None:
        self._settings, self._scoring, self._labels = settings, scoring, scoring.labels

    def fit(self, evaluations: Sequence[Evaluation]) -> list[Fit]:
        """Fit each evaluation's method. Its hyperparameters are chosen first, and then its feasibility threshold."""
        fits = [self._choose_hyperparameters(evaluation) for evaluation in evaluations]
        return self._choose_thresholds(fits) if self._settings["feasibility"] else fits

    def validating(self, fit: Fit) -> Sequence[Fit]:
        """Return the fits that validate a fit on their `val` images: itself, those on its folds, or none."""
        scorings = self._validators(fit.evaluation)
        if scorings == [self._scoring]:
            return [fit]
        fit.on_folds = fit.on_folds or [Fit.of(fold, fit.evaluation, fit.chosen) for fold in scorings]
        return fit.on_folds

    def bias_data(self, fits: Sequence[Fit]) -> list[list[Scored[Summary]]]:
        """Return the validation scores on which each fit's bias is chosen. There are none if it needs no bias."""

        def needs_bias(evaluation: Evaluation) -> bool:
            has_validation = evaluation.task_entry.predicts_pairs and evaluation.task_entry.can_choose(self._labels)
            return has_validation or has_unseen_candidates(self._labels, evaluation)

        return _validated([self.validating(fit) if needs_bias(fit.evaluation) else () for fit in fits])

    def evaluate(self, evaluations: Sequence[Evaluation], split: Split = "test") -> list[Result]:
        """Fit, and return each evaluation's result on a split. For `val`, it may be the mean over the folds."""
        fits = self.fit(evaluations)
        if split == "val":
            results = [Result(_mean(_measured(parts))) for parts in _validated(list(map(self.validating, fits)))]
        else:
            observe(split, fits)
            scored = zip(fits, self.bias_data(fits), strict=True)
            results = [replace(fit.scored(split), validation=validation).measure() for fit, validation in scored]
        return [replace(result, chosen=fit.chosen) for fit, result in zip(fits, results, strict=True)]

    def _validators(self, evaluation: Evaluation) -> Sequence[Scoring]:
        """Return the scorings whose `val` images choose for an evaluation."""
        if needs_folds(self._labels, self._settings, evaluation):
            return self._scoring.folds(with_pairs=has_unseen_candidates(self._labels, evaluation))
        return [self._scoring] if evaluation.task_entry.can_choose(self._labels) else []

    def _choose_hyperparameters(self, evaluation: Evaluation) -> Fit:
        """Return the fit of the method that does best on the validation images.

        The hyperparameters are chosen one after another. Until its turn, each has its starting value: on `val` the
        first of its candidates, and otherwise the method's own default, as folds are often too few to tell much.
        """
        axes = evaluation.method_entry.hyperparameters
        undecided = [axis for axis in axes if self._settings.get(axis.name) is None]
        validators = self._validators(evaluation) if undecided else []
        start = {axis.name: self._settings[axis.name] for axis in axes if axis not in undecided}
        if validators == [self._scoring]:
            start |= {axis.name: axis.candidates[0] for axis in undecided}
        elif undecided:
            fallback = self._scoring.fallback_settings(evaluation)
            start |= {a.name: fallback.get(a.name, a.candidates[len(a.candidates) // 2]) for a in undecided}
        if not validators:
            return Fit.of(self._scoring, evaluation, start)

        def trial(values: dict[str, float]) -> list[Fit]:
            return [Fit.of(validator, evaluation, values) for validator in validators]

        best = trial(start)
        for axis in undecided:
            others = (value for value in axis.candidates if value != start[axis.name])
            trials = [best, *(trial(best[0].chosen | {axis.name: value}) for value in others)]
            best = trials[_best(evaluation, _validated(trials), axis.least_gain)]
        if best[0].scoring is self._scoring:
            return best[0]
        return replace(Fit.of(self._scoring, evaluation, best[0].chosen), on_folds=best)

    def _choose_thresholds(self, fits: Sequence[Fit]) -> list[Fit]:
        """Return the fits, each restricted by the feasibility threshold that does best on the validation images."""
        scorings = dict.fromkeys(each.scoring for fit in fits for each in (fit, *self.validating(fit)))
        feasibility = {scoring: scoring.feasibility() for scoring in scorings}

        def restricted(fit: Fit, low: float, high: float = inf) -> Fit:
            """Return a fit without the unseen pairs whose feasibility is under `low`, or from `high` on."""
            within = (low <= feasibility[fit.scoring]) & (feasibility[fit.scoring] < high)
            allowed = fit.scoring.labels.mask("train") | (fit.allowed & within)
            on_folds = [restricted(each, low) for each in fit.on_folds]
            return Fit(fit.scoring, fit.evaluation, fit.method, allowed, fit.chosen | {THRESHOLD: low}, on_folds)

        def bands(fit: Fit, thresholds: Sequence[float]) -> list[Fit]:
            for_one_guess = replace(fit, evaluation=replace(fit.evaluation, top_k=()))
            return [restricted(for_one_guess, low, high) for low, high in pairwise([*thresholds, inf])]

        unseen = ~self._labels.mask("train")
        values = [_thresholds_of(feasibility[self._scoring][fit.allowed & unseen]) for fit in fits]
        banded = [[bands(part, own) for part in self.validating(fit)] for fit, own in zip(fits, values, strict=True)]
        observe("val", [band for parts in banded for part in parts for band in part])
        return [
            restricted(fit, own[_best(fit.evaluation, zip(*map(_under_each_threshold, parts), strict=True))])
            for fit, own, parts in zip(fits, values, banded, strict=True)
        ]


def _under_each_threshold(bands: Sequence[Fit]) -> list[Scored[Summary]]:
    """Return one fit's validation scores under each threshold, given that fit restricted to each band."""
    merged = _merge_bands(cast(list[Summary], observe("val", bands)))
    return [replace(bands[0].scored("val"), observation=summary) for summary in merged]


def _validated(groups: Sequence[Sequence[Fit]]) -> list[list[Scored[Any]]]:
    """Return each fit's scores of its `val` images, grouped as the fits are."""
    observe("val", [fit for fits in groups for fit in fits])
    return [[fit.scored("val") for fit in fits] for fits in groups]


def _measured(parts: Iterable[Scored[Any]]) -> list[Metrics]:
    """Return the metrics of each part, for one guess an image."""
    return [replace(part, evaluation=replace(part.evaluation, top_k=())).measure().metrics for part in parts]


def _mean(measured: Sequence[Metrics]) -> Metrics:
    """Return each metric's mean over the parts in which it is defined."""
    values = {name: [value for each in measured if (value := each[name]) is not None] for name in measured[0]}
    return {name: fmean(defined) if defined else None for name, defined in values.items()}


def _best(evaluation: Evaluation, scored: Iterable[Sequence[Scored[Any]]], least_gain: float = 0.0) -> int:
    """Return the index of the best candidate, given each one's scores of `val` or of every fold.

    The first candidate stays unless the best one beats it by `least_gain`, and by the standard error over the folds.
    """
    measured = list(map(_measured, scored))
    search = Search(evaluation.task)
    for parts in measured:
        search.record(_mean(parts))
    rivals = zip(*([part[search.criterion] for part in measured[index]] for index in (search.best(), 0)), strict=True)
    gains = [best - first for best, first in rivals if best is not None and first is not None]
    return search.best(max(least_gain, stdev(gains) / len(gains) ** 0.5 if len(gains) > 1 else 0))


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


def _thresholds_of(feasibility: Floats) -> list[float]:
    """Return the rising thresholds that drop about 0%, 5%, ... 95% of the pairs that have these feasibilities."""
    ranks = np.arange(_STEPS) * len(feasibility) // _STEPS
    return np.unique(np.sort(feasibility)[ranks]).tolist() if len(feasibility) else [-1.0]


def _merge_bands(bands: Sequence[Summary]) -> list[Summary]:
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
