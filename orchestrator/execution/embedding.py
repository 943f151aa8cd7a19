"""Embedding the images and prompts of one dataset that the cache lacks for one model."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from ray.util.metrics import Counter

from orchestrator import events
from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.execution.actor_pool import ActorCall, ActorPool
from orchestrator.execution.image_transfer import ImageSender
from orchestrator.execution.outdated import Cached, OutdatedError
from orchestrator.planning.images_read import Milestone
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.dataset import listed
from orchestrator.sources.encoded import EncodedSource, Shortfall, prompt_key
from tasks.encoders.interface import OTHER_POOLING, Embedded, Mode
from tasks.errors import WeightsError, counted

# Request sizes, keyed by whether the actors have a GPU. Each request is one to a few seconds of work.
IMAGES_PER_REQUEST = {False: 16, True: 512}
_PROMPTS_PER_REQUEST = {False: 1024, True: 8192}
_LARGEST_REQUEST = IMAGES_PER_REQUEST[True]
_TIMED_REQUESTS = 64
_SAMPLES = 64

Part = int | None  # a key of `Embedded.parts`: a layer's number, or None for the output
_OUTPUT: Part = None


class _MilestoneWatch:
    """Follows which inputs have been embedded, in any order, and finds the milestones that this reaches."""

    def __init__(self, milestones: Sequence[Milestone], start: Callable[[list[WorkUnit]], None]) -> None:
        self.start, self._ahead = start, list(milestones)
        self._unbroken, self._stops = 0, dict[int, int]()

    def reached(self, part: slice) -> list[WorkUnit]:
        """Note that a slice of the inputs is embedded, and return the work units that now lack nothing."""
        self._stops[part.start] = part.stop
        while self._unbroken in self._stops:
            self._unbroken = self._stops.pop(self._unbroken)
        units = []
        while self._ahead and self._ahead[0].images <= self._unbroken:
            units += self._ahead.pop(0).units
        return units


class _Job(NamedTuple):
    """A list of images or prompts to embed.

    Attributes:
        method: The actors' method: `images` or `texts`.
        keys: The cache key of each input.
        size: The number of inputs per request. It grows if the first requests are answered quickly.
        stores: Each store, with the part of the vectors that it receives if the model gives that part.
        cached: Cached vectors with which the new vectors must agree.
        arguments: A function that returns the method's arguments for a slice of the inputs.
        rows: The dataset's row of each input, if the inputs are images. Their files precede the `arguments`.
        watch: What starts the work units that need only the first inputs.
        queued: How many such inputs later jobs have.
    """

    method: str
    keys: Sequence[str]
    size: int
    stores: Sequence[tuple[Part, EmbeddingStore]]
    cached: Mapping[Part, Cached]
    arguments: Callable[[slice], Any]
    rows: Sequence[int] = ()
    watch: _MilestoneWatch | None = None
    queued: int = 0


class Embedding:
    """The embedding of one dataset by one model's actors.

    Args:
        actors: The model's actors.
        source: The model's source for the dataset.
        sender: The sender of the dataset's images.
        label: The name of the model and the dataset in messages.
        twin: The same dataset's source for a model that differs in pooling alone. Its cache is filled too.
    """

    def __init__(
        self, actors: ActorPool, source: EncodedSource, sender: ImageSender, label: str, twin: EncodedSource | None
    ) -> None:
        self._actors, self._source, self._label, self._twin = actors, source, label, twin
        self._sender = sender

    async def best_mode(self, shortfall: Shortfall) -> Mode:
        """Return the mode (precision and image decoder) in which to embed the remaining images.

        A CPU always uses the model's most exact mode. A GPU keeps the current mode if most of the images that are read
        are cached in it and not all of them are to be embedded. Otherwise a GPU takes the fastest mode whose vectors
        agree with the exact mode's on a sample of those images.
        """
        source, modes = self._source, self._source.spec.modes()
        if not shortfall.rows and not shortfall.pooled:
            return source.mode
        if not self._actors.has_gpu:
            if source.mode != modes[0]:
                cached = " and ".join(source.mode)
                events.note(f"{self._label}: its cached vectors are a GPU's ({cached}), so a CPU starts afresh")
            return modes[0]
        rows = shortfall.read or source.dataset.labels.rows("test").tolist()
        keys = {source.contents[row] for row in rows}
        if 2 * await asyncio.to_thread(source.image_store().count, keys) > len(keys) > len(shortfall.rows):
            return source.mode
        samples = await asyncio.to_thread(source.dataset.read, rows[:: max(len(rows) // _SAMPLES, 1)][:_SAMPLES])
        mode: Mode = await self._actors.ask("choose_mode", modes, samples)
        if len(modes) > 1:
            events.note(
                f"{self._label}: using {' and '.join(mode)}, the quickest way whose vectors agree with the exact "
                "ones on a sample of its images"
            )
        return mode

    async def fill(self, shortfall: Shortfall, start: Callable[[list[WorkUnit]], None], queued: int) -> None:
        """Embed and store the images and prompts of `shortfall`. Finished vectors are kept even if this ends early.

        Args:
            shortfall: What to embed.
            start: A function that is given the work units of each milestone, once all that they read is stored.
            queued: How many images of other datasets the model has yet to embed after these.

        Raises:
            InputError: If some images could not be embedded. It is raised after the other images are stored.
            WeightsError: If some prompts could not be embedded. It is raised after the other prompts are stored.
            OutdatedError: If, under `--force`, the model disagrees with the cache. No disagreeing vector is stored.
        """
        source = self._source
        if shortfall.forced and not source.cached.is_renewed and source.cached.contradicts(self._actors.profile):
            raise OutdatedError
        source.cached.remember(self._actors.profile)
        # Early cells need their prompts. Otherwise images go first, as they are likelier to show an outdated cache.
        steps = [partial(self._fill_images, shortfall, start, queued), partial(self._fill_texts, shortfall)]
        for step in reversed(steps) if shortfall.milestones else steps:
            await step()

    async def _fill_images(self, shortfall: Shortfall, start: Callable[[list[WorkUnit]], None], queued: int) -> None:
        source = self._source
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
            return source.mode, (len(rows) - part.start) // self._actors.size, source.rendering

        keys, size = [source.contents[row] for row in rows], IMAGES_PER_REQUEST[self._actors.has_gpu]
        stores = [*image_stores.items(), *await asyncio.to_thread(self._twin_stores, keys)]
        if rows and (unread := len(source.contents) - len(shortfall.read)):
            events.note(
                f"{self._label}: embedding {counted(len(rows), 'image')}, and not {unread:,} that no cell reads"
            )
        watch = _MilestoneWatch(shortfall.milestones, start)
        rejected = await self._embed(_Job("images", keys, size, stores, cached, options, rows, watch, queued))
        source.dataset.refuse_rejected(rejected, source.contents)

    async def _fill_texts(self, shortfall: Shortfall) -> None:
        prompts, store, cached = shortfall.prompts, self._source.cached.text_store(), dict[Part, Cached]()
        keys, size = list(map(prompt_key, prompts)), _PROMPTS_PER_REQUEST[self._actors.has_gpu]
        if shortfall.forced and not self._source.cached.is_renewed:
            cached[_OUTPUT] = await asyncio.to_thread(Cached.of, store, keys)
        job = _Job("texts", keys, size, [(_OUTPUT, store)], cached, lambda part: (prompts[part],))
        if rejected := await self._embed(job):
            flaws = {repr(prompt): rejected[key] for prompt, key in zip(prompts, keys, strict=True) if key in rejected}
            raise WeightsError(f"it cannot embed {counted(len(flaws), 'prompt')}:{listed(flaws)}")

    def _twin_stores(self, keys: Sequence[str]) -> list[tuple[Part, EmbeddingStore]]:
        """Return the twin's stores, each with the part of this model's vectors that it is to receive for `keys`."""
        if self._twin is None or not keys:
            return []
        self._twin.cached.remember(self._actors.profile)
        stores = self._twin.cached.image_stores(self._source.mode)
        for store in stores.values():
            store.settle(keys)
        return [(OTHER_POOLING if part is _OUTPUT else part, store) for part, store in stores.items()]

    async def _embed(self, job: _Job) -> dict[str, str]:
        """Embed a job's inputs in batches and store their vectors. Return why each other input was rejected, by key."""
        method, keys, size, stores, cached, arguments, rows, watch, queued = job
        rejected: dict[str, str] = {}
        if not keys:
            return rejected

        def add(kept: Sequence[str], embedded: Embedded) -> None:
            for name, store in stores:
                if name in embedded.parts:
                    store.add(kept, embedded.parts[name])

        def flush() -> None:
            for _, store in stores:
                store.flush()

        async def start_cells(part: slice) -> None:
            if watch and not rejected and (units := watch.reached(part)):
                await asyncio.shield(asyncio.wrap_future(writer.submit(flush)))
                watch.start(units)

        async def receive(part: slice, embedded: Embedded) -> None:
            rejected.update({keys[part][place]: why for place, why in embedded.rejected.items()})
            kept = [key for key in keys[part] if key not in rejected]
            for name, known in cached.items():
                known.compare(kept, embedded.parts[name])
            await asyncio.shield(asyncio.wrap_future(writer.submit(add, kept, embedded)))
            meter.advance(len(keys[part]))
            counter.inc(len(keys[part]), {"source": self._label})
            await start_cells(part)

        def requests(start: int, stop: int, step: int) -> Iterator[ActorCall]:
            for part in (slice(first, min(first + step, stop)) for first in range(start, stop, step)):
                # The dashboard groups Ray tasks by name, so each tenth of the inputs gets its own progress bar.
                name = f"embed {method} {self._label}, from {10 * (10 * part.start // len(keys)):02}%"
                images = (self._sender, rows[part]) if rows else None
                yield ActorCall(method, name, partial(arguments, part), partial(receive, part), images)

        counter = Counter(f"orch_{method}", f"Embedded {method}", tag_keys=("source",))
        timed = min(len(keys), _TIMED_REQUESTS * size) if size < _LARGEST_REQUEST else len(keys)
        with ThreadPoolExecutor(1) as writer, events.progress(self._label, len(keys), method) as meter:
            meter.queued = queued
            try:
                await start_cells(slice(0, 0))
                began = time.monotonic()
                await self._actors.serve(requests(0, timed, size))
                # Grow the requests to about a second each, or a fast model on a CPU would spend its time on overhead.
                growth = int(_TIMED_REQUESTS / (time.monotonic() - began) / self._actors.size) or 1
                await self._actors.serve(requests(timed, len(keys), min(size * growth, _LARGEST_REQUEST)))
            finally:
                writer.submit(flush).result()
        return rejected
