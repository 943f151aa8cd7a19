"""The stage of a command that fills the embedding cache. A loaded model embeds one dataset after another."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, cast

from orchestrator import events
from orchestrator.execution.embedding import Embedding
from orchestrator.execution.image_transfer import ImageSender
from orchestrator.execution.outdated import OutdatedError
from orchestrator.execution.passes import Family, Lacking, Turn, parties, side_by_side
from orchestrator.execution.workplace import Encoders, Workplace
from orchestrator.interrupts import run_cancellable
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.runs.recorder import Failure
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import EncodedSource, Shortfall
from tasks.atomic import StorageError
from tasks.errors import WeightsError


class EmbeddingStage(ABC):
    """The base class of commands that embed subjects. A subclass says what to embed, and uses the embeddings.

    Attributes:
        embedded: One record per embedded subject: its numbers of images and prompts, how many of those images were
            read for it and not for another model, the seconds taken, the bytes of images that the driver sent, and the
            number of requests that each node answered.
    """

    def __init__(self, sources: Mapping[Subject, Source]) -> None:
        self._sources, self.embedded = sources, list[dict[str, Any]]()
        self._selected, self._has_mode, self._loaded_models = set[Subject](), set[Subject](), set[str]()
        self._group, self._senders = asyncio.TaskGroup(), dict[str, ImageSender]()

    def run(self, subjects: Sequence[Subject], workplace: Workplace) -> None:
        """Embed each subject and pass it to `_use`, or to `_fail` after an error.

        Raises:
            StorageError: If a file cannot be stored. Going on would only waste work.
        """
        self._selected, self._workplace = set(subjects), workplace

        async def run_all() -> None:
            async with self._group:
                for party in parties(subjects, self._sources):
                    self._group.create_task(self._run_party(party))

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

    async def _run_party(self, families: Sequence[Family]) -> None:
        """Run the first model of every family, then the second of each that still lacks something, and so on."""
        waiting = [[await self._use_cached(subjects) for subjects in family] for family in families]
        while waiting := list(filter(None, waiting)):
            turns = [Turn.of(dict(first), later) for first, *later in waiting if first]
            groups = await asyncio.to_thread(side_by_side, turns, self._workplace.room_for_weights())
            await asyncio.gather(*(self._group.create_task(self._run_models(group)) for group in groups))
            waiting = [[await self._use_cached(each) if first else each for each in later] for first, *later in waiting]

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

    async def _run_models(self, turns: Sequence[Turn]) -> None:
        """Load models side by side, and embed their subjects. What that leaves undone, each model does alone."""
        if len(turns) == 1:
            with self._failing(list(turns[0].lacking)):
                await self._embed_datasets(turns)
            return
        names = ", ".join(turn.model.name for turn in turns)
        try:
            await self._embed_datasets(turns)
        except StorageError:
            raise
        except Exception as error:
            events.note(f"{names} were loaded side by side, and go on one by one: {Failure.of(error).error}")
        for turn in turns:
            if lacking := await self._use_cached(turn.lacking):
                await self._run_models([turn._replace(lacking=lacking)])

    async def _embed_datasets(self, turns: Sequence[Turn]) -> None:
        """Embed one dataset after another with each model. A subject leaves its turn when it lacks nothing more."""
        names = [turn.model.name for turn in turns]
        events.note(f"Loading {', '.join(names)}")
        self._loaded_models.update(names)
        try:
            async with self._workplace.encoders([turn.model for turn in turns]) as encoders:
                for dataset in dict.fromkeys(dataset for turn in turns for _, dataset in turn.lacking):
                    subjects = zip(((name, dataset) for name in names), turns, strict=True)
                    lacking = {subject: turn for subject, turn in subjects if subject in turn.lacking}
                    with self._failing(list(lacking)) if len(turns) == 1 else nullcontext():
                        await self._embed_dataset(encoders, lacking)
        finally:
            self._loaded_models.difference_update(names)

    async def _embed_dataset(self, encoders: Encoders, turns: Mapping[Subject, Turn]) -> None:
        """Embed one dataset with each model that lacks it, and use the vectors."""
        embeddings = [await self._prepare(encoders, subject, turn) for subject, turn in turns.items()]
        for place, (embedding, turn) in enumerate(zip(embeddings, turns.values(), strict=True)):
            embedding.companions = embeddings[place + 1 :]
            await self._embed_subject(embedding, turn, may_have_gained=place > 0)
            # Pooling patches may need all of a device's memory, so it waits until its model is loaded alone.
            if len(encoders.profiles) == 1 or not embedding.shortfall.pooled:
                del turn.lacking[embedding.subject]
                self._group.create_task(self._use_or_fail(embedding.subject))
                await self._use_model(encoders, embedding.source, embedding.shortfall.pooled)

    async def _prepare(self, encoders: Encoders, subject: Subject, turn: Turn) -> Embedding:
        """Check a subject's cached vectors against its loaded model, and choose the mode in which to embed the rest."""
        profile, (source, shortfall) = encoders.profiles[subject[0]], turn.lacking[subject]
        if profile.probe or source.is_in_doubt:
            source.is_in_doubt = False
            if source.cached.renew_if_changed(profile):
                self._set_aside(subject)
            self._vectors_changed(subject)
            shortfall = await asyncio.to_thread(self._shortfall, subject, source)
        twin = cast(EncodedSource, self._sources[turn.twins[subject]]) if subject in turn.twins else None
        key, embedding = source.key, Embedding(encoders, subject, source, shortfall, self._sender_of(source), twin)
        if shortfall.forced:
            source.cached.follow_renewal()
        if subject not in self._has_mode:  # cells may have started on the vectors of the mode that was chosen before
            source.mode = await embedding.best_mode()
            self._has_mode.add(subject)
        if source.key != key:
            self._vectors_changed(subject)
        if source.key != key or any(done["model"] == subject[0] for done in self.embedded):  # datasets may overlap
            embedding.shortfall = await asyncio.to_thread(self._shortfall, subject, source)
        return embedding

    async def _embed_subject(self, embedding: Embedding, turn: Turn, *, may_have_gained: bool) -> None:
        """Fill a subject's cache. It `may_have_gained` vectors as the companion of an earlier model."""
        encoders, subject, source = embedding.encoders, embedding.subject, embedding.source
        images = len(embedding.shortfall.rows)
        if may_have_gained:
            embedding.shortfall = await asyncio.to_thread(self._shortfall, subject, source)
        encoders.answered.clear()
        encoders.bytes_sent = 0
        subjects = list(turn.lacking)
        queued = sum(len(turn.lacking[later][1].rows) for later in subjects[subjects.index(subject) + 1 :])
        began, spent = time.monotonic(), time.process_time()
        fill = partial(embedding.fill, partial(self._use_early, subject), queued)
        try:
            await fill()
        except OutdatedError:
            source.cached.renew()
            self._set_aside(subject)
            await fill()
        counts = {"images": images, "images_read": len(embedding.shortfall.rows)}
        costs = {"seconds": time.monotonic() - began, "driver_seconds": time.process_time() - spent}
        self.embedded.append(
            {"model": subject[0], "dataset": subject[1], **counts, "prompts": len(embedding.shortfall.prompts), **costs}
            | {"image_bytes_sent": encoders.bytes_sent, "requests": dict(encoders.answered)}
        )
        if embedding.twin:
            events.note(f"{'/'.join(turn.twins[subject])} takes its image vectors from the same pass as {subject[0]}")
            if await asyncio.to_thread(embedding.twin.adopt_mode, source.mode):
                self._vectors_changed(turn.twins[subject])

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
