"""Choosing among candidate settings on the validation split. Every such choice in orch is made here.

A trial scores one candidate. The trials of a key with `{tune: ...}` each need a fit of their own, and Ray Tune runs
them. Those of a method's own candidates and of feasibility thresholds share one fit, so the estimator runs them itself.
"""

from collections.abc import Mapping, Sequence

from tasks.errors import NumericalError
from tasks.metrics import Metrics
from tasks.study.tasks import TASKS

Candidate = Mapping[str, float]  # a value for each setting that is being chosen


class Search:
    """The candidates of one choice, and the scores of those that have been tried.

    Attributes:
        criterion: The metric to maximise.
        candidates: The settings to try.
        scores: The criterion of each tried candidate, by its place. It is None for one that admits no answer.
    """

    def __init__(self, task: str, candidates: Sequence[Candidate]) -> None:
        self.criterion, self.candidates = str(TASKS[task].criterion), candidates
        self.scores: dict[int, float | None] = {}

    def record(self, place: int, metrics: Metrics) -> None:
        """Keep the outcome of one candidate's trial, given its metrics on the validation split."""
        self.scores[place] = metrics.get(self.criterion)

    def best(self) -> int:
        """Return the place of the candidate with the highest score. Of equally good ones, the first is taken.

        Raises:
            NumericalError: If no trial has an answer.
        """
        answered = {place: score for place, score in sorted(self.scores.items()) if score is not None}
        if not answered:
            raise NumericalError("none of the values to try gives a result; run one untuned to see why")
        return max(answered, key=answered.__getitem__)
