"""Filling the embedding cache with what one model lacks for one dataset."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.execution.crew import Crew, Request
from orchestrator.sources.encoded import EncodedSource, Shortfall
from orchestrator.terminal.reporter import Reporter
from tasks.encoders.interface import Embedded
from tasks.errors import InputError, counted, first_few

_IMAGES_PER_REQUEST = {False: 16, True: 512}  # without and with a GPU: about a second's work at most


class Embedding:
    """One crew's work on one source. `label` names both."""

    def __init__(self, crew: Crew, source: EncodedSource, label: str, reporter: Reporter) -> None:
        self._crew, self._source, self._label, self._reporter = crew, source, label, reporter

    async def fill(self, shortfall: Shortfall) -> None:
        """Embed and store all of `shortfall`. Whatever ends it early, what was embedded is kept.

        Raises:
            InputError: Listing the images that could not be embedded, once the others are.
        """
        source, rows = self._source, shortfall.rows
        keys, size = [source.contents[row] for row in rows], _IMAGES_PER_REQUEST[self._crew.has_gpu]
        rejected = await self._embed(
            "images", keys, size, source.image_store(), lambda part: source.dataset.read(rows[part])
        )
        names, contents = source.dataset.manifest.images, source.contents
        if bad := [f"{name} {rejected[key]}" for name, key in zip(names, contents, strict=True) if key in rejected]:
            raise InputError(
                f"dataset {source.dataset.name!r}: {counted(len(bad), 'image')} cannot be used. "
                f"Replace them, or delete their rows:{first_few(bad)}"
            )

    async def _embed(
        self, method: str, keys: Sequence[str], size: int, store: EmbeddingStore, inputs: Callable[[slice], Any]
    ) -> dict[str, str]:
        """Call an actor's `method` for every part of `keys`, and return why any were rejected."""
        rejected: dict[str, str] = {}
        if not keys:
            return rejected

        def arguments(part: slice) -> tuple[Any, ...]:
            return inputs(part), self._source.mode

        async def receive(part: slice, embedded: Embedded) -> None:
            rejected.update({keys[part][place]: why for place, why in embedded.rejected.items()})
            kept = [key for key in keys[part] if key not in rejected]
            await asyncio.shield(asyncio.wrap_future(writer.submit(store.add, kept, embedded.vectors)))
            meter.advance(len(keys[part]))

        parts = [slice(start, start + size) for start in range(0, len(keys), size)]
        name = f"embed {method} {self._label}"
        with ThreadPoolExecutor(1) as writer, self._reporter.meter(self._label, len(keys), method) as meter:
            try:
                await self._crew.serve(Request(method, name, partial(arguments, p), partial(receive, p)) for p in parts)
            finally:
                writer.submit(store.flush).result()
        return rejected
