"""A sweep's order of work: cells start as soon as their embeddings exist."""

import time
from collections.abc import Sequence
from dataclasses import asdict

from orchestrator.execution.actor_pool import ActorPool
from orchestrator.execution.cells import CellRunner
from orchestrator.execution.embedding_stage import EmbeddingStage
from orchestrator.execution.options import RayOptions
from orchestrator.execution.pooled import pooled_results
from orchestrator.execution.tune_driver import Tuning
from orchestrator.planning.plan import Job, Subject
from orchestrator.runs.job_tracker import JobTracker
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import EncodedSource, Shortfall
from orchestrator.terminal.reporter import Meter, Reporter


def execute(tracker: JobTracker, options: RayOptions, reporter: Reporter) -> None:
    """Bring every pending job to a result or a failure, on the Ray that is running.

    Raises:
        StorageError: If a result cannot be kept.
    """
    with reporter.meter("Cells", tracker.count(), "cells", started=False) as meter:
        scheduler = _Scheduler(tracker, options, reporter, meter)
        try:
            scheduler.run([subject for subject, jobs in tracker.pending.items() if jobs])
        finally:
            tracker.recorder.hardware["nodes"] = [asdict(node) for node in scheduler.resources.known.values()]


class _Scheduler(EmbeddingStage):
    def __init__(self, tracker: JobTracker, options: RayOptions, reporter: Reporter, meter: Meter) -> None:
        super().__init__(tracker.sources, options, reporter, tracker.recorder.warnings)
        self._tracker, self._cells = tracker, CellRunner(tracker, self.resources, self._notices, meter)
        self._tuning = Tuning(self._cells, reporter)
        tracker.recorder.embedding = self.embedded

    def _shortfall(self, subject: Subject, source: EncodedSource) -> Shortfall:
        return source.shortfall(self._tracker.pending[subject], force=self._tracker.force)

    def _vectors_changed(self, subject: Subject) -> None:
        self._tracker.look_up(subject)

    async def _use(self, subject: Subject) -> None:
        source = self._sources[subject]
        jobs = [job for job in self._tracker.pending[subject] if not source.needs_patches(job)]
        if tuned := [job for job in jobs if job.cell.tuned]:
            self._group.create_task(self._tune(source, tuned))
        if plain := [job for job in jobs if not job.cell.tuned]:
            await self._cells.run(source, plain)

    async def _tune(self, source: Source, jobs: Sequence[Job]) -> None:
        if not self.resources.wants_gpus:  # trials hold on to their cores, which an encoder may be waiting for
            await self._models_done.wait()
        await self._tuning.run(source, jobs)

    async def _use_model(self, actors: ActorPool, source: EncodedSource, jobs: Sequence[Job]) -> None:
        for job in jobs:
            began = time.monotonic()
            with self._cells.settling([job]):
                results = await pooled_results(actors, source, job, self._reporter)
                self._tracker.finish(job, results, time.monotonic() - began)

    def _fail(self, subjects: Sequence[Subject], error: Exception) -> None:
        self._tracker.fail([job for subject in subjects for job in self._tracker.pending[subject]], error)
