"""Copying a model's files to a node that cannot see the driver's files. Each node keeps its copy for the next run."""

import shutil
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache, cache_folder
from tasks.checkpoints.guard import content_digest
from tasks.encoders.base import Weights
from tasks.errors import WeightsError

_CHUNK = 32 << 20


@dataclass(frozen=True)
class WeightSender:
    """The driver's side of a transfer: a model's `weights`, and the size and modification time of each file."""

    weights: Weights
    stamps: Mapping[str, tuple[int, int] | None]

    @classmethod
    def of(cls, weights: Weights) -> Self:
        return cls(weights, {name: _stamp(path) for name, path in weights.files.items()})

    def is_here(self) -> bool:
        """Return whether this machine sees every file with the size and modification time that the driver saw."""
        return all(_stamp(path) == self.stamps[name] for name, path in self.weights.files.items())

    def digests(self) -> dict[str, str]:
        """Return each file's content hash, or raise a `WeightsError` if a file has changed during the run."""
        found = {name: content_digest(path) for name, path in self.weights.files.items()}
        if not self.is_here():
            raise WeightsError("its files changed during the run. Run again.")
        return found

    def chunks(self) -> Iterator[tuple[str, bytes]]:
        """Yield `(file name, chunk)` for every file. A file's first chunk is empty, so empty files are sent too."""
        for name, path in self.weights.files.items():
            yield name, b""
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    yield name, chunk


class WeightReceiver:
    """A worker's side of a transfer: its copy of the files whose content hashes are `digests`."""

    def __init__(self, digests: Mapping[str, str]) -> None:
        self._digests, self._folder = digests, Cache(cache_folder()).shipped / digest_of(dict(digests))[:32]
        self._staging = self._folder.with_name(f".{uuid.uuid4().hex}.part")

    def is_whole(self) -> bool:
        """Return whether the copy has every file, undamaged."""
        return all(content_digest(self._folder / name) == digest for name, digest in self._digests.items())

    def receive(self, name: str, chunk: bytes) -> None:
        """Append the next chunk to the file `name` in a staging folder."""
        (path := self._staging / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(chunk)

    def complete(self, weights: Weights) -> Weights:
        """Move the received files into place, and return `weights` with the paths of the copies.

        Each file moves atomically, because another actor on the node may be doing the same.
        """
        if self._staging.exists():
            for name in self._digests:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self._staging / name).replace(self._folder / name)
            shutil.rmtree(self._staging)
            if not self.is_whole():
                raise WeightsError("its files changed on their way to a worker. Run again.")
        copies = {name: self._folder / name for name in weights.files}
        for path in copies.values():
            path.touch()  # pruning goes by this time
        return replace(weights, files=copies)


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
