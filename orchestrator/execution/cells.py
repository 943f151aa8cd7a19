"""Running cells as Ray tasks."""

import asyncio
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.metrics import Counter

from orchestrator.events import Progress
from orchestrator.execution.crashes import ATTEMPTS, CRASHES, GaveUpError
from orchestrator.execution.device_slots import DeviceSlots
from orchestrator.execution.inputs import Inputs, InputStore
from orchestrator.execution.reading import VectorReader
from orchestrator.execution.workers import Assignment, run_cell, run_cells
from orchestrator.planning.plan import WorkUnit
from orchestrator.planning.sharing import groups_sharing_points
from orchestrator.runs.work_tracker import WorkTracker
from orchestrator.sources.base import Source
from tasks.atomic import StorageError
from tasks.metrics import Result

T = TypeVar("T")

LEAST_SHARED_BYTES = 16 << 20  # fewer image vectors become points in no time, so their cells share nothing

_run_cell = ray.remote(max_retries=0)(run_cell)
_run_cells = ray.remote(max_retries=0)(run_cells)
# A process holds on to the first GPU that it used, and to memory there, until it exits. So a GPU worker runs one cell.
_run_cell_on_gpu = ray.remote(max_retries=0, max_calls=1)(run_cell)


class CellRunner:
    """A runner of work units as Ray tasks, for subjects whose embeddings exist."""

    def __init__(self, tracker: WorkTracker, reader: VectorReader, slots: DeviceSlots, meter: Progress) -> None:
        self.tracker, self.resources, self.notices, self._meter = tracker, slots.resources, slots.notices, meter
        self.store = InputStore(reader, min(node.object_store for node in self.resources.nodes) // 2)
        self._slots = slots
        self._counter = Counter("orch_cells", "Cells that have finished or failed")

    async def run(self, source: Source, units: Sequence[WorkUnit]) -> None:
        """Run work units of one subject, and record each one's results or failure in the tracker."""

        async def run_one(unit: WorkUnit, inputs: Inputs, crashes: int) -> None:
            with self.recording_failures([unit]):
                self.tracker.finish(unit, *await self.compute(unit, inputs, crashes))

        async def run_group(group: dict[WorkUnit, Inputs]) -> None:
            crashed = None
            if len(group) > 1:
                async with self._slots.turn_of_cell() as shares_cores:
                    crashed = await self._try_together(source, group, shares_cores)
            await asyncio.gather(*(run_one(unit, inputs, int(unit is crashed)) for unit, inputs in group.items()))

        self._meter.start()
        with self.recording_failures(units):
            async with self.store.holding(source, units) as inputs:
                inputs_of = dict(zip(units, inputs, strict=True))
                waiting = self.tracker.count() if inputs[0].image_bytes >= LEAST_SHARED_BYTES else 0
                groups = groups_sharing_points(units, cells_per_core=waiting // max(self.resources.cpus, 1))
                await asyncio.gather(*(run_group({unit: inputs_of[unit] for unit in group}) for group in groups))

    async def compute(self, unit: WorkUnit, inputs: Inputs, crashes: int = 0) -> tuple[list[Result], float]:
        """Return an untuned work unit's results and the seconds that they took.

        It is tried again if its worker dies, which has happened `crashes` times already.
        """
        while True:
            async with self._slots.turn_of_cell() as shares_cores:
                options = self._options(unit, inputs, shares_cores)
                work = self.assignment(unit, options["num_cpus"])
                function = _run_cell_on_gpu if options["num_gpus"] else _run_cell
                task = function.options(name=f"cell {unit.cell.label}", **options)
                try:
                    reference = task.remote(work, inputs.embeddings, **inputs.texts)
                    if outcome := await self.follow(reference, reference, options):
                        self.notices.about(unit.cell.label, outcome.notice)
                        return outcome.results, outcome.seconds
                except CRASHES as error:
                    if (crashes := crashes + 1) >= ATTEMPTS:
                        raise GaveUpError("its worker") from error

    def _options(self, unit: WorkUnit, inputs: Inputs, shares_cores: bool) -> dict[str, Any]:
        """Return a work unit's Ray options. One that shares the encoders' cores reserves none, and gets one thread."""
        options = self.resources.cell_options(unit, inputs, rivals=self.tracker.count() - 1)
        return options | {"num_cpus": 0} if shares_cores else options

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

    async def _try_together(self, source: Source, group: dict[WorkUnit, Inputs], shares_cores: bool) -> WorkUnit | None:
        """Run work units that have the same points in one Ray task, and remove each from `group` when it has ended.

        After a failure or a crash, the rest stay in `group` to be run one by one. All stay there if one needs a GPU,
        where points cost little, or names a plug-in, which might change them.

        Returns:
            The work unit that was running when the worker died, if it did.
        """
        asked = [self._options(unit, inputs, shares_cores) for unit, inputs in group.items()]
        options = {name: max(each[name] for each in asked) for name in asked[0]}
        if options["num_gpus"] or any(map(source.code_of, group)):
            return None
        works = [(self.assignment(unit, options["num_cpus"]), list(inputs.texts)) for unit, inputs in group.items()]
        tables = [table for inputs in group.values() for table in inputs.texts.values()]
        first, inputs = next(iter(group.items()))
        task = _run_cells.options(name=f"cell {first.cell.label} and {len(group) - 1} more", **options)
        stream: Any = task.remote(works, inputs.embeddings, *tables)

        async def collect() -> None:
            async for reference in stream:
                results, seconds, _ = await reference
                del group[unit := next(iter(group))]
                with self.recording_failures([unit]):
                    self.tracker.finish(unit, results, seconds)

        try:
            await self.follow(stream, collect(), options)
        except CRASHES:
            return next(iter(group), None)
        except RayTaskError:
            del group[unit := next(iter(group))]
            with self.recording_failures([unit]):
                raise
        return None

    async def follow(self, task: Any, reading: Awaitable[T], options: dict[str, Any]) -> T | None:
        """Return the result of `reading`, which reads a Ray task's results, and end the task if that does not finish.

        Return None if no node has the resources in `options` any more, which the task asked for.
        """
        value = asyncio.ensure_future(reading)
        try:
            return value.result() if await self.resources.wait_if_schedulable(value, options) else None
        finally:
            if value.cancel() or not isinstance(value.exception(), RayError | None):  # a failed task has ended
                ray.cancel(task, force=True)
