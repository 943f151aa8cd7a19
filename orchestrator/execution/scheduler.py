"""Running a sweep's passes and cells together, so that each cell starts as soon as its embeddings exist."""

import asyncio
from collections.abc import Sequence

from orchestrator import events
from orchestrator.execution.backend import Backend, Encoders, task_group
from orchestrator.execution.cells import CellRunner
from orchestrator.execution.embedding import Embedding
from orchestrator.execution.passes import Pass
from orchestrator.execution.pooled import PooledScoring
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.runs.work_tracker import WorkTracker
from orchestrator.sources.encoded import CacheMisses
from tasks.errors import first_few

_EARLY_ROWS = 5


async def execute(tracker: WorkTracker, passes: Sequence[Pass], backend: Backend) -> None:
    """Run the passes and every work unit that is pending in the tracker, and record the results or failures there.

    Raises:
        StorageError: If a result cannot be stored.
    """
    embedded = {each.subject for this in passes for each in this.misses}
    with events.progress("Cells", tracker.count(), "cells", waits=True) as meter:
        try:
            async with task_group() as group:
                scheduler = _Scheduler(tracker, backend, CellRunner(tracker, backend, meter), group)
                scheduler.ready(
                    [u for subject, units in tracker.pending.items() if subject not in embedded for u in units]
                )
                await scheduler.run(passes)
                scheduler.is_embedding = False
        finally:
            tracker.recorder.hardware |= backend.hardware()


class _Scheduler(Embedding):
    """A runner of passes that starts each work unit in `group` once its vectors are stored."""

    def __init__(self, tracker: WorkTracker, backend: Backend, cells: CellRunner, group: asyncio.TaskGroup) -> None:
        super().__init__(backend)
        self._tracker, self._cells, self._group = tracker, cells, group
        self._started, self._has_shown_results = set[WorkUnit](), False
        self.is_embedding, tracker.recorder.embedding = True, self.timings

    def ready(self, units: Sequence[WorkUnit]) -> None:
        by_subject: dict[Subject, list[WorkUnit]] = {}
        for unit in units:
            if unit not in self._started and not self._tracker.sources[unit.cell.subject].needs_patches(unit):
                self._started.add(unit)
                by_subject.setdefault(unit.cell.subject, []).append(unit)
        for subject, same in by_subject.items():
            self._group.create_task(self._run_cells(subject, same))

    async def pool(self, encoders: Encoders, network: str, misses: CacheMisses) -> None:
        for unit in misses.pooled:  # a device holds the prompts of one cell at a time
            if unit in self._tracker.pending[misses.subject]:
                await self._cells.run(unit, PooledScoring(encoders, network, misses.source, unit).compute)

    def fail(self, subjects: Sequence[Subject], error: Exception) -> None:
        super().fail(subjects, error)
        self._tracker.fail(
            [u for each in subjects for u in self._tracker.pending[each] if u not in self._started], error
        )

    async def _run_cells(self, subject: Subject, units: Sequence[WorkUnit]) -> None:
        """Run work units. If embedding goes on after them, save the run; the first time, show their results too."""
        await self._cells.run_all(self._tracker.sources[subject], units)
        if self.is_embedding:
            self._tracker.recorder.save("running")
            if not self._has_shown_results and (lines := self._tracker.headlines(units)):
                self._has_shown_results = True
                events.note(f"The first results are ready for `orch report`:{first_few(lines, limit=_EARLY_ROWS)}")
