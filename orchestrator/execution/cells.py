"""Running cells as Ray tasks."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.metrics import Counter

from orchestrator.events import Progress
from orchestrator.execution.crashes import ATTEMPTS, CRASHES, GaveUpError
from orchestrator.execution.inputs import Inputs, InputStore
from orchestrator.execution.notices import Notices
from orchestrator.execution.resources import Resources
from orchestrator.execution.workers import Assignment, run_cell
from orchestrator.planning.plan import WorkUnit
from orchestrator.runs.work_tracker import WorkTracker
from orchestrator.sources.base import Source
from tasks.atomic import StorageError
from tasks.metrics import Result

_run_cell = ray.remote(max_retries=0)(run_cell)
# A process holds on to the first GPU that it used, and to memory there, until it exits. So a GPU worker runs one cell.
_run_cell_on_gpu = ray.remote(max_retries=0, max_calls=1)(run_cell)


class CellRunner:
    """A runner of work units as Ray tasks, for subjects whose embeddings exist."""

    def __init__(self, tracker: WorkTracker, resources: Resources, notices: Notices, meter: Progress) -> None:
        self.tracker, self.resources, self.notices, self._meter = tracker, resources, notices, meter
        self.store = InputStore(min(node.object_store for node in resources.nodes) // 2)
        self._counter = Counter("orch_cells", "Cells that have finished or failed")

    async def run(self, source: Source, units: Sequence[WorkUnit]) -> None:
        """Run work units of one subject, and record each one's results or failure in the tracker."""

        async def run_one(unit: WorkUnit, inputs: Inputs) -> None:
            with self.recording_failures([unit]):
                self.tracker.finish(unit, *await self.compute(unit, inputs))

        self._meter.start()
        with self.recording_failures(units):
            async with self.store.holding(source, units) as inputs:
                await asyncio.gather(*map(run_one, units, inputs))

    async def compute(self, unit: WorkUnit, inputs: Inputs) -> tuple[list[Result], float]:
        """Return an untuned work unit's results and the seconds that they took. Retry if its worker dies."""
        crashes = 0
        while True:
            options = self.resources.cell_options(unit, inputs, rivals=self.tracker.count() - 1)
            work = self.assignment(unit, options["num_cpus"])
            function = _run_cell_on_gpu if options["num_gpus"] else _run_cell
            task = function.options(name=f"cell {unit.cell.label}", **options)
            try:
                if outcome := await self._outcome(task.remote(work, inputs.embeddings, **inputs.texts), options):
                    self.notices.about(unit.cell.label, outcome.notice)
                    return outcome.results, outcome.seconds
            except CRASHES as error:
                if (crashes := crashes + 1) >= ATTEMPTS:
                    raise GaveUpError("its worker") from error

    def assignment(self, unit: WorkUnit, threads: int, *, is_trial: bool = False) -> Assignment:
        """Return the description of an untuned work unit that a worker needs to compute it."""
        code, seconds = self.tracker.sources[unit.cell.subject].code_of(unit), self.resources.options.cell_seconds
        return Assignment(unit.cell.settings, unit.evaluations, is_trial, threads, seconds, code)

    @contextmanager
    def recording_failures(self, units: Sequence[WorkUnit]) -> Iterator[None]:
        """Record an error in the block as the failure of the `units` still pending, and update the progress meter.

        A `StorageError` is not caught, because it must end the run.
        """
        try:
            yield
        except StorageError:
            raise
        except Exception as error:
            self.tracker.fail([unit for unit in units if unit in self.tracker.pending[unit.cell.subject]], error)
        self._meter.total = self.tracker.ended + self.tracker.count()
        if newly := self.tracker.ended - self._meter.done:
            self._counter.inc(newly)
            self._meter.advance(newly)

    async def _outcome(self, reference: Any, options: dict[str, Any]) -> Any:
        """Return a Ray task's result, or cancel it and return None if no node has the resources that it asks for."""
        value = asyncio.ensure_future(reference)
        try:
            return value.result() if await self.resources.wait_if_schedulable(value, options) else None
        finally:
            if value.cancel():
                ray.cancel(reference, force=True)
