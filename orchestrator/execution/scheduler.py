"""The order of work: each model embeds its datasets in turn, and cells start as soon as their embeddings exist."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import asdict

from orchestrator.atomic import StorageError
from orchestrator.execution.cells import CellRunner
from orchestrator.execution.crew import Crew, Slots
from orchestrator.execution.embedding import Embedding
from orchestrator.execution.resources import Resources
from orchestrator.planning.plan import Subject
from orchestrator.runs.ledger import Ledger
from orchestrator.sources.encoded import EncodedSource, Shortfall
from orchestrator.terminal.reporter import Meter, Reporter
from tasks.errors import WeightsError, counted


def execute(ledger: Ledger, reporter: Reporter) -> None:
    """Bring every pending job to a result or a failure, on the Ray that is running.

    Raises:
        StorageError: If a result cannot be kept. Going on would only waste work.
    """
    resources = Resources.current()
    ledger.recorder.hardware["nodes"] = [asdict(node) for node in resources.nodes]
    reporter.note(f"Running on {counted(resources.cpus, 'CPU core')} and {counted(resources.gpus, 'GPU')}")
    with reporter.meter("Cells", ledger.count(), "cells", started=False) as meter:
        try:
            asyncio.run(_Scheduler(ledger, resources, reporter, meter).run())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


class _Scheduler:
    def __init__(self, ledger: Ledger, resources: Resources, reporter: Reporter, meter: Meter) -> None:
        self._ledger, self._reporter = ledger, reporter
        self._slots, self._cells = Slots(lambda: resources), CellRunner(ledger, resources, meter)
        self._group = asyncio.TaskGroup()

    async def run(self) -> None:
        subjects = [subject for subject, jobs in self._ledger.pending.items() if jobs]
        async with self._group:
            for model in dict.fromkeys(model for model, _ in subjects):
                self._group.create_task(self._run_model([subject for subject in subjects if subject[0] == model]))

    async def _run_model(self, subjects: Sequence[Subject]) -> None:
        lacking: dict[Subject, tuple[EncodedSource, Shortfall]] = {}
        for subject in subjects:
            source = self._ledger.sources[subject]
            with self._failing([subject]):
                if isinstance(source, EncodedSource) and (shortfall := await self._shortfall(subject, source)):
                    lacking[subject] = source, shortfall
                else:
                    self._group.create_task(self._run_cells(subject))
        if not lacking:
            return
        model, (source, _) = subjects[0][0], next(iter(lacking.values()))
        self._reporter.note(f"Loading {model}")
        async with AsyncExitStack() as stack:
            with self._failing(list(lacking)):
                crew = await stack.enter_async_context(Crew.hired(self._slots, model, source.spec, source.weights))
            for subject, (source, shortfall) in lacking.items():
                if self._ledger.pending[subject]:
                    with self._failing([subject]):
                        await self._embed(crew, subject, source, shortfall)
                        self._group.create_task(self._run_cells(subject))

    async def _embed(self, crew: Crew, subject: Subject, source: EncodedSource, shortfall: Shortfall) -> None:
        began, mode = time.monotonic(), source.mode
        source.adopt(crew.profile)
        if source.mode != mode:
            self._ledger.look_up(subject)
            shortfall = await self._shortfall(subject, source)
        await Embedding(crew, source, "/".join(subject), self._reporter).fill(shortfall)
        counts = {"images": len(shortfall.rows), "prompts": len(shortfall.prompts), "seconds": time.monotonic() - began}
        self._ledger.recorder.embedding.append({"model": subject[0], "dataset": subject[1], **counts})

    async def _shortfall(self, subject: Subject, source: EncodedSource) -> Shortfall:
        return await asyncio.to_thread(source.shortfall, self._ledger.pending[subject], force=self._ledger.force)

    async def _run_cells(self, subject: Subject) -> None:
        with self._failing([subject]):
            await self._cells.run(subject)

    @contextmanager
    def _failing(self, subjects: Sequence[Subject]) -> Iterator[None]:
        """Turn an error into the failure of the subjects' jobs, so that all others go on."""
        try:
            yield
        except StorageError:
            raise
        except Exception as error:
            if isinstance(cause := getattr(error, "cause", None), WeightsError):
                cause.args = (f"model {subjects[0][0]!r}: {cause}",)
            self._ledger.fail([job for subject in subjects for job in self._ledger.pending[subject]], error)
