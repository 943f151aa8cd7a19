"""The files and folders that a plug-in's options name. Their content is part of the plug-in's identity."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tasks.images.decoding import SUFFIXES

MOST_FILES = 1000  # in one folder; more are a dataset rather than a model


def named_paths(value: Any, home: Path) -> Iterator[Path]:
    """Yield the files and folders that any text within an option's value may name, relative to the folder `home`."""
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from named_paths(part, home)
    elif isinstance(value, str) and value.strip():
        path = home / os.path.expanduser(value)  # noqa: PTH111 - Path's own raises for an unknown user
        if os.path.isfile(path):  # noqa: PTH113
            yield path
        # A folder that holds the sweep holds its results too, and would never be the same twice.
        elif os.path.isdir(path) and not home.resolve().is_relative_to(path.resolve()):  # noqa: PTH112, SIM102
            if "/" in value or _holds_more_than_images(path):
                yield path


def files_in(folder: Path) -> dict[str, Path] | None:
    """Return a folder's files by their relative paths, without hidden and empty ones; or None if they are too many."""

    def walk() -> Iterator[Path]:
        for place, folders, names in os.walk(folder, followlinks=True):
            folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
            yield from (Path(place, name) for name in sorted(names) if not name.startswith("."))

    if len(found := list(islice(walk(), MOST_FILES + 1))) > MOST_FILES:
        return None
    readable = (path for path in found if os.access(path, os.R_OK) and path.is_file() and path.stat().st_size)
    return {path.relative_to(folder).as_posix(): path for path in readable}


def _holds_more_than_images(folder: Path) -> bool:
    """Whether a folder could be a model's. A word such as `images` may be only a word."""
    return any(
        not name.lower().endswith(SUFFIXES) and name[0] != "." for name in next(os.walk(folder), ("", [], []))[2]
    )
