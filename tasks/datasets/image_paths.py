"""Matching the names that a table gives its images with files, or with the names in a file of embeddings."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from tasks.datasets.manifest import image_name
from tasks.images.decoding import SUFFIXES

_FOREIGN = re.compile(r"/|\.\./|~|\w+:/")  # how a path starts that leads out of the folder of images


def find_files(folder: Path, names: Sequence[str]) -> Sequence[str]:
    """Return each image's path under `folder`. A name that fits no file, or several, is returned as it is.

    A name may lack its suffix, and a number the zeros in front that a spreadsheet drops. A path that was written on
    another machine is found by its longest ending. So are all paths if none leads to a file as it is written. A name
    that still fits no file is taken for a URL, and decoded.
    """
    files = _find(folder, names)
    if any(not file and _from_url(name) != name for name, file in zip(names, files, strict=True)):
        files = _find(folder, [file or _from_url(name) for name, file in zip(names, files, strict=True)])
    # Two names that lead to one file, such as `/cats/1.jpg` and `/dogs/1.jpg`, cannot both mean it.
    claims = Counter(dict(zip(names, files, strict=True)).values())
    return [file if file and claims[file] == 1 else name for name, file in zip(names, files, strict=True)]


def _find(folder: Path, names: Sequence[str]) -> list[str | None]:
    """Return the path of each name's file, or None. The names of one folder are all looked for in one folder."""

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
        files = listing(parent)
        file = files and (files.get(name) or files.get(_unpadded(name)))
        return parent + file if file else None

    members, homes = defaultdict(list), {}
    for parent, name in map(_parts, names):
        members[parent].append(name)
    is_any_found = any(file_in(*_parts(name)) for name in names)
    for parent in filter(_FOREIGN.match, members) if is_any_found else members:
        endings = (parent.split("/", start)[-1] for start in range(parent.count("/") + 1))
        homes[parent] = next((end for end in endings if any(file_in(end, name) for name in members[parent])), parent)
    return [file_in(homes.get(parent, parent), name) for parent, name in map(_parts, names)]


def _parts(path: str) -> tuple[str, str]:
    """Return a path's folder, with its final slash, and its file's name."""
    folder, slash, name = path.rpartition("/")
    return folder + slash, name


def _from_url(name: str) -> str:
    """Return the path in a percent-encoded name or a URL. Label Studio's for a local file has it after `?d=`."""
    if "%" not in name and "?" not in name:
        return name
    return image_name(unquote(re.sub(r"^.*\?d=(.*)", r"/\1", re.sub(r"(\.\w{3,4})\?.*", r"\1", name))))


def match_names(wanted: Collection[str], stored: Collection[str]) -> dict[str, str]:
    """Map each `wanted` name to the `stored` name that means the same image, where there is exactly one.

    If no name is spelled alike on both sides, two names match when one path ends with the other, suffixes aside.
    """
    if exact := {name: name for name in wanted if name in stored}:
        decoded = {name: _from_url(name) for name in wanted if name not in exact}
        return exact | {name: other for name, other in decoded.items() if other in stored and other not in exact}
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
    parts = _stem(_from_url(name)).split("/")
    return ["/".join([*parts[start:-1], _unpadded(parts[-1])]) for start in range(len(parts))]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def _unpadded(stem: str) -> str:
    """Return a number without zeros in front, or the `.0` that pandas may add. Any other text stays as it is."""
    return number[1] if (number := re.fullmatch(r"0*([0-9]+)(\.0)?", stem)) else stem
