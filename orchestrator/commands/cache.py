"""`orch cache`: shows what the cache holds, and prunes it."""

import re
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from orchestrator import events
from orchestrator.cache.keys import read_checked_json
from orchestrator.cache.store import Cache, cache_folder
from orchestrator.commands import options
from tasks.errors import InputError, counted, suggest

KINDS = {
    "embeddings": "vectors of images and prompts",
    "results": "results of cells and trials",
    "files": "hashes of images and weights",
    "notes": "findings about embeddings",
    "thumbnails": "thumbnails for reports",
    "unpacked": "images from Parquet shards",
    "downloads": "weights from outside a model hub",
    "shipped": "a worker's copies of weights",
}

# The user may keep other files in the cache folder, so only the hash-like names that orch gives count as pieces.
_OWN_NAME = re.compile(r"[0-9a-f]{32}|[0-9a-f]{30}(\.npz)?|[0-9a-f]{40}|\.[0-9a-f]{32}\.part")
UNUSED_DAYS = 30


@dataclass(frozen=True)
class Piece:
    """Cache files, or a folder, that are deleted together.

    `size` is in bytes. `used` is the Unix time at which any of the files was last written or used.
    """

    paths: Sequence[Path]
    size: int
    used: float

    @property
    def id(self) -> str:
        return self.paths[0].name[:8]

    @property
    def name(self) -> str:
        """The name of the model, if the piece holds embeddings."""
        return read_checked_json(self.paths[0] / "name") or "unknown"

    def delete(self) -> None:
        for path in self.paths:
            if path.is_dir() and not path.is_symlink():
                # A folder that was half deleted must not be taken for a whole one, so it first loses its name.
                shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}.part")))
            else:
                path.unlink(missing_ok=True)


def pieces(cache: Cache, kind: str) -> Iterator[Piece]:
    """Yield the cache's pieces of one `kind`, which is a key of `KINDS`."""
    groups: dict[Path, list[Path]] = {}
    for path in sorted((cache.root / kind).glob("[0-9a-f][0-9a-f]/*" if kind == "results" else "*")):
        if _OWN_NAME.fullmatch(path.name):
            groups.setdefault(path.with_suffix(""), []).append(path)
    for paths in groups.values():
        with suppress(FileNotFoundError):  # a sweep may be replacing a file
            found = [file.lstat() for path in paths for file in (path, *path.rglob("*")) if not file.is_dir()]
            yield Piece(paths, sum(status.st_size for status in found), max((s.st_mtime for s in found), default=0))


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
