"""Warnings that can be given only once a subject's embeddings exist."""

from collections.abc import Sequence

from orchestrator.cache.keys import digest_of
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.base import Source
from tasks.atomic import StorageError
from tasks.diagnostics import sameness_warning
from tasks.embeddings import Embeddings
from tasks.errors import InputError


def diagnose(source: Source, units: Sequence[WorkUnit], embeddings: Embeddings | None = None) -> list[str]:
    """Return warnings about embeddings that could make one subject's results misleading.

    The findings are cached, so no vector is read on a rerun, nor after a call that was given the `embeddings`.
    """
    if not (rows := source.rows_of(units)):
        return []
    key = digest_of(["doubts", source.key, source.dataset.description["test_images"], list(rows)])
    if (known := source.cache.read_note(key)) is None:
        try:
            vectors = (embeddings or source.embeddings(rows=rows)).vectors
        except (StorageError, InputError):  # the embeddings failed, or were pruned
            return []
        names, identities = source.dataset.manifest.images, source.image_identities()
        if len(rows) < len(vectors):
            vectors, names, identities = vectors[rows], [names[row] for row in rows], [identities[row] for row in rows]
        source.cache.write_note(key, known := {"sameness": sameness_warning(vectors, names, identities)})
    return [f"{'/'.join(units[0].cell.subject)}: {known['sameness']}"] if known["sameness"] else []
