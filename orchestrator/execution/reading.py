"""Reading the vectors that a subject's work units need. The first subject's are read while Ray starts."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from orchestrator.planning.plan import WorkUnit
from orchestrator.runs.work_tracker import WorkTracker
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import EncodedSource
from tasks.datasets.labels import PromptKind
from tasks.embeddings import Embeddings, Texts, TextTable


class SubjectVectors(NamedTuple):
    """A subject's `embeddings`, its distinct `tables` of prompts, and each work unit's `places` in those, by kind."""

    embeddings: Embeddings
    tables: list[TextTable]
    places: dict[WorkUnit, dict[PromptKind, int]]

    def texts_of(self, unit: WorkUnit) -> Texts:
        return {kind: self.tables[place] for kind, place in self.places[unit].items()}


class VectorReader:
    """A reader of the vectors of a sweep's subjects."""

    def __init__(self, tracker: WorkTracker) -> None:
        self.tracker = tracker
        self._early: dict[tuple[str, tuple[WorkUnit, ...]], Future[SubjectVectors | None]] = {}

    def read_ahead(self) -> None:
        """Begin to read the first pending subject's vectors in the background, if they need no encoder."""
        subject, units = next((subject, units) for subject, units in self.tracker.pending.items() if units)
        source = self.tracker.sources[subject]
        ready = tuple(unit for unit in units if not source.needs_patches(unit))
        outcome: Future[SubjectVectors | None] = Future()

        def read() -> None:
            try:
                lacks = isinstance(source, EncodedSource) and source.shortfall(ready, force=self.tracker.force)
                outcome.set_result(None if lacks else _read(source, ready))
            except Exception as error:
                outcome.set_exception(error)

        if ready and source.traits.has_vectors:
            self._early[source.key, ready] = outcome
            threading.Thread(target=read, daemon=True).start()  # an interrupted command does not wait for it

    def read(self, source: Source, units: Sequence[WorkUnit]) -> SubjectVectors:
        """Return the vectors of some work units of one subject, and check them for what the user should be told."""
        early = self._early.pop((source.key, tuple(units)), None)
        vectors = (early and early.result()) or _read(source, units)
        self.tracker.examine(source, units, vectors.embeddings)
        return vectors


def _read(source: Source, units: Sequence[WorkUnit]) -> SubjectVectors:
    tables: list[TextTable] = []
    known: dict[tuple[bytes, tuple[str, ...]], int] = {}
    places: dict[WorkUnit, dict[PromptKind, int]] = {unit: {} for unit in units}
    for unit in units:
        for kind, (numbers, prompts) in source.wording(unit).items():
            places[unit][kind] = known.setdefault((numbers.tobytes(), tuple(prompts)), len(tables))
            if places[unit][kind] == len(tables):
                tables.append(source.table(numbers, prompts))
    return SubjectVectors(source.embeddings_for(units), tables, places)
