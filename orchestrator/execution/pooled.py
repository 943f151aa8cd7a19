"""Running a zero-shot cell that needs patches on the model's actors, which return each image's summary alone."""

import asyncio
import uuid
from functools import partial
from typing import Any

import ray

from orchestrator.execution.actor import PooledWork
from orchestrator.execution.crew import Crew, Request
from orchestrator.execution.embedding import IMAGES_PER_REQUEST
from orchestrator.planning.plan import Job
from orchestrator.sources.encoded import EncodedSource
from orchestrator.terminal.reporter import Reporter
from tasks.cells.inputs import TextTable
from tasks.datasets.labels import Split
from tasks.metrics.observations import Observation, join


async def observe_pooled(
    crew: Crew, source: EncodedSource, job: Job, split: Split, reporter: Reporter
) -> list[Observation]:
    """The observation of a split for each of a job's evaluations. Its prompts must be in the cache.

    Raises:
        InputError: Listing the images that could not be decoded.
    """
    labels, rows, size = source.dataset.labels, source.dataset.labels.rows(split), IMAGES_PER_REQUEST[crew.has_gpu]

    def share() -> PooledWork:
        texts = {
            kind: TextTable(numbers, source.texts(prompts)) for kind, (numbers, prompts) in source.wording(job).items()
        }
        return PooledWork(
            uuid.uuid4().hex,
            ray.put({"labels": labels, "evaluations": job.evaluations, "texts": texts, "split": split}),
        )

    work = await asyncio.to_thread(share)
    parts: dict[int, list[Observation]] = {}
    rejected: dict[str, str] = {}

    def arguments(start: int) -> tuple[Any, ...]:
        part = rows[start : start + size]
        return source.dataset.read(part.tolist()), labels.pairs[part], source.mode, work

    async def receive(start: int, answer: tuple[list[Observation], dict[int, str]]) -> None:
        parts[start] = answer[0]
        rejected.update({source.contents[rows[start + place]]: why for place, why in answer[1].items()})
        meter.advance(len(rows[start : start + size]))

    starts, name = range(0, len(rows), size), f"cell {job.cell.label}"
    with reporter.meter(job.cell.label, len(rows), "images") as meter:
        await crew.serve(Request("observe", name, partial(arguments, at), partial(receive, at)) for at in starts)
    source.dataset.refuse(rejected)
    return [join(observations) for observations in zip(*(parts[start] for start in starts), strict=True)]
