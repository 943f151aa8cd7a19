"""Finding the files and folders that a plug-in's options name. Their content is part of the plug-in's identity."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tasks.images.decoding import SUFFIXES

MOST_FILES = 1000  # a folder with more files than this is taken to be a dataset rather than a model


def named_paths(value: Any, home: Path) -> Iterator[Path]:
    """Yield the existing files and folders that the strings in an option's value name, relative to `home`."""
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from named_paths(part, home)
    elif isinstance(value, str) and value.strip():
        path = home / os.path.expanduser(value)  # noqa: PTH111 - Path's own raises for an unknown user
        if os.path.isfile(path):  # noqa: PTH113
            yield path
        # Skip a folder that contains the sweep: it contains the results too, so its content changes with every run.
        elif os.path.isdir(path) and not home.resolve().is_relative_to(path.resolve()):  # noqa: PTH112, SIM102
            if "/" in value or _holds_more_than_images(path):
                yield path


def files_in(folder: Path) -> dict[str, Path] | None:
    """Return a folder's files by their relative paths, or None if there are more than `MOST_FILES`.

    Hidden, empty and unreadable files are left out.
    """

    def walk() -> Iterator[Path]:
        for place, folders, names in os.walk(folder, followlinks=True):
            folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
            yield from (Path(place, name) for name in sorted(names) if not name.startswith("."))

    if len(found := list(islice(walk(), MOST_FILES + 1))) > MOST_FILES:
        return None
    readable = (path for path in found if os.access(path, os.R_OK) and path.is_file() and path.stat().st_size)
    return {path.relative_to(folder).as_posix(): path for path in readable}


def _holds_more_than_images(folder: Path) -> bool:
    """Return whether a folder directly contains a file that is not an image, and so could hold a model.

    An option's value such as `images` may be a plain word that happens to match the name of a folder.
    """
    return any(
        not name.lower().endswith(SUFFIXES) and name[0] != "." for name in next(os.walk(folder), ("", [], []))[2]
    )
