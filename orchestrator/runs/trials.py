"""A tuned job's trials on the validation split, and the choice among them. Test data has no part in it."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.cache.store import Cache
from orchestrator.planning.plan import Cell, Job
from orchestrator.sources.base import Source
from tasks.catalog import CRITERIA, TUNABLE
from tasks.cell_data.inputs import Evaluation
from tasks.errors import NumericalError
from tasks.metrics import Result


class Trials:
    """Each trial is cached as soon as it ends, so a wider or an interrupted search repeats none."""

    def __init__(self, job: Job, source: Source, cache: Cache, *, force: bool) -> None:
        self.job, self._source, self._cache = job, source, cache
        self._scores: dict[tuple[str, Evaluation], float | None] = {}
        for cell in () if force else job.cell.trials:
            for evaluation in job.evaluations:
                if (result := cache.read_result(source.result_key(cell, evaluation, "val"))) is not None:
                    self._scores[cell.id, evaluation] = result.metrics.get(CRITERIA[evaluation.task])

    def lacking(self) -> list[Job]:
        """The trials that have yet to run."""
        jobs = (
            Job(cell, tuple(e for e in self.job.evaluations if (cell.id, e) not in self._scores))
            for cell in self.job.cell.trials
        )
        return [job for job in jobs if job.evaluations]

    def add(self, trial: Job, results: Sequence[Result]) -> None:
        """Keep a trial's results. One without metrics is of settings that admit no answer."""
        for evaluation, result in zip(trial.evaluations, results, strict=True):
            self._cache.write_result(self._source.result_key(trial.cell, evaluation, "val"), result)
            self._scores[trial.cell.id, evaluation] = result.metrics.get(CRITERIA[evaluation.task])

    def winners(self) -> list[Job]:
        """The untuned jobs that give the tuned one's results.

        Raises:
            NumericalError: If no trial has an answer.
        """
        cells = {(best := self._best(evaluation)).id: best for evaluation in self.job.evaluations}
        return [Job(cell, tuple(e for e in self.job.evaluations if self._best(e) is cell)) for cell in cells.values()]

    def annotate(self, evaluation: Evaluation, result: Result) -> Result:
        """A winner's result, with what was chosen and what was tried."""
        cells, best = self.job.cell.trials, self._best(evaluation)
        table = {name: [getattr(cell.settings, name) for cell in cells] for name in TUNABLE}
        table["metric"] = [CRITERIA[evaluation.task]] * len(cells)
        table["value"] = [self._scores[cell.id, evaluation] for cell in cells]
        table["chosen"] = [cell is best for cell in cells]
        chosen = {name: getattr(best.settings, name) for name, _ in self.job.cell.tuned}
        return replace(result, tables=result.tables | {"trials": table}, chosen=result.chosen | chosen)

    def _best(self, evaluation: Evaluation) -> Cell:
        scored = [(s, cell) for cell in self.job.cell.trials if (s := self._scores[cell.id, evaluation]) is not None]
        if not scored:
            raise NumericalError("none of the values to try gives a result; run one untuned to see why")
        return max(scored, key=lambda entry: entry[0])[1]
