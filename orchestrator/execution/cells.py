"""Running a sweep's cells, each as soon as its embeddings exist, and recording each one's results or failure.

Patch embeddings are not cached, so a cell that needs them is scored where the model is loaded. Only a summary of
each image's scores comes back.
"""

import asyncio
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from orchestrator import events
from orchestrator.events import Progress
from orchestrator.execution.backend import Backend, Compute, Encoders, Images, Replica, task_group
from orchestrator.execution.computing import CellTask, Computed, SubjectVectors
from orchestrator.execution.embedding import Embedding
from orchestrator.execution.passes import Pass
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.runs.trials import Trials
from orchestrator.runs.work_tracker import WorkTracker
from orchestrator.sources.base import ScoresSource, Source, diagnose
from orchestrator.sources.encoded import CacheMisses, EncodedSource
from tasks.atomic import StorageError
from tasks.datasets.labels import PromptKind, Split
from tasks.embeddings import TextTable
from tasks.errors import first_few
from tasks.metrics import Result
from tasks.metrics.bootstrap import Flags, Floats
from tasks.metrics.observations import Observation, join
from tasks.model.estimator import Candidate, Estimator, Fit
from tasks.study.settings import Evaluation, is_zero_shot

# A function that computes an untuned work unit. Its second argument says whether that is a trial.
ComputeUnit = Callable[[WorkUnit, bool], Awaitable[Computed]]
_EARLY_ROWS = 5
T = TypeVar("T")


async def execute(tracker: WorkTracker, passes: Sequence[Pass], backend: Backend) -> None:
    """Run the passes and every work unit that is pending in the tracker, and record the results or failures there.

    Raises:
        StorageError: If a result cannot be stored.
    """
    lacking = {each.subject for this in passes for each in this.misses}
    with events.progress("Cells", tracker.count(), "cells", waits=True) as meter:
        try:
            async with task_group() as group:
                scheduler = _Scheduler(tracker, backend, meter, group)
                scheduler.ready([unit for unit in chain(*tracker.pending.values()) if unit.cell.subject not in lacking])
                await scheduler.run(passes)
                scheduler.is_embedding = False
        finally:
            tracker.hardware |= backend.hardware()


