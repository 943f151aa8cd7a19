"""The stage of a command that fills the embedding cache. Each model is loaded once, and embeds its datasets in turn."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from typing import Any, cast

from orchestrator import events
from orchestrator.execution.embedding import Embedding
from orchestrator.execution.image_transfer import ImageSender
from orchestrator.execution.outdated import OutdatedError
from orchestrator.execution.workplace import Encoders, Workplace
from orchestrator.interrupts import run_cancellable
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import EncodedSource, Shortfall
from tasks.atomic import StorageError
from tasks.errors import WeightsError

Lacking = dict[Subject, tuple[EncodedSource, Shortfall]]  # the subjects of one model for which it has to be loaded


class EmbeddingStage(ABC):
    """The base class of commands that embed subjects. A subclass says what to embed, and uses the embeddings.

    Attributes:
        embedded: One record per embedded subject: its numbers of images and prompts, the seconds taken, the bytes of
            images that the driver sent, and the number of requests that each node answered.
    """

    def __init__(self, sources: Mapping[Subject, Source]) -> None:
        self._sources, self.embedded = sources, list[dict[str, Any]]()
        self._selected, self._loaded_models = set[Subject](), set[str]()
        self._group, self._senders = asyncio.TaskGroup(), dict[str, ImageSender]()

    def run(self, subjects: Sequence[Subject], workplace: Workplace) -> None:
        """Embed each subject and pass it to `_use`, or to `_fail` after an error.

        Raises:
            StorageError: If a file cannot be stored. Going on would only waste work.
        """
        self._selected, self._workplace = set(subjects), workplace

        async def run_all() -> None:
            async with self._group:
                for family in self._families(subjects):
                    self._group.create_task(self._run_family(family))

        try:
            run_cancellable(run_all())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        self._workplace.notices.repeat()

    @abstractmethod
    def _shortfall(self, subject: Subject, source: EncodedSource) -> Shortfall:
        """Return what the cache lacks for a subject in its source's current mode. This is called in a thread."""

    @abstractmethod
    async def _use(self, subject: Subject) -> None:
        """Do the work that needs a subject's embeddings, once they are available."""

    @abstractmethod
    def _fail(self, subjects: Sequence[Subject], error: Exception) -> None:
        """Record that `subjects` failed with `error`."""

    def _use_early(self, subject: Subject, units: list[WorkUnit]) -> None:  # noqa: B027 - overriding it is optional
        """Start work units whose vectors are all stored, while other images of their subject are still embedded."""

    def _vectors_changed(self, subject: Subject) -> None:  # noqa: B027 - overriding it is optional
        """React to a change in the mode or generation of a subject's vectors, which changes its cache keys."""

    async def _use_model(self, encoders: Encoders, source: EncodedSource, units: Sequence[WorkUnit]) -> None:  # noqa: B027
        """Run the work units that need the loaded model, before it is unloaded."""

    def _sender_of(self, source: EncodedSource) -> ImageSender:
        """Return the sender of a dataset's images. All models share it, so that each node is tried only once."""
        return self._senders.setdefault(source.dataset.name, ImageSender(source.dataset))

    def _families(self, subjects: Sequence[Subject]) -> list[list[list[Subject]]]:
        """Return each model's subjects, with the models grouped into families that share one forward pass."""
        families: dict[str, list[list[Subject]]] = {}
        for model in dict.fromkeys(model for model, _ in subjects):
            source = self._sources[(of_model := [subject for subject in subjects if subject[0] == model])[0]]
            families.setdefault(source.pass_key if isinstance(source, EncodedSource) else model, []).append(of_model)
        return list(families.values())

    async def _run_family(self, models: Sequence[Sequence[Subject]]) -> None:
        """Process a family's models in turn. The one with most layers goes first, as its pass can serve the others."""
        models = sorted(models, key=lambda subjects: -len(self._sources[subjects[0]].traits.layers))
        waiting = [await self._use_cached(subjects) for subjects in models]
        while waiting:
            lacking, *later = waiting
            await self._run_model(lacking, _twins(lacking, later))
            waiting = [await self._use_cached(subjects) if lacking else subjects for subjects in later]

    async def _use_cached(self, subjects: Iterable[Subject]) -> Lacking:
        """Start to use those subjects of one model for which the cache lacks nothing, and return the others."""
        lacking: Lacking = {}
        for subject in subjects:
            source = self._sources[subject]
            with self._failing([subject]):
                if isinstance(source, EncodedSource) and (
                    shortfall := await asyncio.to_thread(self._shortfall, subject, source)
                ):
                    lacking[subject] = source, shortfall
                else:
                    self._group.create_task(self._use_or_fail(subject))
        return lacking

    async def _run_model(self, lacking: Lacking, twins: Mapping[Subject, Subject]) -> None:
        """Load one model and embed its subjects, together with their `twins`."""
        if not lacking:
            return
        (model, _), (source, _) = next(iter(lacking.items()))
        events.note(f"Loading {model}")
        async with AsyncExitStack() as stack:
            self._loaded_models.add(model)
            stack.callback(self._loaded_models.remove, model)
            with self._failing(list(lacking)):
                encoders = await stack.enter_async_context(
                    self._workplace.encoders(model, source.spec, source.weights, both_poolings=bool(twins))
                )
                queued = sum(len(shortfall.rows) for _, shortfall in lacking.values())
                for subject, (source, shortfall) in lacking.items():
                    queued -= len(shortfall.rows)
                    with self._failing([subject]):
                        await self._embed_subject(encoders, subject, source, shortfall, twins.get(subject), queued)

    async def _embed_subject(
        self,
        encoders: Encoders,
        subject: Subject,
        source: EncodedSource,
        shortfall: Shortfall,
        twin: Subject | None,
        queued: int,
    ) -> None:
        twin_source = cast(EncodedSource, self._sources[twin]) if twin else None
        sender = self._sender_of(source)
        began, embedding = time.monotonic(), Embedding(encoders, source, sender, "/".join(subject), twin_source)
        if encoders.profile.probe or source.is_in_doubt:
            source.is_in_doubt = False
            if source.cached.renew_if_changed(encoders.profile):
                self._set_aside(subject)
            self._vectors_changed(subject)
            shortfall = await asyncio.to_thread(self._shortfall, subject, source)
        key = source.key
        if shortfall.forced:
            source.cached.follow_renewal()
        source.mode = await embedding.best_mode(shortfall)
        if source.key != key:
            self._vectors_changed(subject)
        if source.key != key or any(done["model"] == subject[0] for done in self.embedded):  # datasets may overlap
            shortfall = await asyncio.to_thread(self._shortfall, subject, source)
        encoders.answered.clear()
        encoders.bytes_sent = 0
        spent, fill = time.process_time(), partial(embedding.fill, shortfall, partial(self._use_early, subject), queued)
        try:
            await fill()
        except OutdatedError:
            source.cached.renew()
            self._set_aside(subject)
            await fill()
        counts = {"images": len(shortfall.rows), "prompts": len(shortfall.prompts), "seconds": time.monotonic() - began}
        counts |= {"driver_seconds": time.process_time() - spent, "image_bytes_sent": encoders.bytes_sent}
        self.embedded.append(
            {"model": subject[0], "dataset": subject[1], **counts, "requests": dict(encoders.answered)}
        )
        self._group.create_task(self._use_or_fail(subject))
        if twin and twin_source:
            events.note(f"{'/'.join(twin)} takes its image vectors from the same pass as {subject[0]}")
            has_switched = await asyncio.to_thread(twin_source.adopt_mode, source.mode)
            if has_switched:
                self._vectors_changed(twin)
        await self._use_model(encoders, source, shortfall.pooled)

    def _set_aside(self, subject: Subject) -> None:
        """Say that a subject's model has changed, and outdate the earlier rows of its unselected datasets."""
        events.note(f"{subject[0]} gives other vectors than the cache holds, so all of those are set aside")
        for other, source in self._sources.items():
            if other not in self._selected and isinstance(source, EncodedSource):
                source.cached.follow_renewal()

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


def _twins(lacking: Lacking, later: Sequence[Lacking]) -> dict[Subject, Subject]:
    """Pair subjects with those of a later model of their family that lack the same dataset in the other pooling.

    Under `--force` each model runs by itself, because it has to be checked against its own cached vectors.
    """
    return {
        subject: other
        for others in reversed(later)  # so that the one with most layers is kept
        for other, (other_source, shortfall) in others.items()
        if shortfall.rows and not shortfall.forced
        for subject, (source, ours) in lacking.items()
        if subject[1] == other[1] and ours.rows and source.pools_otherwise(other_source)
    }
