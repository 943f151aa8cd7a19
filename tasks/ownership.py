"""orch replaces only files that it wrote. Each kind of output is recognised by its own first bytes or arrays."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from tasks.errors import InputError

_START_BYTES = 1 << 20


def require_replaceable(path: Path, what: str, is_own: Callable[[Path], bool]) -> None:
    """Refuse to write `path` if it holds something other than `what`, as `is_own` recognises it.

    An empty file, such as `mktemp` makes, may be replaced.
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
