"""The estimator behind a sweep's cells, `orch fit` and the classifier. None of its choices depends on a test image.

The estimator needs no torch, because it leaves the arithmetic to a `Scoring`. That works either on embeddings in this
process, or on image patches in the processes that hold an encoder.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, cast

from tasks.datasets.labels import Labels, Split
from tasks.metrics import Result
from tasks.metrics.bootstrap import Flags, Floats
from tasks.metrics.observations import Observation, Scored
from tasks.model.search import Candidate, Search
from tasks.model.thresholds import THRESHOLD, Thresholds, merge_bands
from tasks.scoring.summary import Summary
from tasks.study.axes import AXES
from tasks.study.settings import Evaluation, Settings


class Question(NamedTuple):
    """A request to score images with a fitted method, where the pairs in the `(A, O)` mask `candidates` compete."""

    evaluation: Evaluation
    method: Any
    candidates: Flags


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

    def observe(self, split: Split, questions: Sequence[Question]) -> list[Observation]:
        """Score a split's images, and return one observation for each question."""


@dataclass
class Fit:
    """One evaluation's fitted method.

    Attributes:
        allowed: `(A, O)` the pairs that the method can score and that are feasible.
        chosen: The method's hyperparameters, and its feasibility threshold if it has one.
        observations: The observation of each split that has been scored so far.
    """

    evaluation: Evaluation
    method: Any
    allowed: Flags
    chosen: dict[str, float]
    observations: dict[Split, Observation] = field(default_factory=dict)

    def candidates(self, labels: Labels, split: Split) -> Flags:
        """Return an `(A, O)` mask of the pairs that compete for a split's images."""
        return self.allowed & labels.candidates(self.evaluation.world or "open", split)


class Estimator:
    """Fits and evaluates the methods of one cell, choosing on the validation split whatever the settings leave open.

    Each step takes all the cell's evaluations at once, so that a `Scoring` can serve them in one pass over the images.
    """

    def __init__(self, settings: Settings, scoring: Scoring) -> None:
        self._settings, self._scoring, self._labels = settings, scoring, scoring.labels

    def fit(self, evaluations: Sequence[Evaluation]) -> list[Fit]:
        """Fit each evaluation's method. Its hyperparameters are chosen first, and then its feasibility threshold."""
        fits = [self._choose_hyperparameters(evaluation) for evaluation in evaluations]
        return self._choose_thresholds(fits) if self._settings["feasibility"] else fits

    def observe(self, split: Split, fits: Sequence[Fit]) -> list[Observation]:
        """Return each fit's observation of a split. No fit scores a split twice."""
        if new := [fit for fit in fits if split not in fit.observations]:
            questions = [Question(fit.evaluation, fit.method, fit.candidates(self._labels, split)) for fit in new]
            for fit, observation in zip(new, self._scoring.observe(split, questions), strict=True):
                fit.observations[split] = observation
        return [fit.observations[split] for fit in fits]

    def calibration_data(self, fits: Sequence[Fit]) -> list[Observation | None]:
        """Return the validation observation on which each fit's bias is chosen, or None if it gets no bias."""
        tasks = [fit.evaluation.task_entry for fit in fits]
        wanted = [task.predicts_pairs and task.can_choose(self._labels) for task in tasks]
        self.observe("val", [fit for fit, is_wanted in zip(fits, wanted, strict=True) if is_wanted])
        return [fit.observations["val"] if is_wanted else None for fit, is_wanted in zip(fits, wanted, strict=True)]

    def evaluate(self, evaluations: Sequence[Evaluation], split: Split = "test") -> list[Result]:
        """Fit, and return each evaluation's result on a split."""
        fits = self.fit(evaluations)
        observed = zip(fits, self.observe(split, fits), self.calibration_data(fits), strict=True)
        return [
            replace(Scored(fit.evaluation, self._labels, split, observation, validation).measure(), chosen=fit.chosen)
            for fit, observation, validation in observed
        ]

    def _choose_hyperparameters(self, evaluation: Evaluation) -> Fit:
        """Return the fit of the method that does best on the validation split.

        The hyperparameters are chosen one after another. Until its turn, each has the first of its candidates.
        """
        allowed, values = self._scoring.scorable_pairs(evaluation), self._candidates(evaluation)

        def fitted(chosen: dict[str, float]) -> Fit:
            return Fit(evaluation, self._scoring.fit(evaluation, chosen), allowed, chosen)

        best = fitted({name: first for name, (first, *_) in values.items()})
        for name, (_, *others) in values.items():
            if others:
                fits = [best, *(fitted(best.chosen | {name: value}) for value in others)]
                search = self._search(evaluation, [fit.chosen for fit in fits], self.observe("val", fits))
                best = fits[search.best(AXES[name].least_gain)]
        return best

    def _candidates(self, evaluation: Evaluation) -> dict[str, Sequence[float]]:
        """Return the values that are worth fitting, for each of a method's hyperparameters."""
        values: dict[str, Sequence[float]] = {}
        for axis in evaluation.method_entry.hyperparameters:
            if (given := self._settings[axis.name]) is not None:
                values[axis.name] = [given]
            elif evaluation.task_entry.can_choose(self._labels):
                values[axis.name] = axis.candidates
            else:
                middle = axis.candidates[len(axis.candidates) // 2]
                values[axis.name] = [self._scoring.fallback_settings(evaluation).get(axis.name, middle)]
        return values

    def _choose_thresholds(self, fits: Sequence[Fit]) -> list[Fit]:
        """Return the fits, each restricted by the feasibility threshold that does best on the validation split."""
        feasibility, seen = self._scoring.feasibility(), self._labels.mask("train")
        searches = [(fit, Thresholds(feasibility, seen, fit.allowed)) for fit in fits]
        questions = [
            Question(replace(fit.evaluation, top_k=()), fit.method, band)
            for fit, thresholds in searches
            for band in thresholds.bands()
        ]
        answers, filtered = iter(cast(list[Summary], self._scoring.observe("val", questions))), []
        for fit, thresholds in searches:
            candidates = [{THRESHOLD: value} for value in thresholds.values]
            observed = merge_bands([next(answers) for _ in candidates])
            best = candidates[self._search(fit.evaluation, candidates, observed).best()]
            filtered.append(Fit(fit.evaluation, fit.method, thresholds.kept(best[THRESHOLD]), fit.chosen | best))
        return filtered

    def _search(
        self, evaluation: Evaluation, candidates: Sequence[Candidate], observed: Sequence[Observation]
    ) -> Search:
        """Return the finished search among the candidates, given each one's observation of the validation split."""
        search, plain = Search(evaluation.task, candidates), replace(evaluation, top_k=())
        for index, observation in enumerate(observed):
            search.record(index, Scored(plain, self._labels, "val", observation).measure().metrics)
        return search
