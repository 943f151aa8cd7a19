"""Scheduling a sweep's work, so that each cell starts as soon as its embeddings exist."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import asdict

from orchestrator import events
from orchestrator.events import Progress
from orchestrator.execution.actor_pool import ActorPool
from orchestrator.execution.cells import CellRunner
from orchestrator.execution.embedding_stage import EmbeddingStage
from orchestrator.execution.pooled import pooled_results
from orchestrator.execution.reading import VectorReader
from orchestrator.execution.tune_driver import Tuning
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.ray_options import RayOptions
from orchestrator.runs.work_tracker import WorkTracker
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import EncodedSource, Shortfall
from tasks.errors import first_few

_EARLY_ROWS = 5


def execute(tracker: WorkTracker, reader: VectorReader, options: RayOptions) -> None:
    """Run every pending work unit, and record its results or failure in `tracker`. Ray must be running.

    Raises:
        StorageError: If a result cannot be stored.
    """
    with events.progress("Cells", tracker.count(), "cells", started=False) as meter:
        scheduler = _Scheduler(tracker, reader, options, meter)
        try:
            scheduler.run([subject for subject, units in tracker.pending.items() if units])
        finally:
            tracker.recorder.hardware["nodes"] = [asdict(node) for node in scheduler.resources.known.values()]


class _Scheduler(EmbeddingStage):
    """The embedding stage of a sweep, which runs each cell once the images that it reads are embedded."""

    def __init__(self, tracker: WorkTracker, reader: VectorReader, options: RayOptions, meter: Progress) -> None:
        super().__init__(tracker.sources, options, tracker.recorder.warnings)
        self._tracker, self._cells = tracker, CellRunner(tracker, reader, self._slots, meter)
        self._tuning, self._meter = Tuning(self._cells), meter
        self._started_early: set[WorkUnit] = set()
        tracker.recorder.embedding = self.embedded

    def _shortfall(self, subject: Subject, source: EncodedSource) -> Shortfall:
        return source.shortfall(self._tracker.pending[subject], force=self._tracker.force)

    def _vectors_changed(self, subject: Subject) -> None:
        self._tracker.look_up(subject)
        self._meter.total = self._tracker.ended + self._tracker.count()

    def _use_early(self, subject: Subject, units: list[WorkUnit]) -> None:
        # Trials want many cores, and patches need the encoder, so cells with those wait for the end.
        if plain := [unit for unit in units if not unit.cell.tuned and not self._sources[subject].needs_patches(unit)]:
            self._started_early.update(plain)
            self._group.create_task(self._run_plain(self._sources[subject], plain))

    async def _use(self, subject: Subject) -> None:
        source = self._sources[subject]
        units = [unit for unit in self._waiting(subject) if not source.needs_patches(unit)]
        if tuned := [unit for unit in units if unit.cell.tuned]:
            self._group.create_task(self._tune(source, tuned))
        if plain := [unit for unit in units if not unit.cell.tuned]:
            await self._run_plain(source, plain)

    async def _run_plain(self, source: Source, units: Sequence[WorkUnit]) -> None:
        """Run untuned work units. If an encoder is still at work after them, save and show their results at once."""
        await self._cells.run(source, units)
        if self._slots.are_in_use:
            self._tracker.recorder.save("running")
            if lines := await asyncio.to_thread(self._tracker.headlines, units):
                events.note(f"Finished so far, and ready for `orch report`:{first_few(lines, limit=_EARLY_ROWS)}")

    def _waiting(self, subject: Subject) -> list[WorkUnit]:
        """Return a subject's pending work units, without those that are running already."""
        return [unit for unit in self._tracker.pending[subject] if unit not in self._started_early]

    async def _tune(self, source: Source, units: Sequence[WorkUnit]) -> None:
        if not self.resources.wants_gpus:  # trials hold on to their cores, which an encoder may be waiting for
            await self._models_done.wait()
        await self._tuning.run(source, units)

    async def _use_model(self, actors: ActorPool, source: EncodedSource, units: Sequence[WorkUnit]) -> None:
        for unit in units:
            began = time.monotonic()
            with self._cells.recording_failures([unit]):
                results = await pooled_results(actors, self._sender_of(source), source, unit)
                self._tracker.finish(unit, results, time.monotonic() - began)

    def _fail(self, subjects: Sequence[Subject], error: Exception) -> None:
        self._tracker.fail([unit for subject in subjects for unit in self._waiting(subject)], error)
