"""`orch cache`: shows what the cache holds, and prunes it."""

import time
from collections.abc import Sequence
from datetime import date

from rich.filesize import decimal

from orchestrator import events
from orchestrator.cache.store import Cache
from orchestrator.cache.usage import KINDS, pieces
from tasks.errors import InputError, counted, suggest

UNUSED_DAYS = 30


def show_cache(cache: Cache) -> None:
    """Print the size of each kind of cached data, and of each model's embeddings."""
    found = {kind: list(pieces(cache, kind)) for kind in KINDS}
    events.note(f"{cache.root.parent}: {decimal(sum(piece.size for of_kind in found.values() for piece in of_kind))}")
    for kind, of_kind in found.items():
        events.note(f"  {kind:<11}{decimal(sum(piece.size for piece in of_kind)):>10}  {KINDS[kind]}")
        for piece in of_kind if kind == "embeddings" else ():
            events.note(
                f"    {piece.id} {decimal(piece.size):>10}  used {date.fromtimestamp(piece.used)}  {piece.name}"
            )


def prune_cache(cache: Cache, what: Sequence[str], days: float | None, *, dry_run: bool) -> None:
    """Delete the cached data that `what` names, by kind or by model id, if it has been unused for `days`.

    If `what` is empty, every kind but downloads is pruned, and `days` defaults to `UNUSED_DAYS` rather than 0.

    Raises:
        InputError: If a name is not a kind, a model's id or `all`.
    """
    found = {kind: list(pieces(cache, kind)) for kind in KINDS}
    choices = found | {piece.id: [piece] for piece in found["embeddings"]}
    choices["all"] = [piece for of_kind in found.values() for piece in of_kind]
    if unknown := [name for name in what if name not in choices]:
        raise InputError(f"the cache has no {unknown[0]!r}. {suggest(unknown[0], choices)}")
    if days is None:
        days = 0 if what else UNUSED_DAYS
    before = time.time() - 86_400 * days
    to_delete = {
        piece.paths[0]: piece
        for name in what or KINDS.keys() - {"downloads"}
        for piece in choices[name]
        if piece.used <= before
    }
    for piece in () if dry_run else to_delete.values():
        piece.delete()
    size = decimal(sum(piece.size for piece in to_delete.values()))
    events.note(f"{'Would delete' if dry_run else 'Deleted'} {counted(len(to_delete), 'item')}, {size}")
