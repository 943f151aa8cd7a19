"""Tracks the trials of a tuned work unit on the validation split, and picks the best. Test data plays no part."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.base import Source
from tasks.metrics import Result
from tasks.model.search import Search
from tasks.study.axes import TUNABLE
from tasks.study.settings import Evaluation


class Trials:
    """The trials of one tuned work unit, with a `Search` for each evaluation.

    Each trial is cached as it ends, so a later search does not repeat it.
    """

    def __init__(self, unit: WorkUnit, source: Source, *, force: bool) -> None:
        self.unit, self._source, self._cells = unit, source, unit.cell.trials
        self._searches = {evaluation: Search(evaluation.task, unit.cell.candidates) for evaluation in unit.evaluations}
        self._places = {cell.id: place for place, cell in enumerate(self._cells)}
        for place, cell in () if force else enumerate(self._cells):
            for evaluation, search in self._searches.items():
                if (result := source.cache.read_result(source.result_key(cell, evaluation, "val"))) is not None:
                    search.record(place, result.metrics)

    def lacking(self) -> list[WorkUnit]:
        """Return the trials that have yet to run."""
        units = (
            WorkUnit(
                cell, tuple(evaluation for evaluation, search in self._searches.items() if place not in search.scores)
            )
            for place, cell in enumerate(self._cells)
        )
        return [unit for unit in units if unit.evaluations]

    def add(self, trial: WorkUnit, results: Sequence[Result]) -> None:
        """Cache and record a trial's results. A result has no metrics if the trial's settings gave no answer."""
        for evaluation, result in zip(trial.evaluations, results, strict=True):
            self._source.cache.write_result(self._source.result_key(trial.cell, evaluation, "val"), result)
            self._searches[evaluation].record(self._places[trial.cell.id], result.metrics)

    def winners(self) -> list[WorkUnit]:
        """Return a work unit for each winning trial, holding the evaluations for which that trial is best.

        Raises:
            NumericalError: If no trial has an answer.
        """
        won: dict[int, list[Evaluation]] = {}
        for evaluation, search in self._searches.items():
            won.setdefault(search.best(), []).append(evaluation)
        return [WorkUnit(self._cells[place], tuple(evaluations)) for place, evaluations in won.items()]

    def annotate(self, evaluation: Evaluation, result: Result) -> Result:
        """Return a winning trial's result with the chosen values and the table of all trials added."""
        search, places = self._searches[evaluation], range(len(self._cells))
        best = search.best()
        table = {name: [cell.settings[name] for cell in self._cells] for name in TUNABLE}
        table["metric"] = [search.criterion for _ in places]
        table["value"] = [search.scores[place] for place in places]
        table["chosen"] = [place == best for place in places]
        chosen = {**result.chosen, **search.candidates[best]}
        return replace(result, tables=result.tables | {"trials": table}, chosen=chosen)
