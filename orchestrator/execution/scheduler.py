"""A sweep's order of work: cells start as soon as their embeddings exist."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from orchestrator.atomic import StorageError
from orchestrator.execution.cells import CellRunner
from orchestrator.execution.crew import Crew
from orchestrator.execution.pooled import observe_pooled
from orchestrator.execution.supply import Supply
from orchestrator.planning.plan import Job, Subject
from orchestrator.runs.ledger import Ledger
from orchestrator.sources.encoded import EncodedSource, Shortfall
from orchestrator.terminal.reporter import Meter, Reporter
from tasks.metrics.observations import measure


def execute(ledger: Ledger, reporter: Reporter) -> None:
    """Bring every pending job to a result or a failure, on the Ray that is running.

    Raises:
        StorageError: If a result cannot be kept.
    """
    with reporter.meter("Cells", ledger.count(), "cells", started=False) as meter:
        _Scheduler(ledger, reporter, meter).run([subject for subject, jobs in ledger.pending.items() if jobs])


class _Scheduler(Supply):
    def __init__(self, ledger: Ledger, reporter: Reporter, meter: Meter) -> None:
        super().__init__(ledger.sources, reporter)
        self._ledger, self._cells = ledger, CellRunner(ledger, self.resources, meter)
        ledger.recorder.hardware["nodes"] = [asdict(node) for node in self.resources.nodes]
        ledger.recorder.embedding = self.embedded

    def _shortfall(self, subject: Subject, source: EncodedSource) -> Shortfall:
        return source.shortfall(self._ledger.pending[subject], force=self._ledger.force)

    def _mode_changed(self, subject: Subject) -> None:
        self._ledger.look_up(subject)

    async def _use(self, subject: Subject) -> None:
        source = self._sources[subject]
        if jobs := [job for job in self._ledger.pending[subject] if not source.needs_patches(job)]:
            with self._failing_jobs(jobs):
                await self._cells.run(source, jobs)

    async def _use_model(self, crew: Crew, source: EncodedSource, jobs: Sequence[Job]) -> None:
        for job in jobs:
            began = time.monotonic()
            with self._failing_jobs([job]):
                observations = await observe_pooled(crew, source, job, "test", self._reporter)
                results = [measure(observation, source.dataset.labels, "test") for observation in observations]
                self._ledger.finish(job, results, time.monotonic() - began)
            self._cells.count_one()

    def _fail(self, subjects: Sequence[Subject], error: Exception) -> None:
        self._ledger.fail([job for subject in subjects for job in self._ledger.pending[subject]], error)

    @contextmanager
    def _failing_jobs(self, jobs: Sequence[Job]) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except Exception as error:
            self._ledger.fail([job for job in jobs if job in self._ledger.pending[job.cell.subject]], error)
