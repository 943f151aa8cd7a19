"""The `table` format: one or more tables with a row for each image."""

import codecs
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, model_validator

from tasks.account import Item, Use, settle, unused_rows
from tasks.datasets.image_paths import find_files
from tasks.datasets.labels import SPLITS
from tasks.datasets.manifest import Manifest
from tasks.datasets.records import SPLIT_NAMES, Places, Records, build_manifest
from tasks.datasets.row_filter import Where, column_place, keep_rows, plain_value
from tasks.datasets.shards import Shards, holds_images, unpacked_path
from tasks.datasets.sheet import Sheet, SheetReader
from tasks.datasets.spec import DatasetSpec
from tasks.datasets.split_columns import split_advice
from tasks.datasets.table_files import (
    UNUSED,
    TableFile,
    find_tables,
    how_to_place,
    lone_table,
    other_splits,
    require_all_shards,
    rival_tables,
)
from tasks.datasets.table_records import (
    ClassNames,
    labelled_only,
    records_of,
    require_named_splits,
    with_single_labels,
    without_unused,
)
from tasks.errors import InputError, suggest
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
_GROUP_HEADING = re.compile(r"groups?|group[ _-]?id", re.IGNORECASE)

_Code = Annotated[str, BeforeValidator(lambda code: plain_value(str(code)))]


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError(f"unknown encoding {name!r}. Try utf-8, cp1252 or shift_jis") from None
    return codecs.lookup(name).name


class Headings(Spec):
    """The headings of the table's columns, for those columns that do not have one of the usual headings.

    `group` has no usual heading. It names a column of patients, products or the like, each of which stays on one side.
    It is empty if the user says that the table has no such column.
    """

    image: str | None = None
    attr: str | None = None
    obj: str | None = None
    split: str | None = None
    group: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _keep_null_group(cls, given: Any) -> Any:
        """Tell `group: null` from a missing key, which it would otherwise be taken for."""
        return given | {"group": ""} if isinstance(given, dict) and given.get("group", "") is None else given


