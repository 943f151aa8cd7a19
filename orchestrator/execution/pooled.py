"""Running a zero-shot cell that pools image patch embeddings.

Patch embeddings are not cached, so the scoring runs where the model is loaded. Only a summary of each image's scores
comes back.
"""

import asyncio
import threading
import time
import uuid
from collections.abc import AsyncGenerator, Coroutine, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from orchestrator import events
from orchestrator.execution.cells import Executor, Fit
from orchestrator.execution.computing import Computed
from orchestrator.execution.image_transfer import ImageSender
from orchestrator.execution.loaded_model import PooledWork
from orchestrator.execution.workplace import Call, Encoders
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.encoded import EncodedSource
from tasks.datasets.labels import Split
from tasks.metrics.bootstrap import Flags, Floats
from tasks.metrics.observations import Observation, join
from tasks.model.estimator import Estimator, Question
from tasks.model.search import Candidate
from tasks.study.settings import Evaluation

T = TypeVar("T")


@dataclass(frozen=True)
class PatchExecutor(Executor):
    """An executor on a model's `encoders`, to which `sender` brings the images. The prompts must be in the cache."""

    encoders: Encoders
    sender: ImageSender
    source: EncodedSource

    async def compute(self, fits: Sequence[Fit]) -> AsyncGenerator[Computed, None]:
        (unit,), loop, began = (fit.unit for fit in fits), asyncio.get_running_loop(), time.monotonic()
        scoring, thread = _EncoderScoring(self, unit, loop), ThreadPoolExecutor(1)
        try:
            # The estimator blocks on the encoders, so it gets a thread: the loop's threads prepare their inputs.
            estimator = Estimator(unit.cell.settings, scoring)
            results = await loop.run_in_executor(thread, copy_context().run, estimator.evaluate, unit.evaluations)
        finally:
            scoring.stop()
            thread.shutdown(wait=False)
        yield Computed(results, time.monotonic() - began)

    async def observe(
        self, unit: WorkUnit, split: Split, questions: list[tuple[Evaluation, Flags]]
    ) -> list[Observation]:
        """Score a split's images, and return one observation for each `(evaluation, candidate pairs)` question.

        Raises:
            InputError: If some images could not be decoded. The message lists them.
        """
        source, labels = self.source, self.source.dataset.at(unit.cell.split_seed).labels
        rows, size = labels.rows(split), self.encoders.images_per_request

        def share() -> PooledWork:
            cell = {"seen": labels.mask("train"), "questions": questions, "texts": source.tables(unit)}
            return PooledWork(uuid.uuid4().hex, self.encoders.share(cell))

        work = await asyncio.to_thread(share)
        parts: dict[int, list[Observation]] = {}
        rejected: dict[str, str] = {}

        def arguments(start: int) -> tuple[Any, ...]:
            return labels.pairs[rows[start : start + size]], source.mode, source.rendering, work

        async def receive(start: int, answer: tuple[list[Observation], dict[int, str], str | None]) -> None:
            parts[start], flaws, notice = answer
            self.encoders.notices.about(unit.cell.label, notice)
            rejected.update({source.contents[rows[start + place]]: why for place, why in flaws.items()})
            meter.advance(len(rows[start : start + size]))

        def call(start: int) -> Call:
            name, images = f"cell {unit.cell.label}", (self.sender, rows[start : start + size].tolist())
            return Call(
                unit.cell.subject[0], "observe", name, partial(arguments, start), partial(receive, start), images
            )

        starts = range(0, len(rows), size)
        with events.progress(unit.cell.label, len(rows), "images") as meter:
            await self.encoders.serve(map(call, starts))
        source.dataset.refuse_rejected(rejected, source.contents)
        return [join(observations) for observations in zip(*(parts[start] for start in starts), strict=True)]


class _EncoderScoring:
    """A `tasks.model.estimator.Scoring` that calls the encoders. It must be used outside the event loop's thread."""

    def __init__(self, executor: PatchExecutor, unit: WorkUnit, loop: asyncio.AbstractEventLoop) -> None:
        self._executor, self._unit, self._loop = executor, unit, loop
        self.labels = executor.source.dataset.at(unit.cell.split_seed).labels
        self._lock, self._is_stopped = threading.Lock(), False
        self._pending: Future[Any] = Future()

    def fit(self, evaluation: Evaluation, hyperparameters: Candidate) -> None:
        """Do nothing, as a zero-shot method has nothing to fit."""

    def fallback_settings(self, evaluation: Evaluation) -> Candidate:
        return {}

    def scorable_pairs(self, evaluation: Evaluation) -> Flags:
        return np.ones(self.labels.shape, dtype=bool)

    def folds(self, *, with_pairs: bool) -> Sequence["_EncoderScoring"]:
        return ()

    def feasibility(self) -> Floats:
        cell, embeddings = self._unit.cell, self._executor.source.embeddings_for([self._unit])
        return self._wait_for(self._executor.encoders.ask(cell.subject[0], "feasibility", cell.settings, embeddings))

    def observe(self, split: Split, questions: Sequence[Question]) -> list[Observation]:
        asked = [(question.evaluation, question.candidates) for question in questions]
        return self._wait_for(self._executor.observe(self._unit, split, asked))

    def stop(self) -> None:
        """Cancel the call in progress, and refuse any further call."""
        with self._lock:
            self._is_stopped = True
            self._pending.cancel()

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the event loop, and block the calling thread until its result is ready."""
        with self._lock:
            if self._is_stopped:
                work.close()
                raise CancelledError
            self._pending = asyncio.run_coroutine_threadsafe(work, self._loop)
        return self._pending.result()
