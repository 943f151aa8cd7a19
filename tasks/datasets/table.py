"""The `table` format: one or more tables with a row for each image."""

import codecs
import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from tasks.datasets.image_paths import find_files
from tasks.datasets.labels import SPLITS
from tasks.datasets.manifest import Manifest
from tasks.datasets.records import SPLIT_CODES, SPLIT_NAMES, Record, build_manifest
from tasks.datasets.row_filter import Where, keep_rows, plain_value
from tasks.datasets.several_labels import labels_in
from tasks.datasets.shards import Shards, holds_images, unpacked_path
from tasks.datasets.sheet import Sheet, SheetReader
from tasks.datasets.spec import DatasetSpec
from tasks.datasets.table_files import TableFile, find_tables, merged_splits, other_splits, require_all_shards
from tasks.errors import InputError, first_few, nearest
from tasks.spec import Spec, SweepPath, one_of
from tasks.textfile import require_file

_HEADINGS = {
    "image": (
        "imagepath",
        "imagefile",
        "imagename",
        "images",
        "img",
        "imgpath",
        "path",
        "filepath",
        "file",
        "filename",
    ),
    "attr": ("attribute", "attributes", "attrs"),
    "obj": ("object", "objects", "objs"),
    "split": ("set", "splits", "subset", "partition"),
}


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError(f"unknown encoding {name!r}. Try utf-8, cp1252 or shift_jis") from None
    return codecs.lookup(name).name


class Headings(Spec):
    """The headings of the table's columns, for those columns that do not have one of the usual headings.

    `group` has no usual heading. It names a column of patients, products or the like, each of which stays on one side.
    """

    image: str | None = None
    attr: str | None = None
    obj: str | None = None
    split: str | None = None
    group: str | None = None


class TablesSpec(DatasetSpec):
    """The base of the formats whose labels are in tables.

    Attributes:
        images: The folder that image paths are relative to. By default, it is the folder of their table.
        columns: The headings of the columns.
        encoding: The encoding of a text file, if it cannot be detected.
        sheet: The worksheet of an Excel file, if several have the columns.
        where: For some columns, the values of the rows to keep.
        splits: The split that each of the dataset's own codes or names stands for.
        compound_labels: Whether a cell that seems to list several labels is taken as one label.
    """

    images: SweepPath | None = None
    columns: Headings = Headings()
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    sheet: str | None = None
    where: Where = {}  # noqa: RUF012 - pydantic copies it
    splits: dict[Annotated[str, BeforeValidator(str)], Annotated[str, one_of(SPLITS, SPLIT_NAMES)]] = {}  # noqa: RUF012
    compound_labels: bool = False

    def read_tables(self, origin: Path, tables: Sequence[TableFile]) -> Manifest:
        """Return the manifest of some tables. `origin` is the one table, or the folder that holds them all."""
        if len({table.split for table in tables}) == 1:  # the Hub calls a dataset with no split `train`
            tables = [TableFile(table.path) for table in tables]
        given = self.columns.model_dump(exclude_none=True)
        wanted = _HEADINGS | ({"group": ()} if self.columns.group else {})
        sheets = [
            SheetReader(table.path, wanted, given, ["split"], self.encoding, self.sheet).read() for table in tables
        ]
        sheets = keep_rows(sheets, self.where, origin)
        parts = [self._records(origin, table, sheet) for table, sheet in zip(tables, sheets, strict=True)]
        records = [record for part in parts for record in part]
        column = sheets[0].header[sheets[0].places["image"]]
        shards, paths = None, None
        if holds_images(tables[0].path, column):
            shards = Shards([table.path for table in tables], column)
            records, paths = _packed(origin, tables, parts)
        root = origin if origin.is_dir() else origin.parent
        records = self._with_splits(origin, self._single_labels(origin, records), from_folders=origin.is_dir())
        if records and records[0].split is None:
            self._refuse_unrecognised_split(tables[0].path, sheets[0])
        warnings = [warning for sheet in sheets for warning in sheet.warnings]
        if not self.resplit:
            warnings += merged_splits(tables)
            warnings += [
                f"{table.path}: some rows name another split than the file's name does. The rows are followed."
                for table, part in zip(tables, parts, strict=True)
                if any(_contradicts(record.split, table) for record in part)
            ]
        manifest = build_manifest(origin, records, self.images or root, warnings)
        return replace(manifest, paths=paths or find_files(self.images or root, manifest.images), packed=shards)

    def _records(self, origin: Path, table: TableFile, sheet: Sheet) -> list[Record]:
        """Return a table's records. In a folder of tables, places and image paths start at that folder."""
        name = "" if table.path == origin else table.path.relative_to(origin).as_posix()
        home = "" if self.images else posixpath.dirname(name)
        records = []
        for place, row in sheet.rows:
            record = Record(f"{name}, {place}" if name else place, **{key: row[at] for key, at in sheet.places.items()})
            image = record.image and posixpath.join(home, record.image)
            split = record.split if _contradicts(record.split, table) else table.split or record.split
            records.append(record._replace(image=image, split=split) if name else record)
        return records

    def _single_labels(self, origin: Path, records: list[Record]) -> list[Record]:
        """Return the records with each list of one label replaced by that label.

        Raises:
            InputError: If a cell holds several labels.
        """
        if self.compound_labels:
            return records
        attrs, objs = labels_in({record.attr for record in records}), labels_in({record.obj for record in records})
        if all(labels == [cell] for found in (attrs, objs) for cell, labels in found.items()):
            return records
        cells = ((r.place, cell, found[cell]) for r in records for cell, found in ((r.attr, attrs), (r.obj, objs)))
        if several := [f"{place}: {cell!r}" for place, cell, labels in cells if len(labels) > 1]:
            raise InputError(
                f"{origin}: an image has one attribute and one object, but these cells hold several labels. Keep one "
                f"in each; or, if each cell is meant as one label, set `compound_labels: true`:{first_few(several)}"
            )
        return [r._replace(attr="".join(attrs[r.attr]), obj="".join(objs[r.obj])) for r in records]

    def _with_splits(self, origin: Path, records: list[Record], *, from_folders: bool) -> list[Record]:
        """Return the records with their splits named, or with none if `resplit` sets them aside.

        With `from_folders`, records that have no split take it from the folders `train`, `test` and so on.

        Raises:
            InputError: If the splits are numbers whose meaning is unclear.
        """
        if self.resplit:
            return [record._replace(split=None) for record in records]
        if all(record.split is None for record in records):
            folders = [_split_folder(record.image) for record in records] if from_folders else [None]
            if not all(folders) or len(set(folders)) == 1:
                return records
            records = [record._replace(split=folder) for record, folder in zip(records, folders, strict=True)]
        cells = {record.split: plain_value(record.split or "") for record in records}
        own = {plain_value(code): split for code, split in self.splits.items()}
        numbers = {value for value in cells.values() if value.lstrip("-").isdecimal() and value not in own}
        if numbers and (own or numbers not in ({"0", "1", "2"}, {"0", "2"})):
            raise InputError(
                f"{origin}: it is unclear which splits the numbers {', '.join(sorted(numbers)[:10])} stand for. Say so "
                "in the sweep file, as in `splits: {0: train, 1: test}`, or add `resplit: true`."
            )
        names = {cell: (SPLIT_CODES | own).get(value, cell or "") for cell, value in cells.items()}
        return [r if names[r.split] == r.split else r._replace(split=names[r.split]) for r in records]

    def _refuse_unrecognised_split(self, path: Path, sheet: Sheet) -> None:
        """Raise an `InputError` if a column looks like a split but has a heading that is not recognised.

        A generated split would otherwise replace the user's split. Setting `seed` or `resplit` asks for a generated
        split, and so skips this check.
        """
        if self.resplit or "seed" in self.model_fields_set:
            return
        for place, heading in enumerate(sheet.header):
            values = [row[place].lower() for _, row in sheet.rows]
            named_like_split = nearest("split", [heading.lower()]) or {"train", "test", "fold"} & set(
                re.split(r"[\W_]", heading.lower())
            )
            if place not in sheet.places.values() and (
                named_like_split or 2 * sum(v in SPLIT_NAMES for v in values) > len(values)
            ):
                raise InputError(
                    f"{path}: there is no column 'split', but {heading!r} looks like one. Name it in the sweep "
                    f"file with `columns: {{split: {heading}}}`, or set `seed: 0` to have the images split anew."
                )


