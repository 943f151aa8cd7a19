"""Embedding the images and prompts of one dataset that the cache lacks for one model."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from orchestrator import events
from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.execution.batches import Job, MilestoneWatch, Part, best_mode, embed
from orchestrator.execution.image_transfer import ImageSender
from orchestrator.execution.outdated import Cached, OutdatedError
from orchestrator.execution.workplace import Encoders
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.dataset import listed
from orchestrator.sources.encoded import EncodedSource, Shortfall, prompt_key
from tasks.encoders.interface import OTHER_POOLING, Mode
from tasks.errors import WeightsError, counted

_OUTPUT: Part = None


@dataclass(frozen=True)
class Embedding:
    """The embedding of one dataset by one model, which is called `label` in messages.

    `twin` is the same dataset's source for a model that differs in pooling alone. Its cache is filled too.
    """

    encoders: Encoders
    source: EncodedSource
    sender: ImageSender
    label: str
    twin: EncodedSource | None

    async def best_mode(self, shortfall: Shortfall) -> Mode:
        """Return the mode in which to embed the remaining images, or in which to pool patches."""
        source = self.source
        if not shortfall.rows and not shortfall.pooled:
            return source.mode
        rows = shortfall.read or source.dataset.labels.rows("test").tolist()
        keys, lacking = [source.contents[row] for row in rows], len(shortfall.rows)

        def read(part: slice) -> list[bytes]:
            return source.dataset.read(rows[part])

        return await best_mode(self.encoders, source.cached, source.mode, keys, lacking, read, self.label)

    async def fill(self, shortfall: Shortfall, start: Callable[[list[WorkUnit]], None], queued: int) -> None:
        """Embed and store the images and prompts of `shortfall`. Finished vectors are kept even if this ends early.

        `start` is given the work units of each milestone, once all that they read is stored. `queued` is how many
        images of other datasets the model has yet to embed after these.

        Raises:
            InputError: If some images could not be embedded. It is raised after the other images are stored.
            WeightsError: If some prompts could not be embedded. It is raised after the other prompts are stored.
            OutdatedError: If, under `--force`, the model disagrees with the cache. No disagreeing vector is stored.
        """
        source = self.source
        if shortfall.forced and not source.cached.is_renewed and source.cached.contradicts(self.encoders.profile):
            raise OutdatedError
        source.cached.remember(self.encoders.profile)
        # Early cells need their prompts. Otherwise images go first, as they are likelier to show an outdated cache.
        steps = [partial(self._fill_images, shortfall, start, queued), partial(self._fill_texts, shortfall)]
        for step in reversed(steps) if shortfall.milestones else steps:
            await step()

    async def _fill_images(self, shortfall: Shortfall, start: Callable[[list[WorkUnit]], None], queued: int) -> None:
        source = self.source
        image_stores, cached = source.cached.image_stores(source.mode), dict[Part, Cached]()
        if shortfall.forced and not source.cached.is_renewed:
            for part, store in image_stores.items():
                cached[part] = await asyncio.to_thread(Cached.of, store, source.contents, source.mode)
        elif shortfall.rows and len(image_stores) > 1:  # an image that lacks one layer may have its other vectors
            for store in image_stores.values():
                await asyncio.to_thread(store.settle, source.contents)
        # Cached images go first, so that an outdated cache is detected before any new image's vector is added to it.
        known = cached.get(_OUTPUT, Cached()).vectors
        rows = sorted(shortfall.rows, key=lambda row: source.contents[row] not in known)

        def options(part: slice) -> tuple[Any, ...]:
            return source.mode, (len(rows) - part.start) // self.encoders.size, source.rendering

        keys = [source.contents[row] for row in rows]
        stores = [*image_stores.items(), *await asyncio.to_thread(self._twin_stores, keys)]
        if rows and (unread := len(source.contents) - len(shortfall.read)):
            events.note(f"{self.label}: embedding {counted(len(rows), 'image')}, and not {unread:,} that no cell reads")
        watch = MilestoneWatch(shortfall.milestones, start)
        job = Job(self.label, "images", keys, stores, options, cached, (self.sender, rows), watch, queued)
        source.dataset.refuse_rejected(await embed(self.encoders, job), source.contents)

    async def _fill_texts(self, shortfall: Shortfall) -> None:
        prompts, store, cached = shortfall.prompts, self.source.cached.text_store(), dict[Part, Cached]()
        keys = list(map(prompt_key, prompts))
        if shortfall.forced and not self.source.cached.is_renewed:
            cached[_OUTPUT] = await asyncio.to_thread(Cached.of, store, keys)
        job = Job(self.label, "texts", keys, [(_OUTPUT, store)], lambda part: (prompts[part],), cached)
        if rejected := await embed(self.encoders, job):
            flaws = {repr(prompt): rejected[key] for prompt, key in zip(prompts, keys, strict=True) if key in rejected}
            raise WeightsError(f"it cannot embed {counted(len(flaws), 'prompt')}:{listed(flaws)}")

    def _twin_stores(self, keys: Sequence[str]) -> list[tuple[Part, EmbeddingStore]]:
        """Return the twin's stores, each with the part of this model's vectors that it is to receive for `keys`."""
        if self.twin is None or not keys:
            return []
        self.twin.cached.remember(self.encoders.profile)
        stores = self.twin.cached.image_stores(self.source.mode)
        for store in stores.values():
            store.settle(keys)
        return [(OTHER_POOLING if part is _OUTPUT else part, store) for part, store in stores.items()]
