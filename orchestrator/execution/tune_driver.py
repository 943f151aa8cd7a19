"""Running tuned cells: trials on the validation split, and then each winner on the test split."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator import events
from orchestrator.events import Progress
from orchestrator.execution.cells import CellRunner
from orchestrator.execution.crashes import ATTEMPTS, CRASHES
from orchestrator.execution.inputs import Inputs
from orchestrator.execution.tune_worker import Trial, run_trials
from orchestrator.planning.plan import WorkUnit
from orchestrator.runs.trials import Trials
from orchestrator.sources.base import Source
from tasks.atomic import StorageError
from tasks.metrics import Result
from tasks.study.settings import Evaluation

# The worker exits after one call, which releases the object references that Tune has pinned.
_run_trials = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(run_trials)


class Tuning:
    """A runner of tuned cells. One Ray Tune `Tuner` runs at a time, and covers all tuned work units of a subject.

    While untuned cells are pending, the trials use only half of the cores.
    """

    def __init__(self, cells: CellRunner) -> None:
        self._cells, self._tracker, self._tuner_lock = cells, cells.tracker, asyncio.Lock()

    async def run(self, source: Source, units: Sequence[WorkUnit]) -> None:
        """Run the tuned work units of one subject, and record each one's results or failure in the tracker."""
        with self._cells.recording_failures(units):
            async with self._tuner_lock, self._cells.store.holding(source, units) as inputs:
                began, searches = time.monotonic(), list(zip(map(self._tracker.trials, units), inputs, strict=True))
                error = await self._try_all(searches, "/".join(units[0].cell.subject))
                seconds = (time.monotonic() - began) / len(units)
                await asyncio.gather(*(self._finish(*search, seconds, error) for search in searches))

    async def _try_all(self, searches: Sequence[tuple[Trials, Inputs]], label: str) -> Exception | None:
        """Run the trials that lack a result, retrying after crashes. Return the error that ended them, if any."""
        if not (count := sum(len(trials.lacking()) for trials, _ in searches)):
            return None
        with events.progress(f"Tuning {label}", count, "trials") as meter:
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    await self._try_lacking(searches, label, meter)
                except StorageError:
                    raise
                except Exception as error:
                    if attempt == ATTEMPTS or not isinstance(error, CRASHES):
                        return error
        return None

    async def _try_lacking(self, searches: Sequence[tuple[Trials, Inputs]], label: str, meter: Progress) -> None:
        """Make one attempt at the trials that have no result yet, and record each result as it arrives."""
        if not (work := [(trials, unit, inputs) for trials, inputs in searches for unit in trials.lacking()]):
            return
        resources = self._cells.resources
        untuned_pending = any(not unit.cell.tuned for units in self._tracker.pending.values() for unit in units)
        options = [resources.cell_options(unit, inputs, rivals=len(work) - 1) for _, unit, inputs in work]
        names = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
        most = {key: max(each[key] for each in options) for key in names}
        needs = {name: most[key] for key, name in names.items() if most[key]}
        at_once = max((resources.cpus // 2 if untuned_pending else resources.cpus) // needs["CPU"], 1)
        to_run = [
            Trial(
                f"trial {unit.cell.label}",
                self._cells.assignment(unit, needs["CPU"], is_trial=True),
                inputs.embeddings,
                inputs.texts,
            )
            for _, unit, inputs in work
        ]
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        stream: Any = _run_trials.options(name=f"tune {label}", scheduling_strategy=here).remote(to_run, needs, at_once)

        async def collect() -> None:
            async for reference in stream:
                place, metrics, notice = await reference
                self._cells.notices.about(to_run[place].name, notice)
                work[place][0].add(work[place][1], list(map(Result, metrics)))
                meter.advance()

        await self._cells.follow(stream, collect(), most)  # if no node is large enough, the next attempt asks for less

    async def _finish(self, trials: Trials, inputs: Inputs, seconds: float, error: Exception | None) -> None:
        """Score a work unit's winning trials on the test split, or record its failure if a trial has no result."""
        with self._cells.recording_failures([trials.unit]):
            if trials.lacking():
                raise error or RuntimeError("Ray Tune ended before all trials had run")
            results: dict[Evaluation, Result] = {}
            for winner in trials.winners():
                found, took = await self._cells.compute(winner, inputs)
                results |= dict(zip(winner.evaluations, found, strict=True))
                seconds += took
            self._tracker.finish(
                trials.unit, [trials.annotate(e, results[e]) for e in trials.unit.evaluations], seconds
            )
