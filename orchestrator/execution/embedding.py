"""Filling the embedding cache with what one model lacks for one dataset."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from ray.util.metrics import Counter

from orchestrator import events
from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.execution.actor_pool import ActorCall, ActorPool
from orchestrator.execution.outdated import Cached, OutdatedError
from orchestrator.sources.dataset import listed
from orchestrator.sources.encoded import EncodedSource, Shortfall, prompt_key
from tasks.encoders.interface import Embedded, Mode
from tasks.errors import WeightsError, counted

# Without and with a GPU: a second's work, or a few.
IMAGES_PER_REQUEST = {False: 16, True: 512}
_PROMPTS_PER_REQUEST = {False: 1024, True: 8192}
_LARGEST_REQUEST = IMAGES_PER_REQUEST[True]
_TIMED_REQUESTS = 64
_SAMPLES = 64


class Embedding:
    """Embeds one dataset with one model's actors. `label` names the model and the dataset in messages."""

    def __init__(self, actors: ActorPool, source: EncodedSource, label: str) -> None:
        self._actors, self._source, self._label = actors, source, label

    async def best_mode(self, shortfall: Shortfall) -> Mode:
        """The mode in which to go on.

        That of the cached vectors stays if they are most of the dataset and the device can add to them. Otherwise a
        GPU takes the quickest mode that gives the exact one's vectors for a sample of the dataset.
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
        """Embed and store the images and prompts of `shortfall`. Whatever ends it early, what was embedded is kept.

        Raises:
            InputError: Listing the images that could not be embedded, once the others are.
            WeightsError: Likewise for prompts.
            OutdatedError: If it is forced, and the model disagrees with the cache. Nothing that disagrees is stored.
        """
        source, prompts, has_gpu = self._source, shortfall.prompts, self._actors.has_gpu
        compares, cached_images, cached_texts = shortfall.forced and not source.is_renewed, Cached(), Cached()
        if compares:
            if source.contradicts(self._actors.profile):
                raise OutdatedError
            cached_images = await asyncio.to_thread(Cached.of, source.image_store(), source.contents, source.mode)
            cached_texts = await asyncio.to_thread(Cached.of, source.text_store(), list(map(prompt_key, prompts)))
        source.remember(self._actors.profile)
        # Cached images go first, so that no new one joins vectors that are about to prove outdated.
        rows = sorted(shortfall.rows, key=lambda row: source.contents[row] not in cached_images.vectors)

        def files(part: slice) -> tuple[Any, ...]:
            return source.dataset.read(rows[part]), source.mode, (len(rows) - part.start) // self._actors.size

        keys = [source.contents[row] for row in rows]
        source.dataset.refuse(
            await self._embed("images", keys, IMAGES_PER_REQUEST[has_gpu], source.image_store(), cached_images, files),
            source.contents,
        )
        keys, size = list(map(prompt_key, prompts)), _PROMPTS_PER_REQUEST[has_gpu]
        store = source.text_store()
        if rejected := await self._embed("texts", keys, size, store, cached_texts, lambda part: (prompts[part],)):
            flaws = {repr(prompt): rejected[key] for prompt, key in zip(prompts, keys, strict=True) if key in rejected}
            raise WeightsError(f"it cannot embed {counted(len(flaws), 'prompt')}:{listed(flaws)}")

    async def _embed(
        self,
        method: str,
        keys: Sequence[str],
        size: int,
        store: EmbeddingStore,
        cached: Cached,
        arguments: Callable[[slice], Any],
    ) -> dict[str, str]:
        """Call an actor's `method` for every part of `keys`, and return why any were rejected."""
        rejected: dict[str, str] = {}
        if not keys:
            return rejected

        async def receive(part: slice, embedded: Embedded) -> None:
            rejected.update({keys[part][place]: why for place, why in embedded.rejected.items()})
            kept = [key for key in keys[part] if key not in rejected]
            cached.compare(kept, embedded.vectors)
            await asyncio.shield(asyncio.wrap_future(writer.submit(store.add, kept, embedded.vectors)))
            meter.advance(len(keys[part]))
            counter.inc(len(keys[part]), {"source": self._label})

        def requests(start: int, stop: int, step: int) -> Iterator[ActorCall]:
            for part in (slice(first, min(first + step, stop)) for first in range(start, stop, step)):
                # The dashboard groups tasks by name, so each tenth gets a bar of its own.
                name = f"embed {method} {self._label}, from {10 * (10 * part.start // len(keys)):02}%"
                yield ActorCall(method, name, partial(arguments, part), partial(receive, part))

        counter = Counter(f"orch_{method}", f"Embedded {method}", tag_keys=("source",))
        timed = min(len(keys), _TIMED_REQUESTS * size) if size < _LARGEST_REQUEST else len(keys)
        with ThreadPoolExecutor(1) as writer, events.progress(self._label, len(keys), method) as meter:
            try:
                began = time.monotonic()
                await self._actors.serve(requests(0, timed, size))
                # A model that is quick on a CPU would spend its time on small requests' overhead.
                growth = int(_TIMED_REQUESTS / (time.monotonic() - began) / self._actors.size) or 1
                await self._actors.serve(requests(timed, len(keys), min(size * growth, _LARGEST_REQUEST)))
            finally:
                writer.submit(store.flush).result()
        return rejected
