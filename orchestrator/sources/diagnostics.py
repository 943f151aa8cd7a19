"""Warnings that can be given only once a subject's embeddings exist."""

from collections.abc import Sequence

from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.base import Source
from tasks.atomic import StorageError
from tasks.diagnostics import sameness_warning, whitening_warning
from tasks.errors import InputError


def diagnose(source: Source, units: Sequence[WorkUnit], cache: Cache) -> list[str]:
    """Return warnings about embeddings that could make one subject's results misleading.

    The findings are cached, so a rerun reads no vector.
    """
    names = source.dataset.manifest.images
    key = digest_of(["doubts", source.key, source.dataset.description["test_images"]])
    if (known := cache.read_note(key)) is None:
        try:
            vectors = source.embeddings().vectors
        except (StorageError, InputError):  # the embeddings failed, were pruned, or were never needed
            return []
        known = {"width": vectors.shape[1], "sameness": sameness_warning(vectors, names, source.image_identities())}
        cache.write_note(key, known)
    # Repeated splits are of nearly one size, so the first speaks for all.
    cells = (unit.cell.settings.replace(split_seed=None) for unit in units)
    whitenings = (whitening_warning(settings, source.dataset.labels, known["width"]) for settings in cells)
    found = dict.fromkeys(filter(None, [known["sameness"], *whitenings]))
    return [f"{'/'.join(units[0].cell.subject)}: {warning}" for warning in found]
