"""Putting subjects' vectors into Ray's object store, with only as many subjects there at once as fit."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import ray

from orchestrator.execution.reading import VectorReader
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.ray_options import POLL_SECONDS
from orchestrator.sources.base import Source
from tasks.datasets.labels import Labels, PromptKind

_READ_AHEAD_BYTES = 512 << 20


@dataclass(frozen=True)
class Inputs:
    """The vectors that one work unit reads, as references into Ray's object store.

    Attributes:
        labels: The images' labels.
        embeddings: A reference to the images' `Embeddings`.
        texts: A reference to the `TextTable` of each kind of prompt.
        image_bytes: The size of the image vectors.
        text_bytes: The total size of the prompt vectors.
    """

    labels: Labels
    embeddings: Any
    texts: dict[PromptKind, Any]
    image_bytes: int
    text_bytes: int


class InputStore:
    """A limit of `room` bytes on the inputs in the object store. A subject that is alone there may exceed it.

    Beyond `_READ_AHEAD_BYTES`, no further subject is read until only two work units remain for each core.
    """

    def __init__(self, room: int, cores: Callable[[], int]) -> None:
        self._room, self._cores, self._held = room, cores, 0
        self._loading, self._subjects = asyncio.Lock(), list[Subject]()

    @asynccontextmanager
    async def holding(
        self, reader: VectorReader, source: Source, units: Sequence[WorkUnit]
    ) -> AsyncIterator[dict[WorkUnit, Inputs]]:
        """Wait for room, put a subject's vectors into the object store, and yield each work unit's `Inputs`.

        Work units that read the same prompts share one table.
        """
        async with self._loading:
            pending = reader.tracker.pending
            while (
                self._held > _READ_AHEAD_BYTES and sum(len(pending[s]) for s in set(self._subjects)) > 2 * self._cores()
            ):
                await asyncio.sleep(POLL_SECONDS)
            embeddings, tables, places = await asyncio.to_thread(reader.read, source, units)
            sizes = [embeddings.nbytes, *(table.vectors.nbytes for table in tables)]
            while self._held and self._held + sum(sizes) > self._room:
                await asyncio.sleep(POLL_SECONDS)
            references = await asyncio.to_thread(list, map(ray.put, [embeddings, *tables]))
            self._held += sum(sizes)
            self._subjects.append(subject := units[0].cell.subject)
        labels = embeddings.labels
        del embeddings, tables  # the object store holds copies
        try:
            yield {
                unit: Inputs(
                    labels,
                    references[0],
                    {kind: references[1 + place] for kind, place in by_kind.items()},
                    sizes[0],
                    sum(sizes[1 + place] for place in by_kind.values()),
                )
                for unit, by_kind in places.items()
            }
        finally:
            self._held -= sum(sizes)
            self._subjects.remove(subject)
