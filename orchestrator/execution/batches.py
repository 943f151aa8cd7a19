"""The one routine that embeds images or prompts in batches and caches their vectors, and the choice of its mode."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from orchestrator import events
from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.execution.image_transfer import ImageSender
from orchestrator.execution.outdated import Cached
from orchestrator.execution.workplace import LARGEST_REQUEST, Call, Encoders
from orchestrator.planning.images_read import Milestone
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.model_cache import ModelCache
from tasks.encoders.interface import Embedded, Mode

_PROMPTS_PER_REQUEST = {False: 1024, True: 8192}  # by whether the model has a GPU
_TIMED_REQUESTS = 64
_SAMPLES = 64

Part = int | None  # a key of `Embedded.parts`: a layer's number, or None for the output
Stores = Sequence[tuple[Part, EmbeddingStore]]  # each store, with the part of a model's vectors that it receives


class MilestoneWatch:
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


class Job(NamedTuple):
    """A list of images or prompts to embed.

    Attributes:
        model: The name of the model that embeds them.
        label: The job's name in messages.
        method: The method of the `LoadedModel`: `images` or `texts`.
        keys: The cache key of each input.
        stores: The stores of the model's vectors. One whose part the model does not give receives nothing.
        arguments: A function that returns the method's arguments for a slice of the inputs.
        cached: Cached vectors with which the new vectors must agree.
        images: A dataset's sender and the row of each input, if their files are to precede the `arguments`.
        watch: What starts the work units that need only the first inputs.
        queued: How many such inputs later jobs have.
        companions: The stores of further models that the `arguments` may ask to embed the same images, by name.
    """

    model: str
    label: str
    method: str
    keys: Sequence[str]
    stores: Stores
    arguments: Callable[[slice], tuple[Any, ...]]
    cached: Mapping[Part, Cached] = {}
    images: tuple[ImageSender, Sequence[int]] | None = None
    watch: MilestoneWatch | None = None
    queued: int = 0
    companions: Mapping[str, Stores] = {}


async def best_mode(
    encoders: Encoders,
    model: str,
    cached: ModelCache,
    mode: Mode,
    keys: Sequence[str],
    lacking: int,
    read: Callable[[slice], Sequence[bytes]],
    label: str,
) -> Mode:
    """Return the mode (precision and image decoder) in which to embed some images, of which `mode` is `lacking` some.

    A CPU always uses the model's most exact mode. A GPU keeps `mode` if most of the images are cached in it and not all
    of them are to be embedded. Otherwise it takes the fastest mode whose vectors agree with the exact mode's on a
    sample. `keys` are the images' cache keys, and `read` gives the files of a slice of them.
    """
    if not encoders.has_gpu:
        if mode != cached.modes[0]:
            events.note(f"{label}: its cached vectors are a GPU's ({' and '.join(mode)}), so a CPU starts afresh")
        return cached.modes[0]
    if 2 * await asyncio.to_thread(cached.image_store(mode).count, distinct := set(keys)) > len(distinct) > lacking:
        return mode
    step = max(len(keys) // _SAMPLES, 1)
    samples = await asyncio.to_thread(read, slice(0, step * _SAMPLES, step))
    quickest: Mode = await encoders.ask(model, "choose_mode", cached.modes, samples)
    if len(cached.modes) > 1:
        events.note(
            f"{label}: using {' and '.join(quickest)}, the quickest way whose vectors agree with the exact ones on a "
            "sample of its images"
        )
    return quickest


async def embed(encoders: Encoders, job: Job, *, fleeting: bool = False) -> dict[str, str]:
    """Embed a job's inputs and store their vectors. Return why each other input was rejected, by key.

    Finished vectors are kept even if this ends early. Unless `fleeting`, the last line of progress stays on screen.
    """
    keys, rejected = job.keys, dict[str, str]()
    if not keys:
        return rejected

    def kept(part: slice, embedded: Embedded) -> list[str]:
        return [key for place, key in enumerate(keys[part]) if place not in embedded.rejected]

    def add(part: slice, embedded: Embedded, stores: Stores) -> None:
        for name, store in stores:
            if name in embedded.parts:
                store.add(kept(part, embedded), embedded.parts[name])
        for companion, theirs in embedded.companions.items():  # it reports what it rejected in its own turn
            add(part, theirs, job.companions[companion])

    def flush() -> None:
        for _, store in chain(job.stores, *job.companions.values()):
            store.flush()

    async def start_cells(part: slice) -> None:
        if job.watch and not rejected and (units := job.watch.reached(part)):
            await asyncio.shield(asyncio.wrap_future(writer.submit(flush)))
            job.watch.start(units)

    async def receive(part: slice, embedded: Embedded) -> None:
        rejected.update({keys[part][place]: why for place, why in embedded.rejected.items()})
        for name, known in job.cached.items():
            known.compare(kept(part, embedded), embedded.parts[name])
        await asyncio.shield(asyncio.wrap_future(writer.submit(add, part, embedded, job.stores)))
        meter.advance(len(keys[part]))
        encoders.count(job.method, job.label, len(keys[part]))
        await start_cells(part)

    def requests(start: int, stop: int, step: int) -> Iterator[Call]:
        for part in (slice(first, min(first + step, stop)) for first in range(start, stop, step)):
            # The dashboard groups Ray tasks by name, so each tenth of the inputs gets its own progress bar.
            name = f"embed {job.method} {job.label}, from {10 * (10 * part.start // len(keys)):02}%"
            images = job.images and (job.images[0], job.images[1][part])
            yield Call(job.model, job.method, name, partial(job.arguments, part), partial(receive, part), images)

    size = encoders.images_per_request if job.method == "images" else _PROMPTS_PER_REQUEST[encoders.has_gpu]
    timed = min(len(keys), _TIMED_REQUESTS * size) if size < LARGEST_REQUEST else len(keys)
    with ThreadPoolExecutor(1) as writer, events.progress(job.label, len(keys), job.method, fleeting=fleeting) as meter:
        meter.queued = job.queued
        try:
            await start_cells(slice(0, 0))
            began = time.monotonic()
            await encoders.serve(requests(0, timed, size))
            # Grow the requests to about a second each, or a fast model on a CPU would spend its time on overhead.
            growth = int(_TIMED_REQUESTS / (time.monotonic() - began) / encoders.size) or 1
            await encoders.serve(requests(timed, len(keys), min(size * growth, LARGEST_REQUEST)))
        finally:
            writer.submit(flush).result()
    return rejected
