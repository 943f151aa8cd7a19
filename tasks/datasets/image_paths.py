"""Matching the names that a table gives its images with files, or with the names in a file of embeddings."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

from tasks.images.decoding import SUFFIXES

_FOREIGN = re.compile(r"/|\.\./|~|\w+:/")  # how a path starts that leads out of the folder of images


def find_files(folder: Path, names: Sequence[str]) -> Sequence[str]:
    """Return each image's path under `folder`. A name that fits no file, or several, is returned as it is.

    A name may lack its suffix, and a number the zeros in front that a spreadsheet drops. A path that was written on
    another machine is found by its longest ending. So are all paths if none leads to a file as it is written.
    """

    @cache
    def listing(parent: str) -> dict[str, str | None]:
        """Map each name by which a folder's files may be called to the file, or to None if it fits several."""
        try:
            files = os.listdir(folder / parent)  # noqa: PTH208
        except (OSError, ValueError):
            return {}
        found: dict[str, str | None] = {}
        for file in files:
            if (stem := _stem(file)) != file:
                found[_unpadded(stem)] = None if _unpadded(stem) in found else file
        return found | {file: file for file in files}

    def file_in(parent: str, name: str) -> str | None:
        file = listing(parent).get(name) or listing(parent).get(_unpadded(name))
        return file and posixpath.join(parent, file)

    found = [file_in(*posixpath.split(name)) for name in names]
    members = defaultdict(list)
    for parent, name in (posixpath.split(name) for name, file in zip(names, found, strict=True) if not file):
        members[parent].append(name)
    lost = members.keys() - {posixpath.dirname(name) for name, file in zip(names, found, strict=True) if file}
    homes = {}
    for parent in filter(_FOREIGN.match, lost) if any(found) else lost:
        endings = ("/".join(parent.split("/")[start:]) for start in range(1, parent.count("/") + 2))
        homes[parent] = next((end for end in endings if any(file_in(end, name) for name in members[parent])), parent)
    as_written = all(file in (name, None) for name, file in zip(names, found, strict=True))
    if as_written and all(parent == home for parent, home in homes.items()):
        return names
    files = {
        name: file_in(homes.get(parent := posixpath.dirname(name), parent), posixpath.basename(name)) for name in names
    }
    # Two names that lead to one file, such as `/cats/1.jpg` and `/dogs/1.jpg`, cannot both mean it.
    claims = Counter(files.values())
    return [file if (file := files[name]) and claims[file] == 1 else name for name in names]


def match_names(wanted: Collection[str], stored: Collection[str]) -> dict[str, str]:
    """Map each `wanted` name to the `stored` name that means the same image, where there is exactly one.

    If no name is spelled alike on both sides, two names match when one path ends with the other, suffixes aside.
    """
    if exact := {name: name for name in wanted if name in stored}:
        return exact
    by_ending: defaultdict[str, list[str]] = defaultdict(list)
    by_whole: defaultdict[str, list[str]] = defaultdict(list)
    for name in stored:
        whole, *shorter = _endings(name)
        by_whole[whole].append(name)
        for ending in shorter:
            by_ending[ending].append(name)
    matched = {}
    for name in wanted:
        endings = _endings(name)
        fitting = [*by_ending.get(endings[0], ()), *(other for end in endings for other in by_whole.get(end, ()))]
        if len(fitting) == 1:
            matched[name] = fitting[0]
    claims = Counter(matched.values())
    return {name: other for name, other in matched.items() if claims[other] == 1}


def _endings(name: str) -> list[str]:
    """Return a path without its suffix, and then without more and more of its folders."""
    parts = _stem(name).split("/")
    return ["/".join([*parts[start:-1], _unpadded(parts[-1])]) for start in range(len(parts))]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def _unpadded(stem: str) -> str:
    """Return a number without zeros in front, or the `.0` that pandas may add. Any other text stays as it is."""
    return number[1] if (number := re.fullmatch(r"0*([0-9]+)(\.0)?", stem)) else stem
