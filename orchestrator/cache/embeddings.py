"""Storing one model's vectors on disk, keyed by the content hash of each image or prompt.

Vectors are stored in shards: `.npz` files that are written once and never changed, so several sweeps can share them.
The zip format's checksums reveal damage. If two shards hold the same key, the later shard's vector is used.
"""

import time
import uuid
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tasks.atomic import StorageError, atomic_write

# A shard is written when either limit is reached, which bounds the work that a crash can lose.
SHARD_ROWS = 16_384
SHARD_SECONDS = 10.0

_DAMAGE_ERRORS = (ValueError, EOFError, KeyError, NotImplementedError, RuntimeError, OSError, zipfile.BadZipFile)


class EmbeddingStore:
    """A mapping from keys to vectors, stored as the shards in one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._keys: list[str] = []
        self._vectors: list[NDArray[np.float32]] = []
        self._last_flush = time.monotonic()

    def count(self, keys: Collection[str]) -> int:
        """Return how many of `keys` are stored. No vector is read, so damaged vectors may be counted."""
        wanted = set(keys)
        return len({key for names, _ in self._shards(wanted, with_vectors=False) for key in names} & wanted)

    def present(self, keys: Collection[str]) -> set[str]:
        """Return the subset of `keys` that is stored in undamaged shards."""
        wanted = set(keys)
        return {key for names, _ in self._shards(wanted) for key in names} & wanted

    def read(self, keys: Sequence[str | None]) -> NDArray[np.float32]:
        """Return the `(len(keys), d)` vectors of `keys`, with a row of NaN for each None.

        Raises:
            StorageError: If a key is not stored.
        """
        rows = {key: row for row, key in enumerate(keys) if key is not None}
        sources = np.array([row if key is None else rows[key] for row, key in enumerate(keys)], int)
        found = np.array([key is None for key in keys], bool)
        result = np.empty((len(keys), 0), np.float32)
        for names, vectors in self._shards(rows):
            if not result.size:
                result = np.empty((len(keys), vectors.shape[1]), np.float32)
                result[found] = np.nan
            targets = np.array([rows.get(name, -1) for name in names])
            result[targets[targets >= 0]], found[targets[targets >= 0]] = vectors[targets >= 0], True
        if not found[sources].all():
            raise StorageError(f"{self._folder}: embeddings were deleted or damaged during the run. Run again.")
        repeats = np.flatnonzero(sources != np.arange(len(keys)))
        result[repeats] = result[sources[repeats]]
        return result

    def add(self, keys: Sequence[str], vectors: NDArray[np.float32]) -> None:
        """Buffer `(len(keys), d)` vectors. They are written when the buffer is full or old enough, or by `flush`."""
        self._keys += keys
        self._vectors.append(vectors)
        if len(self._keys) >= SHARD_ROWS or time.monotonic() - self._last_flush >= SHARD_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Write the buffered vectors as a new shard."""
        if self._keys:
            with atomic_write(self._folder / f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}.npz") as file:
                np.savez(file, keys=np.array(self._keys, dtype="S"), vectors=np.concatenate(self._vectors))
        self._keys, self._vectors, self._last_flush = [], [], time.monotonic()

    def _shards(
        self, wanted: Collection[str], *, with_vectors: bool = True
    ) -> Iterator[tuple[list[str], NDArray[np.float32]]]:
        """Yield the keys and vectors of each undamaged shard that holds a wanted key, oldest shard first."""
        for path in sorted(self._folder.glob("*.npz")) if wanted else ():
            try:
                with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as shard:
                    names = [key.decode() for key in shard["keys"].tolist()]
                    if not any(name in wanted for name in names):
                        continue
                    vectors = shard["vectors"] if with_vectors else np.empty((len(names), 0), np.float32)
            except _DAMAGE_ERRORS:
                continue
            if vectors.dtype == np.float32 and vectors.ndim == 2 and len(vectors) == len(names):
                yield names, vectors
