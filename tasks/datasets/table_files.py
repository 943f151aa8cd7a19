"""Finding the tables in a dataset's folder, and the split that each one's name gives."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tasks.datasets.published import entries
from tasks.datasets.records import SPLIT_NAMES
from tasks.errors import InputError, first_few

SUFFIXES = (".parquet", ".jsonl", ".csv", ".tsv", ".xlsx")  # of several kinds in one folder, the first is read
UNUSED = "unused"  # in the key `splits`, the meaning of a table or a code that is to be left out

_DEPTH = 3
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})")
_TABLE_SPLITS = SPLIT_NAMES | {"trainval": "train", "eval": "test", "evaluation": "test"}
_FILLERS = {"set", "split", "data", "metadata", "labels", "annotations"}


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

    @property
    def is_plainly_named(self) -> bool:
        """Whether its name is that of a split, with at most such words as `labels` beside it."""
        return len(set(re.findall(r"[a-z]+", self.name)) - _FILLERS) == 1

    def siblings(self) -> list[Path]:
        """Return the tables that are named like this one but for another split, as `test.csv` is like `train.csv`."""
        name = self.path.relative_to(root := _root_of(self.path)).as_posix()
        words = [word for word in re.split(r"[^a-z]+", name) if word in _TABLE_SPLITS]
        others = (root / name.replace(word, split, 1) for word in words[:1] for split in _TABLE_SPLITS)
        return [other for other in others if other != self.path and other.is_file()]


def table_at(path: Path, folder: Path) -> TableFile:
    """Return a table in `folder`, with the name and the split that its path gives."""
    parts = path.relative_to(folder).with_suffix("").parts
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
    return name.lower().endswith(SUFFIXES) and not name.startswith("~$")


def split_named(name: str) -> str | None:
    """Return the split that the name of a file or a folder stands for, or None if it names none, or both sides."""
    splits = {_TABLE_SPLITS[word] for word in re.split(r"[^a-z]+", name.lower()) if word in _TABLE_SPLITS}
    if splits == {"train", "val"}:
        return "train"
    return splits.pop() if len(splits) == 1 else None


def lone_table(path: Path) -> TableFile:
    """Return a table that is given by itself, with the split that its name or its folder's name gives."""
    return table_at(path, _root_of(path))


def _root_of(table: Path) -> Path:
    return table.parent.parent if table.parent.name.lower() in _TABLE_SPLITS else table.parent


def require_all_shards(tables: Sequence[TableFile]) -> None:
    """Raise an `InputError` unless shards that are named like `train-00001-of-00004` are each there exactly once."""
    series: dict[Path, dict[tuple[int, int], list[str]]] = {}
    for path, *_ in tables:
        if shard := _SHARD.match(path.name):
            places = series.setdefault(path.with_name(shard[1] or "-"), {})
            places.setdefault((int(shard[3]), int(shard[2])), []).append(path.name)
    for start, places in series.items():
        (wanted, *other_totals), names = {total for total, _ in places}, sorted(sum(places.values(), []))  # noqa: RUF017
        if twice := names if other_totals else next((rivals for rivals in places.values() if len(rivals) > 1), None):
            raise InputError(f"{start}-*: these shards are of different uploads. Remove the stale:{first_few(twice)}")
        if len(places) != wanted:
            raise InputError(
                f"{start}-*: there are {len(places):,} shards of the {wanted:,} that their names say. Get all."
            )


def _choose(folder: Path, files: Sequence[TableFile]) -> list[TableFile]:
    """Return those of the `files`, which are equally deep in `folder`, that make up a dataset."""
    for suffix in SUFFIXES:
        kind = [file for file in files if file.path.suffix.lower() == suffix]
        is_whole = suffix == ".parquet" or all(file.path.stem.lower() == "metadata" for file in kind)
        if tables := [table for table in kind if table.split] or (kind if is_whole else []):
            homes = {path.parent.parent if split_named(path.parent.name) else path.parent for path, *_ in tables}
            if len(homes) > 1:
                raise InputError(
                    f"{folder}: it holds several datasets. Give one as the path:{first_few(sorted(map(str, homes)))}"
                )
            return tables
    return []
