"""Running cells as Ray tasks, with only as many embeddings in the object store as fit."""

import asyncio
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import NodeDiedError, OutOfMemoryError, RayError, WorkerCrashedError

from orchestrator.execution.resources import Resources
from orchestrator.execution.workers import run_cell
from orchestrator.planning.plan import Job
from orchestrator.runs.ledger import Ledger
from orchestrator.sources.base import Source
from orchestrator.terminal.reporter import Meter
from tasks.cells.inputs import Embeddings, TextTable

ATTEMPTS = 3

# Ray's own retries have no limit for a task that runs out of memory, so the driver does the retrying.
_run_cell = ray.remote(max_retries=0)(run_cell)


class Inputs:
    """One subject's vectors, as its jobs read them. Jobs that read the same prompts share one table."""

    def __init__(self, source: Source, jobs: Sequence[Job]) -> None:
        self.embeddings: Embeddings = source.embeddings()
        self.tables: list[TextTable] = []
        self.tables_of: dict[str, dict[str, int]] = {}
        places: dict[tuple[bytes, tuple[str, ...]], int] = {}
        for job in jobs:
            self.tables_of[job.cell.id] = {}
            for kind, (numbers, prompts) in source.wording(job).items():
                place = places.setdefault((numbers.tobytes(), tuple(prompts)), len(self.tables))
                if place == len(self.tables):
                    self.tables.append(TextTable(numbers, source.texts(prompts)))
                self.tables_of[job.cell.id][kind] = place

    @property
    def size(self) -> int:
        """In bytes."""
        return self.embeddings.vectors.nbytes + sum(table.vectors.nbytes for table in self.tables)


class CellRunner:
    """Runs the pending jobs of subjects whose embeddings exist."""

    def __init__(self, ledger: Ledger, resources: Resources, meter: Meter) -> None:
        self._ledger, self._resources, self._meter = ledger, resources, meter
        self._room = min(node.object_store for node in resources.nodes) // 2
        self._held = 0
        self._loading, self._released = asyncio.Lock(), asyncio.Event()

    def count_one(self) -> None:
        """Show that one more job has ended."""
        self._meter.total = self._meter.done + 1 + self._ledger.count()
        self._meter.advance()

    async def run(self, source: Source, jobs: Sequence[Job]) -> None:
        """Run jobs of one subject to their results or failures."""
        self._meter.start()
        async with self._loading:
            inputs = await asyncio.to_thread(Inputs, source, jobs)
            size = inputs.size
            while self._held and self._held + size > self._room:
                self._released.clear()
                await self._released.wait()
            embeddings, *tables = await asyncio.to_thread(list, map(ray.put, [inputs.embeddings, *inputs.tables]))
            self._held += size
        try:
            runs = []
            for job in jobs:
                places = inputs.tables_of[job.cell.id]
                text_bytes = sum(inputs.tables[place].vectors.nbytes for place in places.values())
                rivals = self._ledger.count() - 1
                options = self._resources.cell_options(job, inputs.embeddings, text_bytes, rivals=rivals)
                runs.append(
                    self._run(job, options, embeddings, {kind: tables[place] for kind, place in places.items()})
                )
            del inputs  # the object store has it now
            await asyncio.gather(*runs)
        finally:
            self._held -= size
            self._released.set()

    async def _run(self, job: Job, options: dict[str, Any], embeddings: Any, texts: dict[str, Any]) -> None:
        task = _run_cell.options(name=f"cell {job.cell.label}", **options)
        for attempt in range(1, ATTEMPTS + 1):
            reference = task.remote(job.cell.settings, job.evaluations, embeddings, options["num_cpus"], **texts)
            try:
                results, seconds = await reference
            except asyncio.CancelledError:
                ray.cancel(reference, force=True)
                raise
            except RayError as error:
                if attempt < ATTEMPTS and isinstance(error, WorkerCrashedError | NodeDiedError | OutOfMemoryError):
                    continue
                self._ledger.fail([job], error)
            else:
                self._ledger.finish(job, results, seconds)
            break
        self.count_one()
