"""The one rule for replacing a file that a user names: it must be empty, or exactly as orch wrote it.

A file's look cannot tell, as a list of predictions looks the same after a user has corrected it. So the hash of each
output is kept in the cache's folder, where pruning leaves it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from tasks.atomic import atomic_write
from tasks.checkpoints.guard import content_digest
from tasks.errors import InputError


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
