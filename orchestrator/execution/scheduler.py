"""A sweep's order of work: cells start as soon as their embeddings exist."""

import time
from collections.abc import Sequence
from dataclasses import asdict

from orchestrator.execution.cells import CellRunner
from orchestrator.execution.crew import Crew
from orchestrator.execution.options import RayOptions
from orchestrator.execution.pooled import pooled_results
from orchestrator.execution.supply import Supply
from orchestrator.execution.tuning import Tuning
from orchestrator.planning.plan import Job, Subject
from orchestrator.runs.ledger import Ledger
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import EncodedSource, Shortfall
from orchestrator.terminal.reporter import Meter, Reporter


def execute(ledger: Ledger, options: RayOptions, reporter: Reporter) -> None:
    """Bring every pending job to a result or a failure, on the Ray that is running.

    Raises:
        StorageError: If a result cannot be kept.
    """
    with reporter.meter("Cells", ledger.count(), "cells", started=False) as meter:
        scheduler = _Scheduler(ledger, options, reporter, meter)
        try:
            scheduler.run([subject for subject, jobs in ledger.pending.items() if jobs])
        finally:
            ledger.recorder.hardware["nodes"] = [asdict(node) for node in scheduler.resources.known.values()]


class _Scheduler(Supply):
    def __init__(self, ledger: Ledger, options: RayOptions, reporter: Reporter, meter: Meter) -> None:
        super().__init__(ledger.sources, options, reporter, ledger.recorder.warnings)
        self._ledger, self._cells = ledger, CellRunner(ledger, self.resources, self._notices, meter)
        self._tuning = Tuning(self._cells, reporter)
        ledger.recorder.embedding = self.embedded

    def _shortfall(self, subject: Subject, source: EncodedSource) -> Shortfall:
        return source.shortfall(self._ledger.pending[subject], force=self._ledger.force)

    def _vectors_changed(self, subject: Subject) -> None:
        self._ledger.look_up(subject)

    async def _use(self, subject: Subject) -> None:
        source = self._sources[subject]
        jobs = [job for job in self._ledger.pending[subject] if not source.needs_patches(job)]
        if tuned := [job for job in jobs if job.cell.tuned]:
            self._group.create_task(self._tune(source, tuned))
        if plain := [job for job in jobs if not job.cell.tuned]:
            await self._cells.run(source, plain)

    async def _tune(self, source: Source, jobs: Sequence[Job]) -> None:
        if not self.resources.wants_gpus:  # trials hold on to their cores, which an encoder may be waiting for
            await self._models_done.wait()
        await self._tuning.run(source, jobs)

    async def _use_model(self, crew: Crew, source: EncodedSource, jobs: Sequence[Job]) -> None:
        for job in jobs:
            began = time.monotonic()
            with self._cells.settling([job]):
                results = await pooled_results(crew, source, job, self._reporter)
                self._ledger.finish(job, results, time.monotonic() - began)

    def _fail(self, subjects: Sequence[Subject], error: Exception) -> None:
        self._ledger.fail([job for subject in subjects for job in self._ledger.pending[subject]], error)
