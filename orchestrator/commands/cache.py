"""`orch cache`: shows what the cache holds, and prunes it."""

import time
from datetime import date
from typing import Annotated

import typer
from rich.filesize import decimal

from orchestrator import events
from orchestrator.cache.store import Cache, cache_folder
from orchestrator.cache.usage import KINDS, Piece, pieces
from orchestrator.commands import options
from tasks.errors import InputError, counted, suggest

UNUSED_DAYS = 30


def cache(context: typer.Context, folder: options.CacheFolder = None) -> None:
    context.obj = folder
    if context.invoked_subcommand:
        return
    found = _contents(folder)
    total = sum(piece.size for of_kind in found.values() for piece in of_kind)
    events.note(f"{cache_folder(folder).absolute()}: {decimal(total)}")
    for kind, of_kind in found.items():
        events.note(f"  {kind:<11}{decimal(sum(piece.size for piece in of_kind)):>10}  {KINDS[kind]}")
        for piece in of_kind if kind == "embeddings" else ():
            events.note(
                f"    {piece.id} {decimal(piece.size):>10}  used {date.fromtimestamp(piece.used)}  {piece.name}"
            )


def cache_prune(
    context: typer.Context,
    what: Annotated[
        list[str] | None, typer.Argument(metavar="[WHAT]...", help="Kinds or ids that `orch cache` shows, or all.")
    ] = None,
    older_than: Annotated[
        float | None,
        typer.Option(metavar="DAYS", min=0, help="Only what is unused for so long.  [default: 30 without WHAT]"),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say how much that is.")] = False,
    cache: options.CacheFolder = None,
) -> None:
    what = what or []
    found = _contents(cache or context.obj)
    choices = found | {piece.id: [piece] for piece in found["embeddings"]}
    choices["all"] = [piece for of_kind in found.values() for piece in of_kind]
    if unknown := [name for name in what if name not in choices]:
        raise InputError(f"the cache has no {unknown[0]!r}. {suggest(unknown[0], choices)}")
    days = (0 if what else UNUSED_DAYS) if older_than is None else older_than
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


def _contents(folder: str | None) -> dict[str, list[Piece]]:
    return {kind: list(pieces(Cache(cache_folder(folder)), kind)) for kind in KINDS}
