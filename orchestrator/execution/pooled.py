"""Running a zero-shot cell that pools image patch embeddings.

Patch embeddings are not cached, so the scoring runs on the model's actors. They return only a summary of each image's
scores.
"""

import asyncio
import threading
import uuid
from collections.abc import Coroutine, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

import numpy as np
import ray

from orchestrator import events
from orchestrator.execution.actor import PooledWork
from orchestrator.execution.actor_pool import ActorCall, ActorPool
from orchestrator.execution.embedding import IMAGES_PER_REQUEST
from orchestrator.execution.image_transfer import ImageSender
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.encoded import EncodedSource
from tasks.datasets.labels import Split
from tasks.metrics import Result
from tasks.metrics.bootstrap import Flags, Floats
from tasks.metrics.observations import Observation, join
from tasks.model.estimator import Estimator, Question
from tasks.model.search import Candidate
from tasks.study.settings import Evaluation

T = TypeVar("T")


async def pooled_results(actors: ActorPool, sender: ImageSender, source: EncodedSource, unit: WorkUnit) -> list[Result]:
    """Return the result of each evaluation of a zero-shot cell. Its prompts must be in the cache.

    Raises:
        InputError: If some images could not be decoded. The message lists them.
    """
    loop = asyncio.get_running_loop()
    scoring, thread = _ActorScoring(actors, sender, source, unit, loop), ThreadPoolExecutor(1)
    try:
        # The estimator blocks on the actors, so it gets its own thread: the loop's threads prepare the actors' inputs.
        estimator = Estimator(unit.cell.settings, scoring)
        return await loop.run_in_executor(thread, copy_context().run, estimator.evaluate, unit.evaluations)
    finally:
        scoring.stop()
        thread.shutdown(wait=False)


class _ActorScoring:
    """A `tasks.model.estimator.Scoring` that calls the actors. It must be used outside the event loop's thread."""

    def __init__(
        self,
        actors: ActorPool,
        sender: ImageSender,
        source: EncodedSource,
        unit: WorkUnit,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._actors, self._source, self._unit, self._loop = actors, source, unit, loop
        self.labels = source.dataset.at(unit.cell.split_seed).labels
        self._sender = sender
        self._lock, self._is_stopped = threading.Lock(), False
        self._pending: Future[Any] = Future()

    def fit(self, evaluation: Evaluation, hyperparameters: Candidate) -> None:
        """Do nothing, as a zero-shot method has nothing to fit."""

    def fallback_settings(self, evaluation: Evaluation) -> Candidate:
        return {}

    def scorable_pairs(self, evaluation: Evaluation) -> Flags:
        return np.ones(self.labels.shape, dtype=bool)

    def folds(self, *, with_pairs: bool) -> Sequence["_ActorScoring"]:
        return ()

    def feasibility(self) -> Floats:
        embeddings = self._source.embeddings_for([self._unit])
        return self._wait_for(self._actors.ask("feasibility", self._unit.cell.settings, embeddings))

    def observe(self, split: Split, questions: Sequence[Question]) -> list[Observation]:
        asked = [(question.evaluation, question.candidates) for question in questions]
        return self._wait_for(_observe(self._actors, self._sender, self._source, self._unit, split, asked))

    def stop(self) -> None:
        """Cancel the actor call in progress, and refuse any further call."""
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


async def _observe(
    actors: ActorPool,
    sender: ImageSender,
    source: EncodedSource,
    unit: WorkUnit,
    split: Split,
    questions: list[tuple[Evaluation, Flags]],
) -> list[Observation]:
    """Score a split's images on the actors, and return one observation per `(evaluation, candidate pairs)` question."""
    labels = source.dataset.at(unit.cell.split_seed).labels
    rows, size = labels.rows(split), IMAGES_PER_REQUEST[actors.has_gpu]

    def share() -> PooledWork:
        return PooledWork(
            uuid.uuid4().hex,
            ray.put({"seen": labels.mask("train"), "questions": questions, "texts": source.tables(unit)}),
        )

    work = await asyncio.to_thread(share)
    parts: dict[int, list[Observation]] = {}
    rejected: dict[str, str] = {}

    def arguments(start: int) -> tuple[Any, ...]:
        return labels.pairs[rows[start : start + size]], source.mode, source.rendering, work

    async def receive(start: int, answer: tuple[list[Observation], dict[int, str], str | None]) -> None:
        actors.notices.about(unit.cell.label, answer[2])
        parts[start] = answer[0]
        rejected.update({source.contents[rows[start + place]]: why for place, why in answer[1].items()})
        meter.advance(len(rows[start : start + size]))

    def call(start: int) -> ActorCall:
        images = sender, rows[start : start + size].tolist()
        return ActorCall(
            "observe", f"cell {unit.cell.label}", partial(arguments, start), partial(receive, start), images
        )

    starts = range(0, len(rows), size)
    with events.progress(unit.cell.label, len(rows), "images") as meter:
        await actors.serve(map(call, starts))
    source.dataset.refuse_rejected(rejected, source.contents)
    return [join(observations) for observations in zip(*(parts[start] for start in starts), strict=True)]
