"""The one loop over work units. It records results and failures, and retries; an `Executor` does the computing."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager
from typing import NamedTuple

from orchestrator import events
from orchestrator.execution.computing import Assignment, Computed
from orchestrator.execution.notices import Notices
from orchestrator.planning.plan import WorkUnit
from orchestrator.runs.work_tracker import WorkTracker
from orchestrator.sources.base import Source
from tasks.atomic import StorageError
from tasks.errors import LimitError
from tasks.metrics import Result
from tasks.study.settings import Evaluation

ATTEMPTS = 3  # the driver retries lost work itself, because Ray's retries have no limit


class GaveUpError(LimitError):
    """A process died in every attempt. `what` names the process in the message, such as "its worker"."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} died {ATTEMPTS} times. It ran out of memory, hung beyond its time, or lost its node; "
            "the traceback has Ray's account."
        )


class Fit(NamedTuple):
    """An untuned `unit` to compute. It is the `planned` work unit itself or, if that is tuned, a trial or a winner."""

    unit: WorkUnit
    planned: WorkUnit
    is_trial: bool = False

    def assignment(self, source: Source) -> Assignment:
        return Assignment(self.unit.cell.settings, self.unit.evaluations, self.is_trial, source.code_of(self.unit))


class Executor(ABC):
    """A place that holds the vectors of some work units of one subject, and computes their fits.

    Attributes:
        crashes: The errors that mean that a process was lost, rather than that the work itself failed.
    """

    crashes: tuple[type[Exception], ...] = ()

    def groups(self, units: Sequence[WorkUnit]) -> list[list[WorkUnit]]:
        """Return untuned work units in the groups that `compute` should be given."""
        return [[unit] for unit in units]

    @abstractmethod
    def compute(self, fits: Sequence[Fit]) -> AsyncGenerator[Computed, None]:
        """Yield the outcomes of a group's fits in order. If it stops early, the rest will be asked for again."""


class CellRunner:
    """A runner of work units whose embeddings exist."""

    def __init__(self, tracker: WorkTracker, notices: Notices, meter: events.Progress) -> None:
        self._tracker, self._notices, self._meter = tracker, notices, meter

    async def run(self, opening: AbstractAsyncContextManager[Executor], units: Sequence[WorkUnit]) -> None:
        """Run work units of one subject on the executor that `opening` gives, and record each one's end."""

        def finish(fit: Fit, computed: Computed) -> None:
            self._tracker.finish(fit.planned, computed.results, computed.seconds)

        with self._meter.working(), self._recording_failures(units):
            async with opening as executor:
                groups = executor.groups([unit for unit in units if not unit.cell.tuned])
                await asyncio.gather(
                    *(self._compute(executor, [Fit(unit, unit) for unit in group], finish) for group in groups),
                    *(self._tune(executor, unit) for unit in units if unit.cell.tuned),
                )

    async def _compute(
        self, executor: Executor, fits: Sequence[Fit], receive: Callable[[Fit, Computed], None], crashes: int = 0
    ) -> None:
        """Pass each fit's outcome to `receive`, or record its failure. After a mishap, the rest of a group run alone.

        The first fit's worker has died `crashes` times already.
        """
        waiting = deque(fits)
        try:
            async with aclosing(executor.compute(fits)) as outcomes:
                async for computed in outcomes:
                    with self._recording_failures([(fit := waiting.popleft()).planned]):
                        self._notices.about(("trial " if fit.is_trial else "") + fit.unit.cell.label, computed.notice)
                        receive(fit, computed)
        except StorageError:
            raise
        except Exception as error:
            crashes += (has_crashed := isinstance(error, executor.crashes))
            if waiting and (not has_crashed or crashes >= ATTEMPTS):
                with self._recording_failures([waiting.popleft().planned]):
                    if has_crashed:
                        raise GaveUpError("its worker") from error
                    raise
        await asyncio.gather(
            *(self._compute(executor, [fit], receive, 0 if place else crashes) for place, fit in enumerate(waiting))
        )

    async def _tune(self, executor: Executor, unit: WorkUnit) -> None:
        """Run a tuned work unit's trials on the validation split, and then each winner on the test split."""
        trials, results, seconds = self._tracker.trials(unit), dict[Evaluation, Result](), list[float]()

        def receive(fit: Fit, computed: Computed) -> None:
            seconds.append(computed.seconds)
            if fit.is_trial:
                trials.add(fit.unit, computed.results)
                meter.advance()
            else:
                results.update(zip(fit.unit.evaluations, computed.results, strict=True))

        with self._recording_failures([unit]):
            with events.progress(f"Tuning {unit.cell.label}", len(trials.lacking()), "trials") as meter:
                await asyncio.gather(
                    *(self._compute(executor, [Fit(t, unit, True)], receive) for t in trials.lacking())
                )
            if not trials.lacking():
                await asyncio.gather(*(self._compute(executor, [Fit(w, unit)], receive) for w in trials.winners()))
            if len(results) == len(unit.evaluations):  # otherwise its failure has been recorded
                self._tracker.finish(unit, [trials.annotate(e, results[e]) for e in unit.evaluations], sum(seconds))

    @contextmanager
    def _recording_failures(self, units: Sequence[WorkUnit]) -> Iterator[None]:
        """Record an error in the block as the failure of the `units` still pending, and update the progress meter.

        A `StorageError` is not caught, because it must end the run.
        """
        try:
            yield
        except StorageError:
            raise
        except Exception as error:
            self._tracker.fail([unit for unit in units if unit in self._tracker.pending[unit.cell.subject]], error)
        self._meter.total = self._tracker.ended + self._tracker.count()
        if newly := self._tracker.ended - self._meter.done:
            self._meter.advance(newly)
