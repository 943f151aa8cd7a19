"""Running a zero-shot cell that needs patches on the model's actors, which return each image's summary alone."""

import asyncio
import uuid
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import ray

from orchestrator.execution.actor import PooledWork
from orchestrator.execution.actor_pool import ActorCall, ActorPool
from orchestrator.execution.embedding import IMAGES_PER_REQUEST
from orchestrator.planning.plan import Job
from orchestrator.sources.encoded import EncodedSource
from orchestrator.terminal.reporter import Reporter
from tasks.cell_data.inputs import Evaluation
from tasks.datasets.labels import Split
from tasks.metrics import Result
from tasks.metrics.bootstrap import Flags
from tasks.metrics.observations import Observation, join, measure
from tasks.metrics.threshold import Thresholds


async def pooled_results(actors: ActorPool, source: EncodedSource, job: Job, reporter: Reporter) -> list[Result]:
    """The result of each of a job's evaluations. Its prompts must be in the cache.

    Raises:
        InputError: Listing the images that could not be decoded.
    """
    labels, observe = source.dataset.labels, partial(_observe, actors, source, job, reporter)
    allowed = dict.fromkeys(job.evaluations, np.ones(labels.shape, dtype=bool))
    chosen: dict[Evaluation, dict[str, float]] = {evaluation: {} for evaluation in job.evaluations}
    if job.cell.settings.feasibility:
        thresholds: Thresholds = await actors.ask(
            "thresholds", job.cell.settings, await asyncio.to_thread(source.embeddings)
        )
        bands = thresholds.bands()
        summaries: list[Any] = await observe("val", [(replace(e, top_k=()), band) for e in allowed for band in bands])
        for place, evaluation in enumerate(job.evaluations):
            threshold = thresholds.choose(summaries[place * len(bands) :][: len(bands)])
            allowed[evaluation], chosen[evaluation] = thresholds.kept(threshold), {"feasibility_threshold": threshold}

    def questions(split: Split) -> list[tuple[Evaluation, Flags]]:
        return [(e, mask & labels.candidates(e.world or "open", split)) for e, mask in allowed.items()]

    tests, calibrates = await observe("test", questions("test")), labels.can_choose() and any(e.world for e in allowed)
    checks = await observe("val", questions("val")) if calibrates else [None] * len(tests)
    return [
        replace(await asyncio.to_thread(measure, test, labels, "test", check, e.top_k), chosen=chosen[e])
        for e, test, check in zip(job.evaluations, tests, checks, strict=True)
    ]


async def _observe(
    actors: ActorPool,
    source: EncodedSource,
    job: Job,
    reporter: Reporter,
    split: Split,
    questions: list[tuple[Evaluation, Flags]],
) -> list[Observation]:
    labels, rows, size = source.dataset.labels, source.dataset.labels.rows(split), IMAGES_PER_REQUEST[actors.has_gpu]

    def share() -> PooledWork:
        return PooledWork(
            uuid.uuid4().hex,
            ray.put({"seen": labels.mask("train"), "questions": questions, "texts": source.tables(job)}),
        )

    work = await asyncio.to_thread(share)
    parts: dict[int, list[Observation]] = {}
    rejected: dict[str, str] = {}

    def arguments(start: int) -> tuple[Any, ...]:
        part = rows[start : start + size]
        return source.dataset.read(part.tolist()), labels.pairs[part], source.mode, work

    async def receive(start: int, answer: tuple[list[Observation], dict[int, str], str | None]) -> None:
        actors.notices.about(job.cell.label, answer[2])
        parts[start] = answer[0]
        rejected.update({source.contents[rows[start + place]]: why for place, why in answer[1].items()})
        meter.advance(len(rows[start : start + size]))

    starts, name = range(0, len(rows), size), f"cell {job.cell.label}"
    with reporter.meter(job.cell.label, len(rows), "images") as meter:
        await actors.serve(ActorCall("observe", name, partial(arguments, at), partial(receive, at)) for at in starts)
    source.dataset.refuse(rejected, source.contents)
    return [join(observations) for observations in zip(*(parts[start] for start in starts), strict=True)]
