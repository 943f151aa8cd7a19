"""Checks that stop orch from overwriting a file that it did not write.

Each kind of output file is recognised by its first bytes or by the arrays that it holds.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path

from tasks.errors import InputError

_START_BYTES = 1 << 20


def require_replaceable(path: Path, what: str, is_own: Callable[[Path], bool]) -> None:
    """Raise an `InputError` if `path` exists and is not a file that orch wrote.

    An empty file, such as `mktemp` makes, may also be replaced.

    Args:
        path: The file that is about to be written.
        what: The kind of file, as the error message should name it, such as "a fitted file".
        is_own: A function that tells whether an existing file is of that kind.
    """
    try:
        replaceable = not os.path.lexists(path) or (path.is_file() and (not path.stat().st_size or is_own(path)))
    except OSError:
        replaceable = False
    if not replaceable:
        raise InputError(f"{path}: this exists, and is not {what} that orch wrote. Move it, or choose another name.")


def starts_like(pattern: bytes) -> Callable[[Path], bool]:
    """Return a test of whether the start of a file matches a regular expression."""

    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(_START_BYTES)) is not None

    return matches
