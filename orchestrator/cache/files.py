"""An index from a file's path, size and times to its content hash, so that unchanged files are not read again."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from orchestrator.cache.keys import digest_bytes, digest_of
from orchestrator.cache.sealed import read_sealed, write_sealed

_READERS = 8
_CHUNK = 256


class FileIndex:
    """The hashes of the files under one folder. With `read_only`, new ones are not stored."""

    def __init__(self, indexes: Path, folder: Path, *, read_only: bool = False) -> None:
        self._folder, self._read_only = os.path.realpath(folder), read_only
        self._path = indexes / digest_of(self._folder)[:32]
        self._entries: dict[str, list[str]] = read_sealed(self._path) or {}

    def known(self, names: Sequence[str]) -> list[str | None]:
        """Each file's hash, or None if it is missing or has changed. No file is read."""
        return [self._known(name) for name in names]

    def digests(
        self, names: Sequence[str], advance: Callable[[int], None] = lambda count: None
    ) -> tuple[list[str | None], dict[str, str]]:
        """Each file's hash, reading those that changed; and why each file that has none could not be read."""
        digests = self.known(names)
        unknown = [place for place, digest in enumerate(digests) if digest is None]
        advance(len(names) - len(unknown))
        problems: dict[str, str] = {}

        def read(places: Sequence[int]) -> int:
            for place in places:
                try:
                    digests[place] = self._hash(names[place])
                except OSError as error:
                    missing = isinstance(error, FileNotFoundError | NotADirectoryError)
                    problems[names[place]] = "is missing" if missing else f"is unreadable ({error.strerror})"
            return len(places)

        pool = ThreadPoolExecutor(_READERS)
        try:
            for count in pool.map(read, [unknown[start : start + _CHUNK] for start in range(0, len(unknown), _CHUNK)]):
                advance(count)
        finally:  # an interrupted run keeps what it hashed
            pool.shutdown(cancel_futures=True)
            if not self._read_only and any(digests[place] for place in unknown):
                write_sealed(self._path, self._entries)
        return digests, {name: problems[name] for name in names if name in problems}

    def read(self, name: str) -> bytes | None:
        """The content that was hashed, or None if the file has changed or gone since."""
        stamp, digest = self._entries[name]
        try:
            with Path(self._folder, name).open("rb", buffering=0) as file:
                content = file.readall()
                untouched = stamp == _stamp(os.fstat(file.fileno()))
        except OSError:
            return None
        return content if untouched or digest_bytes(content) == digest else None

    def _known(self, name: str) -> str | None:
        if name not in self._entries:
            return None
        stamp, digest = self._entries[name]
        try:
            return digest if stamp == _stamp(os.stat(os.path.join(self._folder, name))) else None  # noqa: PTH116, PTH118
        except OSError:
            return None

    def _hash(self, name: str) -> str:
        with Path(self._folder, name).open("rb") as file:
            stamp = _stamp(os.fstat(file.fileno()))  # taken first: a later write then shows as a change
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        self._entries[name] = [stamp, digest]
        return digest


def _stamp(status: os.stat_result) -> str:
    # The change time catches a copy that keeps the size and the modification time.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
