"""Checking that the files which a model reads still have the content that was hashed.

A training script may overwrite its checkpoint at any moment. Without this check, vectors from the new weights would be
cached under the identity of the old weights.
"""

import hashlib
import os
import site
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from tasks.errors import WeightsError

_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share")


def content_digest(path: Path) -> str:
    """Return the SHA-256 of a file, or an empty string if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


class FileGuard:
    """A watcher that detects changes to files.

    Each file is hashed when the guard is created, and again at a check if its size or timestamps have changed.

    Args:
        digests: The hash that each file must have.
        spare_own_writes: Whether to ignore files that this process opens for writing, such as a plug-in's log.
    """

    def __init__(self, digests: Mapping[Path, str], *, spare_own_writes: bool = False) -> None:
        self._digests, self._stamps, self._changed = digests, dict[Path, Any](), set[Path]()
        self._written = written_files() if spare_own_writes else set()
        self._scan()

    def check(self) -> None:
        """Raise a `WeightsError` if any file's content has been seen to differ from its expected hash."""
        self._scan()
        for path in sorted(self._changed):
            if os.path.realpath(path) not in self._written:
                raise WeightsError(
                    f"{path} changed during the run, and nothing from its new content was cached. Run again; if a "
                    "program keeps writing it, name a copy of it in the sweep file."
                )

    def _scan(self) -> None:
        for path, digest in self._digests.items():
            if path not in self._changed and (stamp := _stamp(path)) != self._stamps.get(path):
                self._stamps[path] = stamp
                if content_digest(path) != digest:
                    self._changed.add(path)


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@cache
def _watchers() -> list[Callable[[str, int], None]]:
    """Return a list whose functions are given the path and the flags of each file that Python opens."""
    watchers: list[Callable[[str, int], None]] = []

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            for watcher in watchers:
                watcher(os.fsdecode(arguments[0]), arguments[2])

    sys.addaudithook(hook)
    return watchers


@cache
def written_files() -> set[str]:
    """Return a live set of the files that this process opens write-only from the first call on."""
    written: set[str] = set()
    _watchers().append(lambda path, flags: written.add(os.path.realpath(path)) if flags & os.O_WRONLY else None)
    return written


@contextmanager
def noting_reads() -> Iterator[set[str]]:
    """Yield a live set of the data files that Python opens for reading in the block, apart from libraries' own."""
    libraries = (sys.prefix, sys.base_prefix, *site.getsitepackages(), site.getusersitepackages(), *_SYSTEM_FOLDERS)
    read, starts = set[str](), tuple(os.path.realpath(folder) + os.sep for folder in libraries)

    def note(path: str, flags: int) -> None:
        is_data = not (path := os.path.realpath(path)).startswith(starts) and not path.endswith((".py", ".pyc"))
        if is_data and not flags & os.O_ACCMODE and os.path.isfile(path):  # noqa: PTH113
            read.add(path)

    _watchers().append(note)
    try:
        yield read
    finally:
        _watchers().remove(note)
