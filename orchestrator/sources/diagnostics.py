"""The leaks and warnings that show only in a subject's vectors."""

from collections.abc import Sequence

import numpy as np

from orchestrator.cache.keys import digest_of
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.base import Source
from tasks.atomic import StorageError
from tasks.datasets.checks import describe_vectors, find_copies
from tasks.embeddings import Embeddings
from tasks.errors import InputError
from tasks.likeness import equal_vectors, is_collapsed


def diagnose(
    source: Source, units: Sequence[WorkUnit], embeddings: Embeddings | None = None, *, noted_only: bool = False
) -> list[str]:
    """Return warnings about the vectors that some work units of one subject read.

    What is found in them is noted in the cache, so no vector is read on a rerun, nor after a call that was given the
    `embeddings`. With `noted_only`, no vector is read in any case, and a leak is only a warning.

    Raises:
        InputError: If a test image has the vector of a training or validation image, and the dataset accepts no leaks.
    """
    if not units or not len(rows := np.array(source.rows_of(units))):
        return []
    manifest, key = source.dataset.manifest, digest_of(["equal directions", source.key, rows.tolist()])
    if (note := source.cache.read_note(key)) is None:
        if noted_only:
            return []
        try:
            vectors = (embeddings or source.embeddings(rows=rows.tolist())).vectors
        except (StorageError, InputError):  # they are not embedded yet, or were pruned
            return []
        vectors = vectors[rows] if len(rows) < len(vectors) else vectors
        copies = rows[np.array([*find_copies(equal_vectors(vectors)).items()], int)].tolist()
        source.cache.write_note(key, note := {"is_collapsed": is_collapsed(vectors), "copies": copies})
    leak, others = describe_vectors(
        source.dataset.name, manifest, source.noun, dict(note["copies"]), note["is_collapsed"]
    )
    start = "/".join(units[0].cell.subject)
    if leak and not manifest.accepts_leaks and not noted_only:
        raise InputError(f"{start}: {leak}")
    return [f"{start}: {message}" for message in (leak, others) if message]
