"""Computing cells and their trials as Ray tasks."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.metrics import Counter

from orchestrator.execution.cells import Executor, Fit
from orchestrator.execution.computing import Computed
from orchestrator.execution.device_slots import DeviceSlots
from orchestrator.execution.inputs import Inputs
from orchestrator.execution.workers import CRASHES, Limits, run_cells
from orchestrator.planning.plan import WorkUnit
from orchestrator.planning.sharing import groups_sharing_points
from orchestrator.runs.work_tracker import WorkTracker
from orchestrator.sources.base import Source

LEAST_SHARED_BYTES = 16 << 20  # fewer image vectors become points in no time, so their cells share nothing

_run_cells = ray.remote(max_retries=0)(run_cells)
# A process holds on to the first GPU that it used, and to memory there, until it exits. So a GPU worker runs one cell.
_run_cells_on_gpu = ray.remote(max_retries=0, max_calls=1)(run_cells)


class RayExecutor(Executor):
    """An executor whose work units have their `inputs` in Ray's object store."""

    crashes = CRASHES

    def __init__(
        self, tracker: WorkTracker, source: Source, inputs: Mapping[WorkUnit, Inputs], slots: DeviceSlots
    ) -> None:
        self._tracker, self._source, self._inputs = tracker, source, inputs
        self._slots, self._resources = slots, slots.resources
        self._counter = Counter("orch_cells", "Cells and trials that have been computed")

    def groups(self, units: Sequence[WorkUnit]) -> list[list[WorkUnit]]:
        """Group large cells with the same points, but not on a GPU, where those cost little, nor with a plug-in."""
        is_large = next(iter(self._inputs.values())).image_bytes >= LEAST_SHARED_BYTES
        cells_per_core = self._tracker.count() // max(self._resources.cpus, 1) if is_large else 0
        groups = []
        for group in groups_sharing_points(units, cells_per_core=cells_per_core):
            is_on_gpu = self._options([Fit(unit, unit) for unit in group], rivals=0)["num_gpus"]
            groups += super().groups(group) if is_on_gpu or any(map(self._source.code_of, group)) else [group]
        return groups

    async def compute(self, fits: Sequence[Fit]) -> AsyncGenerator[Computed, None]:
        inputs = [self._inputs[fit.planned] for fit in fits]
        works = [(fit.assignment(self._source), list(each.texts)) for fit, each in zip(fits, inputs, strict=True)]
        tables = [table for each in inputs for table in each.texts.values()]
        name = f"{'trial' if fits[0].is_trial else 'cell'} {fits[0].unit.cell.label}"
        name += f" and {len(fits) - 1} more" if len(fits) > 1 else ""
        async with self._slots.turn_of_cell() as shares_cores:
            each = len(fits[0].planned.cell.candidates) if fits[0].is_trial else 1
            options = self._options(fits, rivals=self._tracker.count() * each - 1)
            if shares_cores:  # the encoders hold every core, so it reserves none and gets one thread
                options["num_cpus"] = 0
            task = (_run_cells_on_gpu if options["num_gpus"] else _run_cells).options(name=name, **options)
            stream = task.remote(
                works, Limits(options["num_cpus"], self._resources.options.cell_seconds), inputs[0].embeddings, *tables
            )
            async with aclosing(self._follow(stream, options)) as outcomes:
                async for computed in outcomes:
                    self._counter.inc()
                    yield computed

    def _options(self, fits: Sequence[Fit], *, rivals: int) -> dict[str, Any]:
        """Return Ray options that suffice for each of the fits."""
        asked = [self._resources.cell_options(fit.unit, self._inputs[fit.planned], rivals=rivals) for fit in fits]
        return {name: max(each[name] for each in asked) for name in asked[0]}

    async def _follow(self, stream: Any, options: dict[str, Any]) -> AsyncGenerator[Any, None]:
        """Yield what a Ray task yields, and end the task if that is cut short.

        This stops early if no node has the resources in `options` any more, so that the next attempt can ask for less.
        """

        async def take() -> Any:
            reference = await anext(stream, None)
            return None if reference is None else await reference

        step = asyncio.ensure_future(take())
        try:
            while await self._resources.wait_if_schedulable(step, options) and step.result() is not None:
                yield step.result()
                step = asyncio.ensure_future(take())
        finally:
            if step.cancel() or not isinstance(step.exception() or step.result(), RayError | None):
                ray.cancel(stream, force=True)
