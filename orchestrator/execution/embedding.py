"""Embedding the images and prompts of one dataset that the cache lacks for one model."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator import events
from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.execution.batches import Job, MilestoneWatch, Part, Stores, best_mode, embed
from orchestrator.execution.image_transfer import ImageSender
from orchestrator.execution.outdated import Cached, OutdatedError
from orchestrator.execution.workplace import Encoders
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.sources.dataset import listed
from orchestrator.sources.encoded import EncodedSource, Shortfall, prompt_key
from tasks.encoders.interface import OTHER_POOLING, Mode, Profile
from tasks.errors import WeightsError, counted

_OUTPUT: Part = None


@dataclass
class Embedding:
    """The embedding of one dataset by one model.

    Attributes:
        subject: The names of the model and of the dataset.
        shortfall: What the cache lacks.
        twin: The same dataset's source for a model that differs in pooling alone. Its cache is filled too.
        companions: The same dataset's embeddings by models that are loaded beside this one. Each is given those of
            this model's decoded images that it lacks too.
    """

    encoders: Encoders
    subject: Subject
    source: EncodedSource
    shortfall: Shortfall
    sender: ImageSender
    twin: EncodedSource | None
    companions: Sequence["Embedding"] = ()

    @property
    def model(self) -> str:
        return self.subject[0]

    @property
    def label(self) -> str:
        return "/".join(self.subject)

    @property
    def profile(self) -> Profile:
        return self.encoders.profiles[self.model]

    async def best_mode(self) -> Mode:
        """Return the mode in which to embed the remaining images, or in which to pool patches."""
        source, shortfall = self.source, self.shortfall
        if not shortfall.rows and not shortfall.pooled:
            return source.mode
        rows = shortfall.read or source.dataset.labels.rows("test").tolist()
        keys, lacking = [source.contents[row] for row in rows], len(shortfall.rows)

        def read(part: slice) -> list[bytes]:
            return source.dataset.read(rows[part])

        return await best_mode(self.encoders, self.model, source.cached, source.mode, keys, lacking, read, self.label)

    async def fill(self, start: Callable[[list[WorkUnit]], None], queued: int) -> None:
        """Embed and store the images and prompts that are lacking. Finished vectors are kept even if this ends early.

        `start` is given the work units of each milestone, once all that they read is stored. `queued` is how many
        images of other datasets the model has yet to embed after these.

        Raises:
            InputError: If some images could not be embedded. It is raised after the other images are stored.
            WeightsError: If some prompts could not be embedded. It is raised after the other prompts are stored.
            OutdatedError: If, under `--force`, the model disagrees with the cache. No disagreeing vector is stored.
        """
        source, shortfall = self.source, self.shortfall
        if shortfall.forced and not source.cached.is_renewed and source.cached.contradicts(self.profile):
            raise OutdatedError
        source.cached.remember(self.profile)
        # Early cells need their prompts. Otherwise images go first, as they are likelier to show an outdated cache.
        if shortfall.milestones:
            await self._fill_texts()
            await self._fill_images(start, queued)
        else:
            await self._fill_images(start, queued)
            await self._fill_texts()

    async def _fill_images(self, start: Callable[[list[WorkUnit]], None], queued: int) -> None:
        source, shortfall = self.source, self.shortfall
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

        keys = [source.contents[row] for row in rows]
        lacked = {companion.model: companion._lacking_of(keys) for companion in self.companions}
        helped = {companion.model: companion for companion in self.companions if lacked[companion.model]}

        def options(part: slice) -> tuple[Any, ...]:
            modes = {name: helped[name].source.mode for name in helped if lacked[name].intersection(keys[part])}
            return source.mode, (len(rows) - part.start) // self.encoders.size, source.rendering, modes

        stores = [*image_stores.items(), *await asyncio.to_thread(self._twin_stores, keys)]
        companion_stores = {name: await asyncio.to_thread(helped[name]._stores_as_companion, keys) for name in helped}
        if helped:
            events.note(f"{self.label}: each image is read once, and embedded by {', '.join(helped)} too")
        if rows and (unread := len(source.contents) - len(shortfall.read)):
            events.note(f"{self.label}: embedding {counted(len(rows), 'image')}, and not {unread:,} that no cell reads")
        watch = MilestoneWatch(shortfall.milestones, start)
        job = Job(
            self.model,
            self.label,
            "images",
            keys,
            stores,
            options,
            cached,
            (self.sender, rows),
            watch,
            queued,
            companion_stores,
        )
        source.dataset.refuse_rejected(await embed(self.encoders, job), source.contents)

    async def _fill_texts(self) -> None:
        prompts, store, cached = self.shortfall.prompts, self.source.cached.text_store(), dict[Part, Cached]()
        keys = list(map(prompt_key, prompts))
        if self.shortfall.forced and not self.source.cached.is_renewed:
            cached[_OUTPUT] = await asyncio.to_thread(Cached.of, store, keys)
        job = Job(self.model, self.label, "texts", keys, [(_OUTPUT, store)], lambda part: (prompts[part],), cached)
        if rejected := await embed(self.encoders, job):
            flaws = {repr(prompt): rejected[key] for prompt, key in zip(prompts, keys, strict=True) if key in rejected}
            raise WeightsError(f"it cannot embed {counted(len(flaws), 'prompt')}:{listed(flaws)}")

    def _lacking_of(self, keys: Sequence[str]) -> set[str]:
        """Return those of some images' keys that this model has yet to embed."""
        return {self.source.contents[row] for row in self.shortfall.rows}.intersection(keys)

    def _stores_as_companion(self, keys: Sequence[str]) -> Stores:
        """Return the stores that are to receive this model's vectors of images that another model has decoded."""
        return [*self._settled_stores(self.source, keys).items(), *self._twin_stores(keys)]

    def _twin_stores(self, keys: Sequence[str]) -> Stores:
        """Return the twin's stores, each with the part of this model's vectors that it is to receive for `keys`."""
        stores = self._settled_stores(self.twin, keys) if self.twin and keys else {}
        return [(OTHER_POOLING if part is _OUTPUT else part, store) for part, store in stores.items()]

    def _settled_stores(self, source: EncodedSource, keys: Sequence[str]) -> dict[Part, EmbeddingStore]:
        """Return a source's stores for this model's mode. They keep whatever they already hold for `keys`."""
        source.cached.remember(self.profile)
        stores = source.cached.image_stores(self.source.mode)
        for store in stores.values():
            store.settle(keys)
        return stores
