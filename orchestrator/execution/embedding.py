"""Embedding the images and prompts of one dataset that the cache lacks for one model."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from ray.util.metrics import Counter

from orchestrator import events
from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.execution.actor_pool import ActorCall, ActorPool
from orchestrator.execution.image_transfer import ImageSender
from orchestrator.execution.outdated import Cached, OutdatedError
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

        A CPU always uses the model's most exact mode. A GPU keeps the current mode if most of the dataset is cached in
        it and not every image is to be embedded. Otherwise a GPU takes the fastest mode whose vectors agree with the
        exact mode's on a sample of the dataset.
        """
        source, modes, count = self._source, self._source.spec.modes(), len(self._source.contents)
        if not shortfall.rows and not shortfall.pooled:
            return source.mode
        if not self._actors.has_gpu:
            if source.mode != modes[0]:
                cached = " and ".join(source.mode)
                events.note(f"{self._label}: its cached vectors are a GPU's ({cached}), so a CPU starts afresh")
            return modes[0]
        if 2 * await asyncio.to_thread(source.image_store().count, source.contents) > count > len(shortfall.rows):
            return source.mode
        samples = await asyncio.to_thread(source.dataset.read, range(0, count, max(count // _SAMPLES, 1))[:_SAMPLES])
        mode: Mode = await self._actors.ask("choose_mode", modes, samples)
        if len(modes) > 1:
            events.note(
                f"{self._label}: using {' and '.join(mode)}, the quickest way whose vectors agree with the exact "
                "ones on a sample of its images"
            )
        return mode

    async def fill(self, shortfall: Shortfall) -> None:
        """Embed and store the images and prompts of `shortfall`. Finished vectors are kept even if this ends early.

        Raises:
            InputError: If some images could not be embedded. It is raised after the other images are stored.
            WeightsError: If some prompts could not be embedded. It is raised after the other prompts are stored.
            OutdatedError: If, under `--force`, the model disagrees with the cache. No disagreeing vector is stored.
        """
        source, prompts, has_gpu = self._source, shortfall.prompts, self._actors.has_gpu
        prompt_keys = list(map(prompt_key, prompts))
        image_stores, text_stores = source.cached.image_stores(source.mode), {_OUTPUT: source.cached.text_store()}
        cached_images, cached_texts = dict[Part, Cached](), dict[Part, Cached]()
        if shortfall.forced and not source.cached.is_renewed:
            if source.cached.contradicts(self._actors.profile):
                raise OutdatedError
            for part, store in image_stores.items():
                cached_images[part] = await asyncio.to_thread(Cached.of, store, source.contents, source.mode)
            cached_texts[_OUTPUT] = await asyncio.to_thread(Cached.of, text_stores[_OUTPUT], prompt_keys)
        elif shortfall.rows and len(image_stores) > 1:  # an image that lacks one layer may have its other vectors
            for store in image_stores.values():
                await asyncio.to_thread(store.settle, source.contents)
        source.cached.remember(self._actors.profile)
        # Cached images go first, so that an outdated cache is detected before any new image's vector is added to it.
        known = cached_images.get(_OUTPUT, Cached()).vectors
        rows = sorted(shortfall.rows, key=lambda row: source.contents[row] not in known)

        def options(part: slice) -> tuple[Any, ...]:
            return source.mode, (len(rows) - part.start) // self._actors.size

        keys, size = [source.contents[row] for row in rows], IMAGES_PER_REQUEST[has_gpu]
        stores = [*image_stores.items(), *await asyncio.to_thread(self._twin_stores, keys)]
        rejected = await self._embed("images", keys, size, stores, cached_images, options, rows)
        source.dataset.refuse_rejected(rejected, source.contents)
        keys, size, stores = prompt_keys, _PROMPTS_PER_REQUEST[has_gpu], [*text_stores.items()]
        if rejected := await self._embed("texts", keys, size, stores, cached_texts, lambda part: (prompts[part],)):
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

    async def _embed(
        self,
        method: str,
        keys: Sequence[str],
        size: int,
        stores: Sequence[tuple[Part, EmbeddingStore]],
        cached: Mapping[Part, Cached],
        arguments: Callable[[slice], Any],
        rows: Sequence[int] = (),
    ) -> dict[str, str]:
        """Embed inputs in batches through the actors' `method`, and add their vectors to `stores`.

        Args:
            method: `images` or `texts`.
            keys: The cache key of each input.
            size: The number of inputs per request. It grows if the first requests are answered quickly.
            stores: Each store, with the part of the vectors that it receives if the model gives that part.
            cached: Cached vectors with which the new vectors must agree.
            arguments: A function that returns the method's arguments for a slice of the inputs.
            rows: The dataset's row of each input, if the inputs are images. Their files precede the `arguments`.

        Returns:
            The reason for each input that the encoder rejected, by key.
        """
        rejected: dict[str, str] = {}
        if not keys:
            return rejected

        def add(kept: Sequence[str], embedded: Embedded) -> None:
            for name, store in stores:
                if name in embedded.parts:
                    store.add(kept, embedded.parts[name])

        async def receive(part: slice, embedded: Embedded) -> None:
            rejected.update({keys[part][place]: why for place, why in embedded.rejected.items()})
            kept = [key for key in keys[part] if key not in rejected]
            for name, known in cached.items():
                known.compare(kept, embedded.parts[name])
            await asyncio.shield(asyncio.wrap_future(writer.submit(add, kept, embedded)))
            meter.advance(len(keys[part]))
            counter.inc(len(keys[part]), {"source": self._label})

        def requests(start: int, stop: int, step: int) -> Iterator[ActorCall]:
            for part in (slice(first, min(first + step, stop)) for first in range(start, stop, step)):
                # The dashboard groups Ray tasks by name, so each tenth of the inputs gets its own progress bar.
                name = f"embed {method} {self._label}, from {10 * (10 * part.start // len(keys)):02}%"
                images = (self._sender, rows[part]) if rows else None
                yield ActorCall(method, name, partial(arguments, part), partial(receive, part), images)

        counter = Counter(f"orch_{method}", f"Embedded {method}", tag_keys=("source",))
        timed = min(len(keys), _TIMED_REQUESTS * size) if size < _LARGEST_REQUEST else len(keys)
        with ThreadPoolExecutor(1) as writer, events.progress(self._label, len(keys), method) as meter:
            try:
                began = time.monotonic()
                await self._actors.serve(requests(0, timed, size))
                # Grow the requests to about a second each, or a fast model on a CPU would spend its time on overhead.
                growth = int(_TIMED_REQUESTS / (time.monotonic() - began) / self._actors.size) or 1
                await self._actors.serve(requests(timed, len(keys), min(size * growth, _LARGEST_REQUEST)))
            finally:
                for _, store in stores:
                    writer.submit(store.flush).result()
        return rejected