class TablesSpec(DatasetSpec):
    """The base of the formats whose labels are in tables.

    Attributes:
        images: The folder that image paths are relative to. By default, it is the folder of their table.
        columns: The headings of the columns.
        encoding: The encoding of a text file, if it cannot be detected.
        sheet: The worksheet of an Excel file, if several have the columns.
        where: For some columns, the values of the rows to keep.
        splits: The split that each of the dataset's own codes, names or tables stands for, or `unused`.
        skip_unlabelled: Whether rows that lack a label are left out.
        compound_labels: Whether a cell that seems to list several labels is taken as one label.
    """

    images: SweepPath | None = None
    columns: Headings = Headings()
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    sheet: str | None = None
    where: Where = {}  # noqa: RUF012 - pydantic copies it
    splits: dict[_Code, Annotated[str, one_of((*SPLITS, UNUSED), SPLIT_NAMES)]] = {}  # noqa: RUF012
    skip_unlabelled: bool = False
    compound_labels: bool = False

    def read_lone_table(self, path: Path) -> Manifest:
        """Return the manifest of a table that is given by itself."""
        manifest = self.read_tables(path, [lone_table(path)])
        if manifest.labels.has_split or not (others := other_splits(path)):
            return manifest
        if self.resplit or self.split_keys() or self.train_from:
            left = [Item("table", other.name, Use.UNUSED, "`path` names another") for other in others]
            return replace(manifest, account=[*manifest.account, *left])
        raise InputError(
            f"{path}: this is the table of only one split, and {others[0]} is not read. To use the published split, "
            f"give the folder {os.path.commonpath([path, others[0]])} as the path. Or add `resplit: true`."
        )

    def read_tables(
        self,
        origin: Path,
        chosen: Sequence[TableFile],
        others: Sequence[TableFile] = (),
        classes: ClassNames = {},  # noqa: B006
    ) -> Manifest:
        """Return the manifest of a dataset's tables.

        Args:
            origin: The one table, or the folder that holds them all.
            chosen: The tables that make up the dataset.
            others: Further tables that lie beside those. The key `splits` may say what they are.
            classes: The names of the classes of columns that hold numbers.
        """
        root, account = origin if origin.is_dir() else origin.parent, list[Item]()
        tables = self._choose(root, chosen, others, account)
        require_all_shards(tables)
        is_test = {table.split for table in tables} == {"test"}
        if len({table.split for table in tables}) == 1:  # the Hub calls a dataset with no split `train`
            tables = [table._replace(split=None) for table in tables]
        whole = self._sheets(tables)
        sheets = keep_rows(whole, self.where, origin)
        account += unused_rows(sum(len(s.numbers) for s in whole) - sum(len(s.numbers) for s in sheets), "see `where`")
        warnings = [warning for sheet in sheets for warning in sheet.warnings]
        about_splits = [] if self.resplit else warnings  # a split that is set aside needs no warning
        records = records_of(
            origin, tables, sheets, images=self.images, classes=classes, meanings=self.splits, warnings=about_splits
        )
        if records.splits is None and origin.is_dir():
            records = _split_by_folders(records)
        account += self._idle_keys([*chosen, *others], whole)
        account += self._columns(origin, sheets, has_split=records.splits is not None)
        account += self._unnamed_groups(sheets)
        if is_test and records.splits is None and not self.resplit and not (self.train_from and not self.split_keys()):
            doubt = "is a test split, which nothing may be trained on. Give the folder that has the other splits too, "
            doubt += "name a dataset in `train_from`, or add `resplit: true` to split these images anew."
            account.append(Item("table", chosen[0].name, Use.UNDECIDED, doubt))
        settle(origin, account)

        records = without_unused(records, account)
        if not self.compound_labels:
            records = with_single_labels(origin, records)
        skip, as_written = self.skip_unlabelled, self.labels_as_written
        records = labelled_only(origin, records, account, about_splits, skip=skip, as_written=as_written)
        if self.resplit:
            records = replace(records, splits=None)
        require_named_splits(origin, records)
        shards, paths, column = None, None, sheets[0].header[sheets[0].places["image"]]
        if holds_images(tables[0].path, column):
            shards = Shards([table.path for table in tables], column)
            records, paths = _packed(root, tables, records)
        manifest = build_manifest(origin, records, self.images or root, warnings)
        paths = paths or list(find_files(self.images or root, manifest.images))
        return replace(manifest, paths=paths, packed=shards, account=account)

    def _choose(
        self, root: Path, chosen: Sequence[TableFile], others: Sequence[TableFile], account: list[Item]
    ) -> list[TableFile]:
        """Return the tables to read, each with the split that `splits` gives it, and account for all of them."""
        has_splits, tables = any(table.split for table in chosen) and len({table.name for table in chosen}) > 1, []
        for table in (*chosen, *others):
            file, meaning = table.path.relative_to(root).as_posix(), self.splits.get(table.name)
            if table not in chosen and any(table.path.with_suffix("") == each.path.with_suffix("") for each in chosen):
                account.append(Item("table", file, Use.UNUSED, "one of that name is read in another format"))
            elif meaning == UNUSED:
                account.append(Item("table", file, Use.UNUSED, "`splits` leaves it out"))
            elif meaning or (table in chosen and (table.split or not has_splits or self.resplit)):
                tables.append(table._replace(split=meaning or table.split))
                account.append(Item("table", file, Use.USED, tables[-1].split or ""))
            elif table in chosen or self._has_labels(table.path):
                account.append(Item("table", file, Use.UNDECIDED, f"has labels too. {how_to_place(table.name)}"))
            else:
                account.append(Item("table", file, Use.UNUSED, "it lacks the columns"))
        account += () if self.resplit else rival_tables(tables, self.splits)
        settle(root, account)
        if not tables:
            raise InputError(f"{root}: `splits` leaves out every table.")
        return tables

    def _reader(self, path: Path, optional: Sequence[str] = ()) -> SheetReader:
        given = self.columns.model_dump(exclude_none=True)
        wanted = _HEADINGS | ({"group": ()} if self.columns.group else {})
        return SheetReader(path, wanted, given, ["split", *optional], self.encoding, self.sheet)

    def _has_labels(self, path: Path) -> bool:
        try:
            return bool(self._reader(path).read().numbers)
        except InputError:
            return False

    def _sheets(self, tables: Sequence[TableFile]) -> list[Sheet]:
        """Read the tables.

        A hidden test split may lack both labels' columns, and a training split that of the attribute, if it has no
        other heading instead.
        """
        sheets: dict[TableFile, Sheet] = {}
        errors: dict[TableFile, InputError] = {}
        for table in tables:
            try:
                sheets[table] = self._reader(table.path).read()
            except InputError as error:
                errors[table] = error
        headings = {heading for sheet in sheets.values() for heading in sheet.header}
        for table, failure in errors.items():
            optional = {"test": ["attr", "obj"], "train": ["attr"]}.get(table.split or "")
            if not optional or not headings:
                raise failure
            sheets[table] = self._reader(table.path, optional).read()
            if not set(sheets[table].header) <= headings:
                raise failure
        return [sheets[table] for table in tables]

    def _columns(self, origin: Path, sheets: Sequence[Sheet], *, has_split: bool) -> Iterator[Item]:
        """Account for each column. One that looks like the split is in doubt, unless a new split is asked for."""
        for sheet in sheets:
            roles = {column_place(sheet, heading, origin): "`where`" for heading in self.where}
            roles |= {place: role for role, place in sheet.places.items() if role != "split" or not self.resplit}
            for place, heading in enumerate(sheet.header):
                may_be_split = not has_split and not self.resplit and "seed" not in self.model_fields_set
                if place in roles:
                    yield Item("column", heading, Use.USED, roles[place])
                elif may_be_split and (keys := split_advice(heading, sheet.columns[place])):
                    fix = f"Name it in the sweep file with {keys}, or set `seed: 0` to have the images split anew."
                    yield Item("column", heading, Use.UNDECIDED, f"looks like the split. {fix}")
                elif heading:
                    yield Item("column", heading, Use.UNUSED)
            yield from (Item("worksheet", name, Use.UNUSED) for name in sheet.other_worksheets or ())

    def _unnamed_groups(self, sheets: Sequence[Sheet]) -> Iterator[Item]:
        """Yield a doubt about a column that is headed like one of groups, unless it merely numbers the pairs."""
        if self.columns.group is not None:
            return
        found: dict[str, set[tuple[str, ...]]] = {}
        for sheet in sheets:
            labels = [sheet.columns[sheet.places[role]] for role in ("attr", "obj") if role in sheet.places]
            for place, heading in enumerate(sheet.header):
                if _GROUP_HEADING.fullmatch(heading) and place not in sheet.places.values() and len(labels) == 2:
                    found.setdefault(heading, set()).update(zip(*labels, sheet.columns[place], strict=True))
        for heading, rows in found.items():
            if len(rows) > len({row[:2] for row in rows}):
                doubt = (
                    "is not used. If it names patients, products or the like, whose images must stay on one side of "
                    f"the split, write `columns: {{group: {heading}}}`. If not, write `columns: {{group: null}}`."
                )
                yield Item("column", heading, Use.UNDECIDED, doubt)

    def _idle_keys(self, tables: Sequence[TableFile], sheets: Sequence[Sheet]) -> Iterator[Item]:
        """Yield a doubt about each key of the sweep file that matches nothing in the tables."""
        cells = {cell for sheet in sheets if "split" in sheet.places for cell in sheet.columns[sheet.places["split"]]}
        known = {*map(plain_value, cells), *(table.name for table in tables)}
        for code in sorted(self.splits.keys() - known):
            doubt = (
                f"of `splits` names no table and no value of the split's column. {suggest(code, sorted(known)[:20])}"
            )
            yield Item("key", code, Use.UNDECIDED, doubt)
        if self.sheet and all(sheet.other_worksheets is None for sheet in sheets):
            yield Item("key", "sheet", Use.UNDECIDED, "does nothing, as this is no Excel file. Delete it.")


