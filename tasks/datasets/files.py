"""Finding a dataset's files: its folder, its tables with the splits that their names give, and its images."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatch
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tasks.datasets.labels import SPLIT_NAMES, image_name
from tasks.datasets.published import BENCHMARKS, named_by
from tasks.errors import InputError, MissingInputError, first_few, nearest
from tasks.images.decoding import SUFFIXES

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".7z")
_IMAGE_FOLDERS = ("images", "_images", "img_align_celeba", "ut-zap50k-images")
_FOREIGN = re.compile(r"/|\.\./|~|\w+:/")  # how a path starts that leads out of the folder of images
TABLE_SUFFIXES = (".parquet", ".jsonl", ".csv", ".tsv", ".xlsx")  # of several in one folder, the first is read
UNUSED = "unused"  # in the key `splits`, the meaning of a table or a code that is to be left out

_DEPTH = 3
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})")
_TABLE_SPLITS = SPLIT_NAMES | {"trainval": "train", "eval": "test", "evaluation": "test"}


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
    listing = cache(lambda folder: frozenset(_file_names(root / folder)))
    found, layouts = dict[int, str](), []
    for start, names in product((os.path.relpath(folder, root) for folder in folders), spellings):
        paths = {row: f"{start}/{name}" for row, name in enumerate(names) if name and row not in found}
        new = {row: path for row, path in paths.items() if _parts(path)[1] in listing(_parts(path)[0])}
        layouts.append((len(new), start, names))
        found |= new
    _, start, names = max(layouts, key=lambda layout: layout[0])
    return [found.get(row) or f"{start}/{name or spellings[0][row]}" for row, name in enumerate(names)]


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
        files, found = _file_names(folder / parent), dict[str, str | None]()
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


def _file_names(folder: Path) -> list[str]:
    """Return the names in a folder, or none if it cannot be read."""
    try:
        return os.listdir(folder)  # noqa: PTH208
    except (OSError, ValueError):
        return []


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


class TableFile(NamedTuple):
    """One of a dataset's tables.

    Attributes:
        path: The file.
        name: What the key `splits` calls it. The shards of one table have the same name.
        split: The split that all its rows are in, if that is known.
    """

    path: Path
    name: str
    split: str | None = None

    def siblings(self) -> list[Path]:
        """Return the tables that are named like this one but for another split, as `test.csv` is like `train.csv`."""
        name = self.path.relative_to(root := _root_of(self.path)).as_posix()
        words = [word for word in re.split(r"[^a-z]+", name) if word in _TABLE_SPLITS]
        others = (root / name.replace(word, split, 1) for word in words[:1] for split in _TABLE_SPLITS)
        return [other for other in others if other != self.path and other.is_file()]


def table_at(path: Path, folder: Path | None = None) -> TableFile:
    """Return a table in `folder`, or one that is given by itself, with the name and the split that its path gives."""
    parts = path.relative_to(folder or _root_of(path)).with_suffix("").parts
    named = next((part for part in parts if split_named(part)), None)
    stem = parts[-2] if parts[-1].lower() == "metadata" and len(parts) > 1 else parts[-1]
    name = re.sub(r"(?<=.)[-_]?\d+(-of-\d+.*)?$", "", named or stem)
    return TableFile(path, name.lower(), split_named(named or ""))


def find_tables(folder: Path) -> tuple[list[TableFile], list[TableFile]]:
    """Return a folder's own tables, and the other tables that lie no deeper.

    Its own are a `metadata` file, the tables of each split, or the shards of one table.

    Raises:
        InputError: If there is no table, or it is unclear which are meant.
    """
    level, passed = [folder], list[TableFile]()
    for _ in range(_DEPTH):
        found = [entry for parent in level for entry in entries(parent)]
        files = [table_at(Path(entry.path), folder) for entry in found if is_table(entry.name) and entry.is_file()]
        passed += files
        if tables := _choose(folder, [file for file in files if file.path.stem.lower() == "metadata"] or files):
            return tables, [table for table in passed if table not in tables]
        level = [Path(entry.path) for entry in found if entry.is_dir()]
    raise InputError(
        f"{folder}: this is a folder with no metadata.csv or metadata.jsonl, no Parquet shards, and no table for each "
        "split. Give the path of the labels table. If the folders' names are the labels, use `format: folders`."
    )


def is_table(name: str) -> bool:
    """Return whether a file's name is that of a table, and not that of Excel's lock on one."""
    return name.lower().endswith(TABLE_SUFFIXES) and not name.startswith("~$")


def split_named(name: str) -> str | None:
    """Return the split that the name of a file or a folder stands for, or None if it names none, or both sides."""
    splits = {_TABLE_SPLITS[word] for word in re.split(r"[^a-z]+", name.lower()) if word in _TABLE_SPLITS}
    if splits == {"train", "val"}:
        return "train"
    return splits.pop() if len(splits) == 1 else None


def _root_of(table: Path) -> Path:
    return table.parent.parent if table.parent.name.lower() in _TABLE_SPLITS else table.parent


def require_all_shards(tables: Sequence[TableFile]) -> None:
    """Raise an `InputError` unless shards that are named like `train-00001-of-00004` are each there exactly once."""
    series: defaultdict[Path, list[re.Match[str]]] = defaultdict(list)
    for path, *_ in tables:
        if shard := _SHARD.match(path.name):
            series[path.with_name(shard[1] or "-")].append(shard)
    for start, shards in series.items():
        numbers, (wanted, *other_totals) = Counter(shard[2] for shard in shards), {int(shard[3]) for shard in shards}
        if twice := sorted(shard.string for shard in shards if other_totals or numbers[shard[2]] > 1):
            raise InputError(f"{start}-*: these shards are of different uploads. Remove the stale:{first_few(twice)}")
        if (count := len(shards)) != wanted:
            raise InputError(f"{start}-*: there are {count:,} shards of the {wanted:,} that their names say. Get all.")


def _choose(folder: Path, files: Sequence[TableFile]) -> list[TableFile]:
    """Return those of the `files`, which are equally deep in `folder`, that make up a dataset."""
    for suffix in TABLE_SUFFIXES:
        kind = [file for file in files if file.path.suffix.lower() == suffix]
        is_whole = suffix == ".parquet" or all(file.path.stem.lower() == "metadata" for file in kind)
        if tables := [table for table in kind if table.split] or (kind if is_whole else []):
            homes = {path.parent.parent if split_named(path.parent.name) else path.parent for path, *_ in tables}
            if len(homes) > 1:
                paths = first_few(sorted(map(str, homes)))
                raise InputError(f"{folder}: it holds several datasets. Give one as the path:{paths}")
            return tables
    return []
