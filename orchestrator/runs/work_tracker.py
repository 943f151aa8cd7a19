"""Tracks which work units of a sweep still lack results. A new result goes to the cache, then to the run's folder."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from orchestrator.cache.store import Cache
from orchestrator.planning.plan import Cell, Subject, WorkUnit
from orchestrator.runs.record import RunStatus
from orchestrator.runs.recorder import Recorder
from orchestrator.runs.trials import Trials
from orchestrator.sources.base import Source, diagnose
from tasks.metrics import Result
from tasks.study.settings import Evaluation


class WorkTracker:
    """Tracks the unfinished work units of each subject that has a source. With `force`, cached results are ignored.

    Attributes:
        pending: The work units of each subject that still lack results.
        ended: How many work units have finished or failed in this run.
        trials_run: How many trials of tuned work units this run has computed.
    """

    def __init__(
        self,
        units: Mapping[Subject, Sequence[WorkUnit]],
        sources: Mapping[Subject, Source],
        cache: Cache,
        recorder: Recorder,
        *,
        force: bool,
    ) -> None:
        self.sources, self.recorder, self.force = sources, recorder, force
        self.pending: dict[Subject, list[WorkUnit]] = {}
        self.ended = self.trials_run = 0
        self._units, self._cache = units, cache
        for subject in filter(sources.__contains__, units):
            self.pending[subject] = []
            for unit in units[subject]:
                found = {} if force else {each: self._cached(unit.cell, each) for each in unit.evaluations}
                cached = {evaluation: result for evaluation, result in found.items() if result is not None}
                recorder.add(unit.cell, cached)
                if missing := tuple(evaluation for evaluation in unit.evaluations if evaluation not in cached):
                    self.pending[subject].append(WorkUnit(unit.cell, missing))

    def diagnose(self) -> list[str]:
        """Return warnings about the embeddings of the selected subjects."""
        subjects = [subject for subject in self._units if subject in self.sources]
        return [warning for s in subjects for warning in diagnose(self.sources[s], self._units[s])]

    def close(self, status: RunStatus) -> None:
        """Save the run for the last time, first restoring from the cache any outcomes files that were deleted."""
        for subject, units in self._units.items():
            for unit in units if subject in self.sources else ():
                for evaluation in unit.evaluations:
                    self.recorder.restore(unit.cell, evaluation, partial(self._cached, unit.cell, evaluation))
        self.recorder.save(status)

    def _cached(self, cell: Cell, evaluation: Evaluation) -> Result | None:
        return self._cache.read_result(self.sources[cell.subject].result_key(cell, evaluation))

    def headlines(self, units: Iterable[WorkUnit]) -> list[str]:
        """Return a line with the headline metric of each evaluation of the work units that has a cached result."""
        lines = []
        for cell, evaluation in ((unit.cell, each) for unit in units for each in unit.evaluations):
            metrics = result.metrics if (result := self._cached(cell, evaluation)) else {}
            if defined := [name for name in evaluation.task_entry.headlines if metrics.get(name) is not None]:
                world = f" in the {evaluation.world} world" if evaluation.world else ""
                lines.append(f"{cell.label}: {evaluation.method} has {defined[0]} {metrics[defined[0]]:.2f}{world}")
        return lines

    def count(self) -> int:
        """Return how many work units are pending."""
        return sum(map(len, self.pending.values()))

    def trials(self, unit: WorkUnit) -> Trials:
        """Return the trials of a tuned work unit, with the cached ones already recorded."""
        return Trials(unit, self.sources[unit.cell.subject], force=self.force)

    def finish(self, unit: WorkUnit, results: Sequence[Result], seconds: float) -> None:
        """Cache and record a work unit's results, and take it off the pending list."""
        by_evaluation = dict(zip(unit.evaluations, results, strict=True))
        for evaluation, result in by_evaluation.items():
            self._cache.write_result(self.sources[unit.cell.subject].result_key(unit.cell, evaluation), result)
        self.recorder.add(unit.cell, by_evaluation, seconds=seconds)
        self.pending[unit.cell.subject].remove(unit)
        self.ended += 1
        self.recorder.save_if_due()

    def fail(self, units: Iterable[WorkUnit], error: BaseException) -> None:
        """Record that those of the work units that are still pending failed, and take them off that list."""
        if failed := [unit for unit in units if unit in self.pending[unit.cell.subject]]:
            self.recorder.fail([unit.cell for unit in failed], error)
            for unit in failed:
                self.pending[unit.cell.subject].remove(unit)
            self.ended += len(failed)
            self.recorder.save_if_due()