class TableSpec(TablesSpec):
    """A dataset whose labels are in the table at `path`, or in the tables of that folder."""

    path: SweepPath

    def read(self) -> Manifest:
        if os.path.isdir(self.path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
            return self.read_tables(self.path, *find_tables(self.path))
        require_file(self.path, "the labels table")
        return self.read_lone_table(self.path)


def _split_by_folders(records: Records) -> Records:
    """Return the records with the splits that their paths' folders name, if every path has one and they differ."""
    splits = [
        next((part for part in image.lower().split("/")[:-1] if part in SPLIT_NAMES), "") for image in records.images
    ]
    return replace(records, splits=splits) if all(splits) and len(set(splits)) > 1 else records


def _packed(root: Path, tables: Sequence[TableFile], records: Records) -> tuple[Records, list[str]]:
    """Name the images that lie inside the tables, and return their records with the paths that they are unpacked to.

    An image keeps the name that its shard gives it, if those names are all there and differ. Otherwise each is named
    after its shard and its row.
    """
    assert isinstance(records.places, Places)
    placed = list(zip(records.places.files.tolist(), records.places.numbers.tolist(), strict=True))
    names = list(map(posixpath.basename, records.images))
    if not all(names) or len(set(names)) < len(names):
        stems = [table.path.relative_to(root).with_suffix("").as_posix() for table in tables]
        names = [f"{stems[shard]}/{row}" for shard, row in placed]
    return replace(records, images=names), [unpacked_path(shard, row) for shard, row in placed]
