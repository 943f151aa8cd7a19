"""Turning the cells of a dataset's tables into records with one label each, and with named splits."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from tasks.account import Item, unused_rows
from tasks.datasets.image_paths import find_files
from tasks.datasets.label_checks import non_labels
from tasks.datasets.labels import NO_ATTR, SPLITS
from tasks.datasets.records import SPLIT_NAMES, Places, Records
from tasks.datasets.row_filter import plain_value
from tasks.datasets.several_labels import labels_in
from tasks.datasets.sheet import Sheet
from tasks.datasets.table_files import UNUSED, TableFile
from tasks.errors import InputError, first_few

# The class names of some columns, by heading. Each cell of such a column is an index into them.
ClassNames = Mapping[str, Sequence[str]]


def records_of(
    origin: Path,
    tables: Sequence[TableFile],
    sheets: Sequence[Sheet],
    *,
    images: Path | None,
    classes: ClassNames,
    meanings: Mapping[str, str],
    warnings: list[str],
) -> Records:
    """Return the records of all the tables. In a folder of tables, places and image paths start at that folder.

    `images` and `meanings` are the keys `images` and `splits`. What the user should know is added to `warnings`.
    """
    names = ["" if table.path == origin else table.path.relative_to(origin).as_posix() for table in tables]

    def cells(sheet: Sheet, role: str) -> list[str]:
        if role not in sheet.places:
            return [""] * len(sheet.numbers)
        column, known = sheet.columns[sheet.places[role]], classes.get(sheet.header[sheet.places[role]])
        named = {"-1": ""} | {str(number): name for number, name in enumerate(known or ())}
        return [named.get(cell, cell) for cell in column] if known else column

    def paths(name: str, table: TableFile, sheet: Sheet) -> list[str]:
        home, listed = "" if images else posixpath.dirname(name), cells(sheet, "image")
        if name and table.split:
            home = _folder_of_images(images or origin, home, table, listed)
        return [image and posixpath.join(home, image) for image in listed] if home else listed

    def splits(table: TableFile, sheet: Sheet) -> list[str]:
        stated = cells(sheet, "split")
        meant = {cell: {**SPLIT_NAMES, **meanings}.get(plain_value(cell), cell) for cell in set(stated)}
        if table.split:
            meant = {cell: split if split in (*SPLITS, UNUSED) else table.split for cell, split in meant.items()}
            if set(meant.values()) - {table.split, UNUSED}:
                warnings.append(
                    f"{table.path}: some rows name another split than the file's name does. The rows are followed."
                )
        return [meant[cell] for cell in stated]

    def joined(role: str) -> list[str]:
        return list(chain.from_iterable(cells(sheet, role) for sheet in sheets))

    has_split = any(table.split or "split" in sheet.places for table, sheet in zip(tables, sheets, strict=True))
    return Records(
        Places.of(
            [(f"{name}, {s.unit}" if name else s.unit, s.numbers) for name, s in zip(names, sheets, strict=True)]
        ),
        list(chain.from_iterable(map(paths, names, tables, sheets))),
        joined("attr"),
        joined("obj"),
        list(chain.from_iterable(map(splits, tables, sheets))) if has_split else None,
        joined("group") if "group" in sheets[0].places else None,
    )


def with_single_labels(origin: Path, records: Records) -> Records:
    """Return the records with each list of one label replaced by that label.

    Raises:
        InputError: If a cell holds several labels.
    """
    columns = [(cells, labels_in(set(cells))) for cells in (records.attrs, records.objs)]
    if all(labels == [cell] for _, found in columns for cell, labels in found.items()):
        return records
    rows = ((row, cells[row], found) for row in range(len(records)) for cells, found in columns)
    if several := [f"{records.places[row]}: {cell!r}" for row, cell, found in rows if len(found[cell]) > 1]:
        raise InputError(
            f"{origin}: an image has one attribute and one object, but these cells hold several labels. Keep one "
            f"in each; or, if each cell is meant as one label, set `compound_labels: true`:{first_few(several)}"
        )
    attrs, objs = (["".join(found[cell]) for cell in cells] for cells, found in columns)
    return replace(records, attrs=attrs, objs=objs)


def require_named_splits(origin: Path, records: Records) -> None:
    """Raise an `InputError` if some splits are still numbers or yes-or-no values, which could stand for any split."""
    values = set(map(plain_value, set(records.splits or ())))
    if codes := sorted(v for v in values if v.lstrip("-").isdecimal() or v in ("true", "false", "yes", "no"))[:10]:
        sides = SPLITS if len(codes) == len(SPLITS) else ("train", "test")
        example = ", ".join(f"{code}: {side}" for code, side in zip(codes, sides, strict=False))
        raise InputError(
            f"{origin}: it is unclear which splits {', '.join(codes)} stand for. Say so in the sweep file, in the "
            f"form `splits: {{{example}}}`, or add `resplit: true`."
        )


def without_unused(records: Records, account: list[Item]) -> Records:
    """Return the records without those whose split means `unused`."""
    if not records.splits:
        return records
    account += unused_rows(records.splits.count(UNUSED), "`splits` leaves them out")
    return records.where(np.array([split != UNUSED for split in records.splits], bool))


def labelled_only(
    origin: Path, records: Records, account: list[Item], warnings: list[str], *, skip: bool, as_written: bool
) -> Records:
    """Return the records without those that lack a label.

    A test split that has no labels at all is a hidden one. It is left out, and `val` takes its place. A training row
    that lacks only its attribute is kept, unless `skip` is set.

    Raises:
        InputError: If another row lacks a label, unless `skip` is set.
    """
    lacks = {}
    for role, cells in (("attr", records.attrs), ("obj", records.objs)):
        none = {""} if as_written else non_labels(set(cells))
        lacks[role] = np.array([cell in none for cell in cells], bool)
    if not skip and lacks["attr"].any():
        is_excused = lacks["attr"] & np.array(list(map(records.is_for_training, range(len(records)))))
        records = replace(records, attrs=np.where(is_excused, NO_ATTR, np.array(records.attrs, object)).tolist())
        lacks["attr"] &= ~is_excused
    if not (unlabelled := lacks["attr"] | lacks["obj"]).any():
        return records
    hidden = np.array([split == "test" for split in records.splits or [""] * len(records)], bool)
    hidden &= unlabelled[hidden].all() and not hidden.all()
    if not skip and len(others := np.flatnonzero(unlabelled & ~hidden).tolist()):

        def flaw(row: int) -> str:
            role, cell = ("attr", records.attrs[row]) if lacks["attr"][row] else ("obj", records.objs[row])
            return f"{records.places[row]}: no {role}" + (f", as {cell!r} stands for a missing value" if cell else "")

        raise InputError(
            f"{origin}: every row needs both labels. Fill these in, or set `skip_unlabelled: true` to leave them out. "
            f"If such a value is a real label, set `labels_as_written: true`:{first_few(list(map(flaw, others)))}"
        )
    account += unused_rows(int(hidden.sum()), "the test split has no labels")
    account += unused_rows(int((unlabelled & ~hidden).sum()), "`skip_unlabelled` leaves them out")
    records = records.where(~unlabelled)
    if hidden.any() and records.splits and "val" in records.splits:
        warnings.append(f"{origin}: its test split has no labels, so results are of `val`, and nothing is tuned.")
        return replace(records, splits=["test" if split == "val" else split for split in records.splits])
    return records


def _folder_of_images(root: Path, home: str, table: TableFile, listed: Sequence[str]) -> str:
    """Return the folder under `root` in which a split's table has its images: `home`, or one named after the table.

    Raises:
        InputError: If both folders have files of the listed names.
    """
    sample = [image for image in listed[:50] if image]

    def has_images(folder: str) -> bool:
        return any((root / path).is_file() for path in find_files(root, [posixpath.join(folder, n) for n in sample]))

    table_path = posixpath.join(home, table.name)
    if (
        not sample
        or "/" in sample[0].replace("\\", "/")
        or not (root / table_path).is_dir()
        or not has_images(table_path)
    ):
        return home
    if has_images(home):
        raise InputError(
            f"{table.path}: both {root / home} and {root / table_path} have its images. Put the folder into its paths."
        )
    return table_path
