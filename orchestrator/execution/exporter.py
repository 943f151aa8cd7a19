"""The embedding stage of an export, which writes embeddings to files instead of running cells."""

import asyncio
from collections.abc import Mapping, Sequence

from orchestrator.execution.embedding_stage import EmbeddingStage
from orchestrator.execution.workplace import Workplace
from orchestrator.planning.plan import Subject
from orchestrator.runs.export import Export
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import EncodedSource, Shortfall


class Exporter(EmbeddingStage):
    """An embedding stage that writes each subject's file as soon as its embeddings exist."""

    def __init__(self, export: Export, sources: Mapping[Subject, Source], workplace: Workplace) -> None:
        super().__init__(sources, workplace)
        self._export, self._writing = export, asyncio.Lock()

    def _shortfall(self, subject: Subject, source: EncodedSource) -> Shortfall:
        return self._export.shortfall(subject, source)

    async def _use(self, subject: Subject) -> None:
        async with self._writing:
            await asyncio.to_thread(self._export.write, subject, self._sources[subject])

    def _fail(self, subjects: Sequence[Subject], error: Exception) -> None:
        self._export.fail(subjects, error)