class TableSpec(TablesSpec):
    """A dataset whose labels are in the table at `path`, or in the tables of that folder."""

    path: SweepPath

    def read(self) -> Manifest:
        if os.path.isdir(self.path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
            require_all_shards(tables := find_tables(self.path))
            return self.read_tables(self.path, tables)
        require_file(self.path, "the labels table")
        manifest = self.read_tables(self.path, [TableFile(self.path)])
        if manifest.labels.has_split or not (others := other_splits(self.path)):
            return manifest
        warning = (
            f"{self.path}: this is the table of only one split, and {others[0]} is not read. To use the published "
            f"split, give the folder {os.path.commonpath([self.path, others[0]])} as the path."
        )
        return replace(manifest, warnings=[*manifest.warnings, warning])


def _contradicts(split: str | None, table: TableFile) -> bool:
    """Return whether a row names one split, and the name of its file another."""
    if not table.split:
        return False
    own, of_file = (SPLIT_NAMES.get(plain_value(name or "")) for name in (split, table.split))
    return bool(own and of_file and own != of_file)


def _split_folder(image: str) -> str | None:
    """Return the first folder in an image's path that is named after a split, if there is one."""
    return next((folder for folder in image.lower().split("/")[:-1] if folder in SPLIT_NAMES), None)


def _packed(origin: Path, tables: Sequence[TableFile], parts: Sequence[list[Record]]) -> tuple[list[Record], list[str]]:
    """Name the images that lie inside the tables, and return their records with the paths that they are unpacked to.

    An image keeps the name that its shard gives it, if those names are all there and differ. Otherwise each is named
    after its shard and its row.
    """
    placed = [(shard, int(r.place.rpartition(" ")[2]), r) for shard, part in enumerate(parts) for r in part]
    names = [posixpath.basename(record.image) for _, _, record in placed]
    if not all(names) or len(set(names)) < len(names):
        root = origin if origin.is_dir() else origin.parent
        stems = [table.path.relative_to(root).with_suffix("").as_posix() for table in tables]
        names = [f"{stems[shard]}/{row}" for shard, row, _ in placed]
    records = [record._replace(image=name) for (_, _, record), name in zip(placed, names, strict=True)]
    return records, [unpacked_path(shard, row) for shard, row, _ in placed]
