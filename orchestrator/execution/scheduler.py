"""Scheduling a sweep's work, so that each cell starts as soon as its embeddings exist."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import nullcontext

from orchestrator import events
from orchestrator.events import Progress
from orchestrator.execution.cells import CellRunner, Executor, Fit
from orchestrator.execution.computing import Computed
from orchestrator.execution.embedding_stage import EmbeddingStage
from orchestrator.execution.notices import Notices
from orchestrator.execution.pooled import PatchExecutor
from orchestrator.execution.reading import VectorReader
from orchestrator.execution.workplace import Encoders, Workplace
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import EncodedSource, Shortfall
from orchestrator.sources.scores import ScoresSource
from tasks.errors import first_few

_EARLY_ROWS = 5


def execute(reader: VectorReader, workplace: Workplace) -> None:
    """Run every work unit that is pending in the reader's tracker, and record its results or failure there.

    Raises:
        StorageError: If a result cannot be stored.
    """
    tracker = reader.tracker
    with events.progress("Cells", tracker.count(), "cells", waits=True) as meter:
        try:
            _Scheduler(reader, workplace.notices, meter).run(
                [s for s, units in tracker.pending.items() if units], workplace
            )
        finally:
            tracker.recorder.hardware |= workplace.hardware()


class _ScoresExecutor(Executor):
    """Measures given scores in a thread of the driver, as their file may be too large to send to a worker."""

    def __init__(self, source: ScoresSource) -> None:
        self._source = source

    async def compute(self, fits: Sequence[Fit]) -> AsyncGenerator[Computed, None]:
        for fit in fits:
            began = time.monotonic()
            yield Computed(await asyncio.to_thread(self._source.results, fit.unit), time.monotonic() - began)


class _Scheduler(EmbeddingStage):
    """The embedding stage of a sweep, which runs each cell once the images that it reads are embedded."""

    def __init__(self, reader: VectorReader, notices: Notices, meter: Progress) -> None:
        super().__init__(reader.tracker.sources)
        self._reader, self._tracker, self._meter = reader, reader.tracker, meter
        self._cells = CellRunner(self._tracker, notices, meter)
        self._started_early: set[WorkUnit] = set()
        self._tracker.recorder.embedding = self.embedded

    def _shortfall(self, subject: Subject, source: EncodedSource) -> Shortfall:
        return source.shortfall(self._tracker.pending[subject], force=self._tracker.force)

    def _vectors_changed(self, subject: Subject) -> None:
        self._tracker.look_up(subject)
        self._meter.total = self._tracker.ended + self._tracker.count()

    def _use_early(self, subject: Subject, units: list[WorkUnit]) -> None:
        waiting = set(self._waiting(subject))
        if ready := [unit for unit in units if unit in waiting and not self._sources[subject].needs_patches(unit)]:
            self._started_early.update(ready)
            self._group.create_task(self._run(self._sources[subject], ready))

    async def _use(self, subject: Subject) -> None:
        if units := [unit for unit in self._waiting(subject) if not self._sources[subject].needs_patches(unit)]:
            await self._run(self._sources[subject], units)

    async def _run(self, source: Source, units: Sequence[WorkUnit]) -> None:
        """Run work units. If an encoder is still at work after them, save and show their results at once."""
        if isinstance(source, ScoresSource):
            await self._cells.run(nullcontext(_ScoresExecutor(source)), units)
        else:
            await self._cells.run(self._workplace.executor(self._reader, source, units), units)
        if self._loaded_models:
            self._tracker.recorder.save("running")
            if lines := await asyncio.to_thread(self._tracker.headlines, units):
                events.note(f"Finished so far, and ready for `orch report`:{first_few(lines, limit=_EARLY_ROWS)}")

    def _waiting(self, subject: Subject) -> list[WorkUnit]:
        """Return a subject's pending work units, without those that are running already."""
        return [unit for unit in self._tracker.pending[subject] if unit not in self._started_early]

    async def _use_model(self, encoders: Encoders, source: EncodedSource, units: Sequence[WorkUnit]) -> None:
        for unit in units:  # a model holds the prompts of one cell at a time
            await self._cells.run(nullcontext(PatchExecutor(encoders, self._sender_of(source), source)), [unit])

    def _fail(self, subjects: Sequence[Subject], error: Exception) -> None:
        self._tracker.fail([unit for subject in subjects for unit in self._waiting(subject)], error)
