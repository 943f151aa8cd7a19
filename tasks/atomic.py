"""Writing files safely: a reader sees either the old file or the whole new one, and no name leaves its folder.

A file that a user names is replaced only if it is empty, or exactly as orch wrote it. Its look cannot tell, as a list
of predictions looks the same after a user has corrected it. So the hash of each output is kept in the cache's folder,
where pruning leaves it.
"""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from tasks.checkpoints.guard import content_digest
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


def default_cache_folder() -> Path:
    """Return `$ORCH_CACHE`, or else the user's default cache folder."""
    return Path(os.environ.get("ORCH_CACHE") or platformdirs.user_cache_path("orch")).expanduser()


def require_replaceable(path: Path) -> None:
    """Raise an `InputError` if writing `path` would lose anything that orch did not write."""
    is_file = os.path.isfile(path)  # noqa: PTH113 - Path's own may raise
    if os.path.lexists(path) and not (is_file and (not path.stat().st_size or _receipt(path).is_file())):
        raise InputError(
            f"{path}: this exists, and is not known to be as orch wrote it. Move or delete it, or choose another name."
        )


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` atomically, and that a later command may replace in its turn.

    Raises:
        InputError: If `path` may not be replaced.
        StorageError: If it cannot be written.
    """
    with atomic_write(path) as file:
        yield file
        require_replaceable(path)  # a long command checks before its work too, but the file may have been edited since
    with suppress(OSError):  # without a receipt the file only cannot be replaced
        (receipt := _receipt(path)).parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def write_output(path: Path, content: bytes) -> None:
    """Write `content` to `path`. See `output_file`."""
    with output_file(path) as file:
        file.write(content)


def _receipt(path: Path) -> Path:
    return default_cache_folder() / "written" / content_digest(path)[:32]
