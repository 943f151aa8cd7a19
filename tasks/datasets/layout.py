"""Finding a benchmark's files wherever its download or a common preparation script put them. No file is moved."""

import os
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatch
from functools import cache
from itertools import product
from pathlib import Path

from tasks.datasets.published import BENCHMARKS, named_by
from tasks.errors import InputError, MissingInputError, first_few, nearest

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".7z")
_IMAGE_FOLDERS = ("images", "_images", "img_align_celeba", "ut-zap50k-images")


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """Return a folder's entries sorted by name, or an empty list if the folder does not exist.

    Hidden entries, such as those that archivers and desktops leave behind, are skipped.
    """
    try:
        with os.scandir(folder) as found:
            return sorted((e for e in found if not e.name.startswith((".", "__MACOSX"))), key=lambda entry: entry.name)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"{folder}: cannot read this folder ({error.strerror}).") from None


def walk(folder: Path, above: tuple[Path, ...] = (), *, strict: bool = True) -> Iterator[tuple[str, ...]]:
    """Yield the relative path of each file under a folder, as a tuple of its parts.

    Symbolic links are followed unless they form a cycle. A subfolder that cannot be read is an error if `strict`, and
    is otherwise yielded like a file.
    """
    above = (*above, folder.resolve())
    for entry in entries(folder):
        if not entry.is_dir() or not (strict or os.access(entry, os.R_OK | os.X_OK)):
            if entry.name.lower() not in ("thumbs.db", "desktop.ini"):
                yield (entry.name,)
        elif Path(entry.path).resolve() not in above:
            yield from ((entry.name, *parts) for parts in walk(Path(entry.path), above, strict=strict))


def find_root(path: Path) -> Path:
    """Return the dataset folder that `path` refers to.

    This is `path` itself if it is a folder, and its parent if it is a file. If `path` does not exist but is named after
    a benchmark, a sibling folder with another of that benchmark's names is used.

    Raises:
        InputError: If no folder is found, or `path` is an archive.
    """
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        return path
    if os.path.exists(path):  # noqa: PTH110
        if path.name.lower().endswith(_ARCHIVES):
            raise InputError(
                f"{path}: this is an archive. Unpack it, as `orch data get --archive` does, and give the folder."
            )
        return path.parent
    siblings = {entry.name.lower(): entry for entry in entries(path.parent) if entry.is_dir()}
    for name in BENCHMARKS[benchmark].folders if (benchmark := named_by(path)) else ():
        if name in siblings:
            return Path(siblings[name].path)
    advice = f"Run `orch data get {benchmark}`, or correct" if benchmark else "Correct"
    guess = nearest(path.name, [entry.name for entry in siblings.values()])
    raise MissingInputError(f"{path}: no such folder. {guess}{advice} the dataset's path.")


def search(root: Path, pattern: str, *, depth: int = 2) -> list[Path]:
    """Return the shallowest entries under `root` whose lower-cased names match the glob `pattern`.

    The search descends at most `depth` levels of subfolders, and does not enter folders of images.
    """
    level = [root]
    for _ in range(depth + 1):
        found = [entry for folder in level for entry in entries(folder)]
        if matches := [Path(entry.path) for entry in found if fnmatch(entry.name.lower(), pattern)]:
            return matches
        level = [Path(entry.path) for entry in found if entry.name not in _IMAGE_FOLDERS and entry.is_dir()]
    return []


def one_file(root: Path, *patterns: str, depth: int = 2) -> Path | None:
    """Return the file under `root` that matches the first pattern to match any, or raise an `InputError` on several."""
    files = next(filter(None, (search(root, pattern, depth=depth) for pattern in patterns)), [])
    if len(files) > 1:
        raise InputError(f"{root}: it holds several splits. Give one as the path:{first_few(list(map(str, files)))}")
    return files[0] if files else None


def locate_images(root: Path, folders: Iterable[Path], spellings: Sequence[Sequence[str | None]]) -> list[str]:
    """Return each image's path under `root`: that of its first name to be found in the first of some `folders`.

    Each of the `spellings` has a name, or None, for every image. An image that is found nowhere gets the path that it
    would have where most others were found.
    """

    @cache
    def listing(folder: str) -> frozenset[str]:
        try:
            return frozenset(os.listdir(root / folder))  # noqa: PTH208
        except (OSError, ValueError):
            return frozenset()

    found, layouts = dict[int, str](), []
    for start, names in product((os.path.relpath(folder, root) for folder in folders), spellings):
        paths = (
            (row, f"{start}/{name}".rpartition("/")) for row, name in enumerate(names) if name and row not in found
        )
        new = {row: f"{folder}/{file}" for row, (folder, _, file) in paths if file in listing(folder)}
        layouts.append((len(new), start, names))
        found |= new
    _, start, names = max(layouts, key=lambda layout: layout[0])
    return [found.get(row) or f"{start}/{name or spellings[0][row]}" for row, name in enumerate(names)]
