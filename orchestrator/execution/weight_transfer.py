"""Bringing a model's files to a node that cannot see the driver's. Each node keeps its copy for the next run."""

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
    """Some weights, with the size and modification time of each of their files as the driver sees it."""

    weights: Weights
    stamps: Mapping[str, tuple[int, int] | None]

    @classmethod
    def of(cls, weights: Weights) -> Self:
        return cls(weights, {name: _stamp(path) for name, path in weights.files.items()})

    def is_here(self) -> bool:
        """Whether this machine sees the files as they were."""
        return all(_stamp(path) == self.stamps[name] for name, path in self.weights.files.items())

    def digests(self) -> dict[str, str]:
        """The hash of each file."""
        found = {name: content_digest(path) for name, path in self.weights.files.items()}
        if not self.is_here():
            raise WeightsError("its files changed during the run. Run again.")
        return found

    def chunks(self) -> Iterator[tuple[str, bytes]]:
        """Every file's name and content, in pieces, of which the first is empty."""
        for name, path in self.weights.files.items():
            yield name, b""
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    yield name, chunk


class WeightReceiver:
    """A worker's copy of the files with these `digests`."""

    def __init__(self, digests: Mapping[str, str]) -> None:
        self._digests, self._folder = digests, Cache(cache_folder()).shipped / digest_of(dict(digests))[:32]
        self._staging = self._folder.with_name(f".{uuid.uuid4().hex}.part")

    def is_whole(self) -> bool:
        """Whether every file is there, undamaged."""
        return all(content_digest(self._folder / name) == digest for name, digest in self._digests.items())

    def receive(self, name: str, chunk: bytes) -> None:
        """Take the next piece of a file."""
        (path := self._staging / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(chunk)

    def complete(self, weights: Weights) -> Weights:
        """The weights with the copy's paths. Each file moves in one step, as another actor may be doing the same."""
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
