"""Atomic file writes: a reader sees either the old file or the complete new one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tasks.errors import InputError


class StorageError(Exception):
    """A file could not be written. Any earlier file at that path is intact."""


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is completely written and synced to disk."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` atomically, creating the parent folder if necessary.

    Raises:
        StorageError: If any `OSError` occurs.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise StorageError(
            f"cannot write {path}: {error.strerror or error}. Nothing was damaged; mend that and run again."
        ) from error


def write_file(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically. See `atomic_write`."""
    with atomic_write(path) as file:
        file.write(content)


def require_writable(folder: Path, option: str) -> None:
    """Raise an `InputError` if `folder` cannot be created or written. `option` names the setting to change."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{folder}: cannot write there, as {existing} is no writable folder. Change {option}.")
