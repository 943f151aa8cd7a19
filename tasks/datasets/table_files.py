"""Finding the tables in a dataset's folder, and the split that each one's name gives."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tasks.datasets.layout import entries
from tasks.datasets.records import SPLIT_NAMES
from tasks.errors import InputError, first_few

SUFFIXES = (".parquet", ".jsonl", ".csv", ".tsv", ".xlsx")  # of several kinds in one folder, the first is read

_DEPTH = 3
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})")


class TableFile(NamedTuple):
    """One of a dataset's tables, and the name of the split that all its rows are in, if it has one."""

    path: Path
    split: str | None = None


def find_tables(folder: Path) -> list[TableFile]:
    """Return the tables of a folder: a `metadata` file, the tables of each split, or the shards of one table.

    Raises:
        InputError: If there is no table, or it is unclear which are meant.
    """
    level = [folder]
    for _ in range(_DEPTH):
        found = [entry for parent in level for entry in entries(parent)]
        files = [Path(entry.path) for entry in found if entry.name.lower().endswith(SUFFIXES) and entry.is_file()]
        files = [file for file in files if not file.name.startswith("~$")]  # Excel's lock files
        if tables := _choose(folder, [file for file in files if file.stem.lower() == "metadata"] or files):
            return tables
        level = [Path(entry.path) for entry in found if entry.is_dir()]
    raise InputError(
        f"{folder}: this is a folder with no metadata.csv or metadata.jsonl, no Parquet shards, and no table for each "
        "split. Give the path of the labels table. If the folders' names are the labels, use `format: folders`."
    )


def split_named(path: str) -> str | None:
    """Return the word for a split that a relative path holds, such as `validation`, if it holds any."""
    return next((word for word in re.split(r"[^a-z]+", path.lower()) if word in SPLIT_NAMES), None)


def other_splits(table: Path) -> list[Path]:
    """Return the tables that are named like `table` but for another split, as `test.csv` is beside `train.csv`."""
    root = table.parent.parent if split_named(table.parent.name) else table.parent
    name = table.relative_to(root).as_posix()
    if (own := split_named(name)) is None:
        return []
    others = (root / name.replace(own, split, 1) for split in SPLIT_NAMES if split != own)
    return [other for other in others if other != table and other.is_file()]


def require_all_shards(tables: Sequence[TableFile]) -> None:
    """Raise an `InputError` if shards are named like `train-00001-of-00004`, and some of the series are missing."""
    series: dict[tuple[Path, int], int] = {}
    for table in tables:
        if shard := _SHARD.match(table.path.name):
            key = table.path.with_name(shard[1] or "-"), int(shard[3])
            series[key] = series.get(key, 0) + 1
    for (start, wanted), count in series.items():
        if count != wanted:
            raise InputError(f"{start}-*: there are {count:,} shards of the {wanted:,} that their names say. Get all.")


def merged_splits(tables: Sequence[TableFile]) -> list[str]:
    """Return a warning for each split that several differently named tables make up, such as `test` and `test_ood`."""
    names: dict[str, dict[str, None]] = {}
    for path, split in tables:
        if split:
            series = re.sub(r"[-_]?\d+(-of-\d+.*)?$", "", path.stem)
            names.setdefault(SPLIT_NAMES.get(split, split), {})[str(path.parent / series)] = None
    return [
        f"these tables all count as the split {split!r}. Move away any that should not:{first_few(list(own))}"
        for split, own in names.items()
        if len(own) > 1
    ]


def _choose(folder: Path, files: Sequence[Path]) -> list[TableFile]:
    """Return those of the `files`, which are equally deep in `folder`, that make up a dataset."""
    for suffix in SUFFIXES:
        kind = [file for file in files if file.suffix.lower() == suffix]
        tables = [TableFile(file, split_named(str(file.relative_to(folder)))) for file in kind]
        named = [table for table in tables if table.split]
        if tables := named or (
            tables if suffix == ".parquet" or all(f.stem.lower() == "metadata" for f in kind) else []
        ):
            homes = {path.parent.parent if split_named(path.parent.name) else path.parent for path, _ in tables}
            if len(homes) > 1:
                raise InputError(
                    f"{folder}: it holds several datasets. Give one as the path:{first_few(sorted(map(str, homes)))}"
                )
            return tables
    return []
