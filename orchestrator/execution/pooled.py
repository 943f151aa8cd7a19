"""Running a zero-shot cell that pools image patch embeddings.

Patch embeddings are not cached, so the scoring runs where the model is loaded. Only a summary of each image's scores
comes back.
"""

import asyncio
import threading
import time
import uuid
from collections.abc import Coroutine, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, TypeVar

import numpy as np

from orchestrator import events
from orchestrator.execution.backend import Encoders, Replica, task_group
from orchestrator.execution.computing import Computed
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.encoded import EncodedSource
from tasks.datasets.labels import Split
from tasks.metrics.bootstrap import Flags, Floats
from tasks.metrics.observations import Observation, join
from tasks.model.estimator import Estimator, Question
from tasks.model.search import Candidate
from tasks.study.settings import Evaluation

T = TypeVar("T")


class PooledScoring:
    """A `tasks.model.estimator.Scoring` that asks a loaded `network`. The work unit's prompts must be cached."""

    def __init__(self, encoders: Encoders, network: str, source: EncodedSource, unit: WorkUnit) -> None:
        self._encoders, self._network, self._source, self._unit = encoders, network, source, unit
        self.labels, self._loop = source.dataset.at(unit.cell.split_seed).labels, asyncio.get_running_loop()
        self._lock, self._is_stopped, self._pending = threading.Lock(), False, Future[Any]()

    async def compute(self, unit: WorkUnit, is_trial: bool) -> Computed:
        """Compute the work unit. Its estimator waits for each answer, so it runs in a thread."""
        began = time.monotonic()
        try:
            results = await asyncio.to_thread(Estimator(unit.cell.settings, self).evaluate, unit.evaluations)
        finally:
            with self._lock:
                self._is_stopped = True
                self._pending.cancel()
        return Computed(results, time.monotonic() - began)

    def fit(self, evaluation: Evaluation, hyperparameters: Candidate) -> None:
        """Do nothing, as a zero-shot method has nothing to fit."""

    def fallback_settings(self, evaluation: Evaluation) -> Candidate:
        return {}

    def scorable_pairs(self, evaluation: Evaluation) -> Flags:
        return np.ones(self.labels.shape, dtype=bool)

    def folds(self, *, with_pairs: bool) -> Sequence["PooledScoring"]:
        return ()

    def feasibility(self) -> Floats:
        embeddings = self._source.embeddings_for([self._unit])
        return self._wait_for(self._encoders.call("feasibility", self._unit.cell.settings, embeddings))

    def observe(self, split: Split, questions: Sequence[Question]) -> list[Observation]:
        asked = [(question.evaluation, question.candidates) for question in questions]
        cell = {"seen": self.labels.mask("train"), "questions": asked, "texts": self._source.tables(self._unit)}
        return self._wait_for(self._observe(self.labels.rows(split).tolist(), self._encoders.share(cell)))

    async def _observe(self, all_rows: list[int], cell: Any) -> list[Observation]:
        """Score images, or raise an `InputError` that lists those that could not be decoded."""
        encoders, source, label = self._encoders, self._source, self._unit.cell.label
        key, rejected, size = uuid.uuid4().hex, dict[str, str](), encoders.request_size

        async def request(rows: list[int], replica: Replica) -> Any:
            chunks = await replica.decode(self._network, source.dataset, rows, source.rendering)
            arguments = self._network, source.cached.precision, key, cell, self.labels.pairs[rows]
            return await replica.call("observe", *arguments, *chunks)

        async def score(rows: list[int]) -> list[Observation]:
            observations, flaws, notice = await encoders.run(partial(request, rows))
            encoders.notices.about(label, notice)
            rejected.update({source.contents[rows[place]]: why for place, why in flaws.items()})
            meter.advance(len(rows))
            return observations

        with events.progress(label, len(all_rows), "images", fleeting=True) as meter:
            async with task_group() as group:
                parts = [group.create_task(score(all_rows[at : at + size])) for at in range(0, len(all_rows), size)]
        source.dataset.refuse_rejected(rejected, source.contents)
        return [join(observations) for observations in zip(*(part.result() for part in parts), strict=True)]

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the event loop, and block the estimator's thread until its result is ready."""
        with self._lock:
            if self._is_stopped:
                work.close()
                raise CancelledError
            self._pending = asyncio.run_coroutine_threadsafe(work, self._loop)
        return self._pending.result()
