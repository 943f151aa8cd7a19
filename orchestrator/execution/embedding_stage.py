"""The stage of a command that fills the embedding cache. Each model is loaded once, and embeds its datasets in turn."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from typing import Any

from orchestrator import events
from orchestrator.execution.actor_pool import ActorPool
from orchestrator.execution.device_slots import DeviceSlots
from orchestrator.execution.embedding import Embedding
from orchestrator.execution.notices import Notices
from orchestrator.execution.outdated import OutdatedError
from orchestrator.execution.resources import Resources
from orchestrator.interrupts import run_cancellable
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.ray_options import RayOptions
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import EncodedSource, Shortfall
from tasks.atomic import StorageError
from tasks.errors import WeightsError, counted
from tasks.hardware.cards import find_cards
from tasks.hardware.machine import probe_machine


class EmbeddingStage(ABC):
    """The base class of commands that embed subjects. A subclass says what to embed, and uses the embeddings.

    Attributes:
        embedded: One record per embedded subject: its numbers of images and prompts, the seconds taken, and the
            number of requests that each node answered.
    """

    def __init__(self, sources: Mapping[Subject, Source], options: RayOptions, warnings: list[str]) -> None:
        self.resources, self.embedded = Resources(options), list[dict[str, Any]]()
        self._sources = sources
        self._notices = Notices(warnings)
        self._slots, self._group = DeviceSlots(self.resources, self._notices), asyncio.TaskGroup()
        self._models_done = asyncio.Event()
        cores, gpus = counted(self.resources.cpus, "CPU core"), counted(self.resources.gpus, "GPU")
        events.note(f"Running on {cores} and {gpus}")
        if options.address is None and not options.cpu and not self.resources.gpus and find_cards():
            problems = [gpu.problem for gpu in probe_machine().gpus if gpu.problem]
            reason = f"torch cannot use its GPU: {problems[0]}" if problems else "Ray was started without its GPU."
            self._notices.unused_gpu(f"this machine's CPU does all the work, as {reason}")

    def run(self, subjects: Sequence[Subject]) -> None:
        """Embed each subject and pass it to `_use`, or to `_fail` after an error. Ray must be running.

        Raises:
            StorageError: If a file cannot be stored. Going on would only waste work.
        """

        async def run_all() -> None:
            async with self._group:
                models = dict.fromkeys(model for model, _ in subjects)
                runs = [self._run_model([subject for subject in subjects if subject[0] == model]) for model in models]
                await asyncio.wait(map(self._group.create_task, runs))
                self._models_done.set()

        try:
            run_cancellable(run_all())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        self._notices.repeat()

    @abstractmethod
    def _shortfall(self, subject: Subject, source: EncodedSource) -> Shortfall:
        """Return what the cache lacks for a subject in its source's current mode. This is called in a thread."""

    @abstractmethod
    async def _use(self, subject: Subject) -> None:
        """Do the work that needs a subject's embeddings, once they are available."""

    @abstractmethod
    def _fail(self, subjects: Sequence[Subject], error: Exception) -> None:
        """Record that `subjects` failed with `error`."""

    def _vectors_changed(self, subject: Subject) -> None:  # noqa: B027 - overriding it is optional
        """React to a change in the mode or generation of a subject's vectors, which changes its cache keys."""

    async def _use_model(self, actors: ActorPool, source: EncodedSource, units: Sequence[WorkUnit]) -> None:  # noqa: B027
        """Run the work units that need the loaded model, before its actors are stopped."""

    async def _run_model(self, subjects: Sequence[Subject]) -> None:
        """Process the subjects of one model. The model is loaded only if the cache lacks something for one of them."""
        lacking: dict[Subject, tuple[EncodedSource, Shortfall]] = {}
        for subject in subjects:
            source = self._sources[subject]
            with self._failing([subject]):
                if isinstance(source, EncodedSource) and (
                    shortfall := await asyncio.to_thread(self._shortfall, subject, source)
                ):
                    lacking[subject] = source, shortfall
                else:
                    self._group.create_task(self._use_or_fail(subject))
        if not lacking:
            return
        model, (source, _) = subjects[0][0], next(iter(lacking.values()))
        events.note(f"Loading {model}")
        async with AsyncExitStack() as stack:
            with self._failing(list(lacking)):
                actors = await stack.enter_async_context(
                    ActorPool.started(self._slots, model, source.spec, source.weights)
                )
                for subject, (source, shortfall) in lacking.items():
                    with self._failing([subject]):
                        await self._embed_subject(actors, subject, source, shortfall)

    async def _embed_subject(
        self, actors: ActorPool, subject: Subject, source: EncodedSource, shortfall: Shortfall
    ) -> None:
        began, embedding = time.monotonic(), Embedding(actors, source, "/".join(subject))
        key = source.key
        if shortfall.forced:
            source.cached.follow_renewal()
        source.mode = await embedding.best_mode(shortfall)
        if source.key != key:
            self._vectors_changed(subject)
        if source.key != key or any(done["model"] == subject[0] for done in self.embedded):  # datasets may overlap
            shortfall = await asyncio.to_thread(self._shortfall, subject, source)
        actors.answered.clear()
        spent = time.process_time()
        try:
            await embedding.fill(shortfall)
        except OutdatedError:
            source.cached.renew()
            events.note(f"{subject[0]} gives other vectors than the cache holds, so all of those are set aside")
            await embedding.fill(shortfall)
        counts = {"images": len(shortfall.rows), "prompts": len(shortfall.prompts), "seconds": time.monotonic() - began}
        counts["driver_seconds"] = time.process_time() - spent
        self.embedded.append({"model": subject[0], "dataset": subject[1], **counts, "requests": dict(actors.answered)})
        self._group.create_task(self._use_or_fail(subject))
        await self._use_model(actors, source, shortfall.pooled)

    async def _use_or_fail(self, subject: Subject) -> None:
        with self._failing([subject]):
            await self._use(subject)

    @contextmanager
    def _failing(self, subjects: Sequence[Subject]) -> Iterator[None]:
        """Pass an error in the block to `_fail`, so that other subjects go on. A `StorageError` is not caught."""
        try:
            yield
        except StorageError:
            raise
        except Exception as error:
            if isinstance(cause := getattr(error, "cause", error), WeightsError):
                cause.args = (f"model {subjects[0][0]!r}: {cause}",)
            self._fail(subjects, error)