class _Scheduler(Embedding):
    """A runner of passes that starts each work unit in `group` once its vectors are stored."""

    def __init__(self, tracker: WorkTracker, backend: Backend, meter: Progress, group: asyncio.TaskGroup) -> None:
        super().__init__(backend)
        self._tracker, self._meter, self._group = tracker, meter, group
        self._started, self._has_shown_results = set[WorkUnit](), False
        self.is_embedding, tracker.embedding = True, self.timings

    def ready(self, units: Sequence[WorkUnit]) -> None:
        by_subject: dict[Subject, list[WorkUnit]] = {}
        for unit in units:
            if unit not in self._started and not self._tracker.sources[unit.cell.subject].needs_patches(unit):
                self._started.add(unit)
                by_subject.setdefault(unit.cell.subject, []).append(unit)
        for subject, same in by_subject.items():
            self._group.create_task(self._run_cells(subject, same))

    async def pool(self, encoders: Encoders, network: str, misses: CacheMisses) -> None:
        for unit in misses.pooled:  # a device holds the prompts of one cell at a time
            if unit in self._tracker.pending[misses.subject]:
                await self._run_unit(unit, PooledScoring(encoders, network, misses.source, unit).compute)

    def fail(self, subjects: Sequence[Subject], error: Exception) -> None:
        super().fail(subjects, error)
        waiting = [unit for each in subjects for unit in self._tracker.pending[each] if unit not in self._started]
        self._tracker.fail(waiting, error)

    async def _run_cells(self, subject: Subject, units: Sequence[WorkUnit]) -> None:
        """Run work units. If embedding goes on after them, save the run; the first time, show their results too."""
        await self._run_subject(self._tracker.sources[subject], units)
        if self.is_embedding:
            self._tracker.save("running")
            if not self._has_shown_results and (lines := self._tracker.headlines(units)):
                self._has_shown_results = True
                events.note(f"The first results are ready for `orch report`:{first_few(lines, limit=_EARLY_ROWS)}")

    async def _run_subject(self, source: Source, units: Sequence[WorkUnit]) -> None:
        """Run work units of one subject. The zero-shot and the whitened ones start first, as they take longest."""
        if isinstance(source, ScoresSource):  # its file may be too large to send to a worker

            async def measure(unit: WorkUnit, is_trial: bool) -> Computed:
                began = time.monotonic()
                return Computed(await asyncio.to_thread(source.results, unit), time.monotonic() - began)

            for unit in units:
                await self._run_unit(unit, measure)
            return
        places: dict[WorkUnit, dict[PromptKind, int]] = {unit: {} for unit in units}

        def computing(planned: WorkUnit, compute: Compute) -> ComputeUnit:
            def compute_unit(unit: WorkUnit, is_trial: bool) -> Awaitable[Computed]:
                cell, code = unit.cell, source.code_of(unit)
                task = CellTask(cell.label, cell.settings, unit.evaluations, is_trial, code, places[planned])
                return compute(task, self._tracker.count() * (planned.cell.trial_count if is_trial else 1) - 1)

            return compute_unit

        def is_quick(unit: WorkUnit) -> bool:
            return not is_zero_shot(unit.cell.settings) and unit.cell.settings["whitening"] == "none"

        with self._recording_failures(units):
            async with self.backend.holding(lambda: _read(source, places)) as compute, task_group() as group:
                for unit in sorted(units, key=is_quick):
                    group.create_task(self._run_unit(unit, computing(unit, compute)))

    async def _run_unit(self, unit: WorkUnit, compute: ComputeUnit) -> None:
        """Run a work unit. A tuned one runs its trials on the validation split, and then each winner on `test`."""
        results, seconds = dict[Evaluation, Result](), list[float]()
        by_evaluation = dict.fromkeys(unit.evaluations, 0.0)

        async def run_one(untuned: WorkUnit, *, is_trial: bool) -> None:
            label = ("trial " if is_trial else "") + untuned.cell.label
            computed = await compute(untuned, is_trial)
            self.backend.notices.about(label, computed.notice)
            self._tracker.log(label, computed.printed)
            seconds.append(computed.seconds)
            for evaluation, result in zip(untuned.evaluations, computed.results, strict=True):
                by_evaluation[evaluation] += result.seconds
                results[evaluation] = replace(result, seconds=by_evaluation[evaluation])
            if is_trial:
                trials.add(untuned, computed.results)
                self._tracker.trials_run += 1
                meter.advance(len(untuned.evaluations))

        async def run_each(untuned: Sequence[WorkUnit], *, is_trial: bool) -> None:
            async with task_group() as group:
                for each in untuned:
                    group.create_task(run_one(each, is_trial=is_trial))

        with self._meter.working(), self._recording_failures([unit]):
            if unit.cell.tuned:
                trials = Trials(unit, self._tracker.sources[unit.cell.subject], force=self._tracker.force)
                total = unit.cell.trial_count * len(unit.evaluations)
                with events.progress(f"Tuning {unit.cell.label}", total, "scores", fleeting=True) as meter:
                    for lacking in trials.rounds():
                        await run_each(lacking, is_trial=True)
                await run_each(trials.winners(), is_trial=False)
                results = {evaluation: trials.annotate(evaluation, result) for evaluation, result in results.items()}
            else:
                await run_one(unit, is_trial=False)
            self._tracker.finish(unit, [results[evaluation] for evaluation in unit.evaluations], sum(seconds))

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
            self._tracker.fail(units, error)
        self._meter.advance(self._tracker.ended - self._meter.done)


def _read(source: Source, places: dict[WorkUnit, dict[PromptKind, int]]) -> SubjectVectors:
    """Read the vectors of the work units in `places`, and enter there which tables of prompts each one reads."""
    tables: list[TextTable] = []
    known: dict[tuple[bytes, tuple[str, ...]], int] = {}
    for unit, own in places.items():
        for kind, (numbers, prompts) in source.wording(unit).items():
            own[kind] = known.setdefault((numbers.tobytes(), tuple(prompts)), len(tables))
            if own[kind] == len(tables):
                tables.append(source.table(numbers, prompts))
    embeddings = source.embeddings_for(list(places))
    diagnose(source, list(places), embeddings)  # it caches its findings, so the vectors are not read again for them
    return SubjectVectors(embeddings, tables)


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

    def observe(self, split: Split, fits: Sequence[Fit]) -> list[Observation]:
        asked = [(fit.evaluation, fit.candidates(split)) for fit in fits]
        cell = {"seen": self.labels.mask("train"), "questions": asked, "texts": self._source.tables(self._unit)}
        return self._wait_for(self._observe(self.labels.rows(split).tolist(), self._encoders.share(cell)))

    async def _observe(self, all_rows: list[int], cell: Any) -> list[Observation]:
        """Score images, or raise an `InputError` that lists those that could not be decoded."""
        encoders, source, label = self._encoders, self._source, self._unit.cell.label
        key, rejected, size = uuid.uuid4().hex, dict[str, str](), encoders.request_size
        images = Images(source.dataset.name, source.dataset.locate, source.rendering)

        async def request(rows: list[int], replica: Replica) -> Any:
            chunks = await replica.decode(self._network, images, rows)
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
