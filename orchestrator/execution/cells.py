"""The one loop over work units. It records results and failures, and retries; an `Executor` does the computing."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager
from typing import NamedTuple

from orchestrator import events
from orchestrator.execution.computing import Assignment, Computed
from orchestrator.execution.notices import Notices
from orchestrator.planning.plan import WorkUnit
from orchestrator.runs.trials import Trials
from orchestrator.runs.work_tracker import WorkTracker
from orchestrator.sources.base import Source
from tasks.atomic import StorageError
from tasks.errors import LimitError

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

    async def try_out(self, trials: Sequence[Fit]) -> AsyncGenerator[tuple[int, Computed], None]:
        """Yield the index and the outcome of each trial, in any order."""
        for place, trial in enumerate(trials):
            async for computed in self.compute([trial]):
                yield place, computed


class CellRunner:
    """A runner of work units whose embeddings exist."""

    def __init__(self, tracker: WorkTracker, notices: Notices, meter: events.Progress) -> None:
        self._tracker, self._notices, self._meter = tracker, notices, meter

    async def run(self, opening: AbstractAsyncContextManager[Executor], units: Sequence[WorkUnit]) -> None:
        """Run work units of one subject on the executor that `opening` gives, and record each one's end."""

        def finish(fit: Fit, computed: Computed) -> None:
            self._tracker.finish(fit.planned, computed.results, computed.seconds)

        self._meter.start()
        with self._recording_failures(units):
            async with opening as executor:
                groups = executor.groups([unit for unit in units if not unit.cell.tuned])
                await asyncio.gather(
                    self._tune(executor, [unit for unit in units if unit.cell.tuned]),
                    *(self._compute(executor, [Fit(unit, unit) for unit in group], finish) for group in groups),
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
                        self._notices.about(fit.unit.cell.label, computed.notice)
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

    async def _tune(self, executor: Executor, units: Sequence[WorkUnit]) -> None:
        """Run the trials of tuned work units on the validation split, and then each winner on the test split."""
        began, searches = time.monotonic(), {unit: self._tracker.trials(unit) for unit in units}
        error = await self._try_all(executor, searches)
        seconds = (time.monotonic() - began) / max(len(units), 1)

        async def finish(unit: WorkUnit, trials: Trials) -> None:
            with self._recording_failures([unit]):
                if trials.lacking():
                    raise error or RuntimeError("Ray Tune ended before all trials had run")
                outcomes: dict[Fit, Computed] = {}
                for winner in trials.winners():
                    await self._compute(executor, [fit := Fit(winner, unit)], outcomes.__setitem__)
                    if fit not in outcomes:
                        return
                found = {
                    evaluation: trials.annotate(evaluation, result)
                    for fit, computed in outcomes.items()
                    for evaluation, result in zip(fit.unit.evaluations, computed.results, strict=True)
                }
                took = seconds + sum(computed.seconds for computed in outcomes.values())
                self._tracker.finish(unit, [found[evaluation] for evaluation in unit.evaluations], took)

        await asyncio.gather(*map(finish, searches, searches.values()))

    async def _try_all(self, executor: Executor, searches: dict[WorkUnit, Trials]) -> Exception | None:
        """Run and record the trials that lack a result, retrying after crashes. Return any error that ended them."""

        def lacking() -> list[Fit]:
            return [Fit(trial, unit, is_trial=True) for unit, trials in searches.items() for trial in trials.lacking()]

        if not (fits := lacking()):
            return None
        with events.progress(f"Tuning {'/'.join(fits[0].unit.cell.subject)}", len(fits), "trials") as meter:
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    async with aclosing(executor.try_out(fits)) as outcomes:
                        async for place, computed in outcomes:
                            self._notices.about(f"trial {fits[place].unit.cell.label}", computed.notice)
                            searches[fits[place].planned].add(fits[place].unit, computed.results)
                            meter.advance()
                except StorageError:
                    raise
                except Exception as error:
                    if attempt == ATTEMPTS or not isinstance(error, executor.crashes):
                        return error
                if not (fits := lacking()):
                    break
        return None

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
