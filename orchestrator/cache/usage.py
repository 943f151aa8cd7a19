"""Listing a cache's content as pieces that can be measured and deleted separately."""

import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.cache.keys import read_checked_json
from orchestrator.cache.store import Cache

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
