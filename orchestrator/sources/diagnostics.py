"""Warnings that can be given only once a subject's embeddings exist."""

from collections.abc import Sequence
from typing import Any

from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.base import Source
from tasks.atomic import StorageError
from tasks.diagnostics import sameness_warning
from tasks.embeddings import Embeddings
from tasks.errors import InputError


def diagnose(source: Source, units: Sequence[WorkUnit], cache: Cache) -> list[str]:
    """Return warnings about embeddings that could make one subject's results misleading.

    The findings are cached, so a rerun reads no vector.
    """
    if not (rows := source.rows_of(units)):
        return []
    if (known := cache.read_note(_note_key(source, rows))) is None:
        try:
            embeddings = source.embeddings(rows=rows)
        except (StorageError, InputError):  # the embeddings failed, or were pruned
            return []
        known = examine_vectors(source, embeddings, rows, cache)
    return [f"{'/'.join(units[0].cell.subject)}: {known['sameness']}"] if known["sameness"] else []


def examine_vectors(source: Source, embeddings: Embeddings, rows: Sequence[int], cache: Cache) -> dict[str, Any]:
    """Return what `diagnose` needs to know of the vectors in `rows`, and cache it so that they are not read for it."""
    if (known := cache.read_note(key := _note_key(source, rows))) is None:
        vectors, names, identities = embeddings.vectors, source.dataset.manifest.images, source.image_identities()
        if len(rows) < len(vectors):
            vectors, names, identities = vectors[rows], [names[row] for row in rows], [identities[row] for row in rows]
        known = {"sameness": sameness_warning(vectors, names, identities)}
        cache.write_note(key, known)
    return known


def _note_key(source: Source, rows: Sequence[int]) -> str:
    return digest_of(["doubts", source.key, source.dataset.description["test_images"], list(rows)])
