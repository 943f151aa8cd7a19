"""Bringing a model's files to a node that cannot see the driver's. Each node keeps its copy for the next run."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache, cache_folder
from tasks.encoders.base import Weights
from tasks.errors import WeightsError

_CHUNK = 32 << 20


@dataclass(frozen=True)
class Parcel:
    """Some weights, with the size and modification time of each of their files as the driver sees it."""

    weights: Weights
    stamps: Mapping[str, tuple[int, int] | None]

    @classmethod
    def of(cls, weights: Weights) -> Self:
        return cls(weights, {name: _stamp(path) for name, path in weights.files.items()})

    def chunks(self) -> Iterator[tuple[str, bytes]]:
        """Every file's name and content, in pieces, with an empty one at its end."""
        for name, path in self.weights.files.items():
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    yield name, chunk
            if _stamp(path) != self.stamps[name]:
                raise WeightsError(f"{path} changed during the run. Run again.")
            yield name, b""


class Delivery:
    """A parcel's other end, on a worker."""

    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel
        self._folder = (
            Cache(cache_folder()).shipped / digest_of([dict(parcel.weights.identity), dict(parcel.stamps)])[:32]
        )
        self._staging = self._folder.with_name(f".{uuid.uuid4().hex}.part")

    def weights(self) -> Weights | None:
        """The weights with paths that hold here, or None if their files must be sent."""
        weights, stamps = self._parcel.weights, self._parcel.stamps
        if all(_stamp(path) == stamps[name] for name, path in weights.files.items()):
            return weights
        copies = {name: self._folder / name for name in weights.files}
        whole = all(
            (found := _stamp(copies[name])) and stamp and found[0] == stamp[0] for name, stamp in stamps.items()
        )
        return replace(weights, files=copies) if whole else None

    def receive(self, name: str, chunk: bytes) -> None:
        """Take the next piece of a file."""
        (path := self._staging / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(chunk)
            if not chunk:
                os.fsync(file.fileno())

    def complete(self) -> None:
        """Put any received files in place, each in one step, as another actor of this node may be doing the same."""
        if not self._staging.exists():
            return
        for name in self._parcel.stamps:
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._staging / name).replace(self._folder / name)
        shutil.rmtree(self._staging)


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
