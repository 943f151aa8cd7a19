"""Choosing among candidate settings on validation images. Every such choice in orch is made here.

A trial scores one candidate. For a setting given as `{tune: ...}`, each trial needs a fit of its own, and is run as a
cell is. Trials of a method's hyperparameters and of feasibility thresholds share one fit of the cell, so the estimator
runs those itself.
"""

from collections.abc import Mapping

from tasks.errors import NumericalError
from tasks.metrics import Metrics
from tasks.study.tasks import TASKS

Candidate = Mapping[str, float]  # a value for each setting that is being chosen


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
