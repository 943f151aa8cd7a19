"""Writing files safely: a reader sees either the old file or the whole new one, and no name leaves its folder."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tasks.errors import InputError


class StorageError(Exception):
    """A file could not be written. Any earlier file at that path is intact."""


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a path for a file or folder that becomes `path` after the block. An `OSError` becomes a `StorageError`."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        if not (temporary.is_dir() and path.is_dir()):  # otherwise another process was quicker
            temporary.replace(path)
    except OSError as error:
        raise StorageError(
            f"cannot write {path}: {error.strerror or error}. Nothing was damaged; mend that and run again."
        ) from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is completely written and synced to disk."""
    with staged(path) as temporary, temporary.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_file(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically. See `atomic_write`."""
    with atomic_write(path) as file:
        file.write(content)


def require_writable(folder: Path, option: str) -> None:
    """Raise an `InputError` if `folder` cannot be created or written. `option` names the setting to change."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{folder}: cannot write there, as {existing} is no writable folder. Change {option}.")


def file_name(name: str) -> str:
    """Return `name` if it is a safe file name. Otherwise return a cleaned version, made unique by a hash of `name`."""
    safe = re.sub(r"[^\w.+=,@() -]", "_", name).strip(" .").lstrip("-")
    encoded = name.encode(errors="backslashreplace")
    if safe == name and len(encoded) <= 200:
        return name
    return f"{safe[:40]}-{hashlib.sha256(encoded).hexdigest()[:8]}".lstrip("-")
