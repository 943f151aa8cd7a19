"""Running cells as Ray tasks."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import NodeDiedError, OutOfMemoryError, WorkerCrashedError

from orchestrator.atomic import StorageError
from orchestrator.execution.inputs import Inputs, InputStore
from orchestrator.execution.resources import Resources
from orchestrator.execution.workers import run_cell
from orchestrator.planning.plan import Job
from orchestrator.runs.ledger import Ledger
from orchestrator.sources.base import Source
from orchestrator.terminal.reporter import Meter
from tasks.metrics import Result

ATTEMPTS = 3
CRASHES = (WorkerCrashedError, NodeDiedError, OutOfMemoryError)

# Ray's own retries have no limit for a task that runs out of memory, so the driver does the retrying.
_run_cell = ray.remote(max_retries=0)(run_cell)


class CellRunner:
    """Runs the pending jobs of subjects whose embeddings exist."""

    def __init__(self, ledger: Ledger, resources: Resources, meter: Meter) -> None:
        self.ledger, self.resources, self._meter = ledger, resources, meter
        self.store = InputStore(min(node.object_store for node in resources.nodes) // 2)

    async def run(self, source: Source, jobs: Sequence[Job]) -> None:
        """Run jobs of one subject to their results or failures."""

        async def run_one(job: Job, inputs: Inputs) -> None:
            with self.settling([job]):
                self.ledger.finish(job, *await self.compute(job, inputs))

        self._meter.start()
        with self.settling(jobs):
            async with self.store.holding(source, jobs) as inputs:
                await asyncio.gather(*map(run_one, jobs, inputs))

    async def compute(self, job: Job, inputs: Inputs) -> tuple[list[Result], float]:
        """An untuned job's results, and their seconds. It is tried again if its worker dies."""
        options = self.resources.cell_options(job, inputs, rivals=self.ledger.count() - 1)
        task = _run_cell.options(name=f"cell {job.cell.label}", **options)
        arguments: Any = job.cell.settings, job.evaluations, "test", inputs.embeddings, options["num_cpus"]
        for _ in range(ATTEMPTS - 1):
            with suppress(*CRASHES):
                return await _outcome(task.remote(*arguments, **inputs.texts))
        return await _outcome(task.remote(*arguments, **inputs.texts))

    @contextmanager
    def settling(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Turn an error into the failure of those of the jobs that are still pending, and show the progress."""
        try:
            yield
        except StorageError:
            raise
        except Exception as error:
            self.ledger.fail([job for job in jobs if job in self.ledger.pending[job.cell.subject]], error)
        self._meter.total = self.ledger.ended + self.ledger.count()
        self._meter.advance(self.ledger.ended - self._meter.done)


async def _outcome(reference: Any) -> Any:
    try:
        return await reference
    except asyncio.CancelledError:
        ray.cancel(reference, force=True)
        raise
