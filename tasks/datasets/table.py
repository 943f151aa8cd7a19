"""The `table` format: one or more tables with a row for each image, and what their cells and columns mean."""

import codecs
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import polars as pl
from pydantic import AfterValidator, BeforeValidator, model_validator

from tasks.account import Item, Use, settle, unused_rows
from tasks.datasets.files import UNUSED, TableFile, find_files, find_tables, require_all_shards, table_at
from tasks.datasets.labels import NO_ATTR, SPLIT_NAMES, SPLITS, STAND_INS, Manifest, PackedImages, tidy_label
from tasks.datasets.records import WHOLE_NUMBER, build_manifest, mapped, unpunctuated
from tasks.datasets.sheet import Classes, Sheet, SheetReader, as_text, images_inside, plain_heading
from tasks.datasets.spec import DatasetSpec
from tasks.errors import InputError, counted, first_few, suggest
from tasks.spec import Spec, SweepPath, one_of
from tasks.textfile import require_file

# What pandas, databases and spreadsheets write into an empty cell. `NA` and `None` are real labels too often.
_NO_VALUE = re.compile(r"nan|<na>|n/a|null|\\n|#(n/a|ref!|value!|div/0!|name\?|null!|num!)", re.IGNORECASE)
_NO_GROUP = ("na", "none", "unknown", "missing", "-", "?", "-1")

_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\(['\"].*\)", re.DOTALL)
# A quoted text, and the colon that follows it if it is the key of a mapping.
_QUOTED = re.compile(r"""(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)')(\s*:)?""")
_SEPARATOR = re.compile(r"[,;|#\n]")

_MOST_FOLDS = 20
_SPLIT_WORDS = re.compile(r"\b(splits?|k?folds?|partition)\b")
_SIDE_WORDS = re.compile(r"\b(is)?(train(ing)?|test(ing)?|val(id(ation)?)?|eval(uation)?|dev|h[oe]ld ?out)(set)?\b")
_YES_AND_NO = ({"1", "0"}, {"true", "false"}, {"yes", "no"}, {"y", "n"}, {"t", "f"}, {"x", ""})

_ID_WORDS = re.compile(
    r"\b((group|patient|subject|participant|person|individual|identity|donor|animal|case|study|exam|visit|series|scan"
    r"|lesion|specimen|slide|product|item|listing|sku|asin|mrn|video|clip|sequence|track|scene|session|shoot)s?"
    r" ?(id|no|nr|num|number|code|key|name|ref|idx|index)?|(p|s|u|uu|gu)?ids?)$"
)
_ID_VALUE, _LEAST_IDS = r"^([[:alpha:]]+[-_]?\d+|[[:xdigit:]-]{16,})$", 8  # such as `P017`, or a hash

_PATH_HEADINGS = ("imagepath", "imagefile", "imagename", "imgpath", "path", "filepath", "file", "filename")
_FILLERS = {"set", "split", "data", "metadata", "labels", "annotations"}  # words beside the split in a table's name
_SPLIT_FOLDER = f"(?:^|/)({'|'.join(SPLIT_NAMES)})/"
_HEADINGS = {
    "image": ("images", "img", *_PATH_HEADINGS),
    "attr": ("attribute", "attributes", "attrs"),
    "obj": ("object", "objects", "objs"),
    "split": ("set", "splits", "subset", "partition"),
}


def plain_value(value: str) -> str:
    """Return a value as it is compared: in lower case, and without the `.0` that pandas adds to whole numbers."""
    return tidy_label(value).lower().removesuffix(".0")


def non_labels(cells: Collection[str]) -> set[str]:
    """Return those of a column's distinct cells that mean "no label".

    -1 is one of them among codes that count from 0, but not beside 1 alone, where it means "no".
    """
    found = {cell for cell in cells if not cell or _NO_VALUE.fullmatch(cell)}
    numbers = {cell: int(match[1]) for cell in cells if len(cell) < 20 and (match := WHOLE_NUMBER.fullmatch(cell))}
    are_codes = len(numbers) == len(cells) - len(found) and min(numbers.values(), default=0) == -1
    if are_codes and set(numbers.values()) != {-1, 1}:
        found |= {cell for cell, number in numbers.items() if number == -1}
    return found


def group_name(cell: str, *, as_written: bool = False) -> str | None:
    """Return one spelling of a group's name, so that `P1` is `p1` and `007` is `7.0`. A missing value gives None."""
    name = plain_value(cell)
    if not name or (not as_written and (name in _NO_GROUP or _NO_VALUE.fullmatch(name))):
        return None
    return name.lstrip("0") or "0" if name.isdecimal() else name


def labels_in(cells: Collection[str]) -> dict[str, list[str]]:
    """Return the labels that each of a column's distinct cells holds.

    A cell may be a list, as in `["red", "blue"]` or `{"choices": ["red"]}`. Text with separators, as in `red; blue`,
    counts as a list if one of its parts is also a label by itself. Other text, such as `salt, coarse`, is one label.
    """
    listed = {cell: _items(cell) for cell in cells}
    alone = {labels[0].lower() for labels in listed.values() if len(labels) == 1}

    def separated(label: str) -> list[str]:
        parts = [part.strip() for part in _SEPARATOR.split(label) if part.strip()]
        return parts if len(parts) > 1 and any(part.lower() in alone for part in parts) else [label]

    return {cell: separated(labels[0]) if len(labels) == 1 else labels for cell, labels in listed.items()}


def _items(cell: str) -> list[str]:
    """Return the items of a list or mapping as JSON, Python or NumPy prints one, or else the cell itself."""
    if not _BRACKETED.fullmatch(cell):
        return [cell]
    if quoted := _QUOTED.findall(cell):
        return [re.sub(r"\\(['\"\\/])", r"\1", double or single) for double, single, colon in quoted if not colon]
    parts = [part.strip() for part in cell[1:-1].split(",") if part.strip()]
    return [cell] if len(parts) == 1 else parts


def split_advice(heading: str, cells: pl.Series) -> str | None:
    """Return the keys that would make a column the split if it looks like one, and otherwise None."""
    plain = cells.drop_nulls().str.to_lowercase().str.strip_suffix(".0")
    values, words, key = set(plain.unique()), _words(heading), f"`columns: {{split: {heading}}}`"
    if 2 * plain.is_in(list(SPLIT_NAMES)).sum() > len(plain):
        return key
    if _SIDE_WORDS.search(words) and values in _YES_AND_NO:
        yes = next(value for value in values if value in ("1", "true", "yes", "y", "t", "x"))
        sides = ("train", "test") if "train" in words else ("test", "train")
        return f"{key} and `splits: {{'{yes}': {sides[0]}, '{min(values - {yes})}': {sides[1]}}}`"
    is_named = _SPLIT_WORDS.search(words) or len(_SIDE_WORDS.findall(words)) > 1
    return key if is_named and 1 < len(values) <= _MOST_FOLDS else None


def looks_like_groups(heading: str, cells: pl.Series, records: pl.DataFrame, *, makes_split: bool) -> bool:
    """Return whether a column of some `records` seems to name patients, products or the like.

    One that is headed `group` does, unless it merely numbers the pairs. If a split is about to be made, so does one
    whose heading or values are those of an id, and that has one value for several images.
    """
    is_group = bool(re.fullmatch(r"groups?( ?id)?", _words(heading)))
    has_ids = cells.n_unique() >= _LEAST_IDS and 2 * cells.str.contains(_ID_VALUE).sum() > len(cells)
    if not is_group and not (makes_split and (has_ids or _ID_WORDS.search(_words(heading)))):
        return False
    known = records.select("image", "attr", "obj", id=mapped(cells, group_name)).drop_nulls()
    is_shared = known.n_unique(["id", "image"]) > known.n_unique("id")
    return known.n_unique(["attr", "obj", "id"]) > known.n_unique(["attr", "obj"]) and (is_group or is_shared)


def _words(heading: str) -> str:
    """Return a heading's words in lower case, as in `patient id` for `PatientID`."""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", heading)).lower()


def _values(given: Any) -> list[str]:
    values = given if isinstance(given, list | tuple) else [given]
    if not values or not all(isinstance(value, str | int | float) for value in values):
        raise ValueError("expected a value or a list of values, as in {season: [summer, fall]}")
    return list(map(as_text, values))


_Values = Annotated[tuple[str, ...], BeforeValidator(_values)]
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
    where: dict[str, _Values] = {}  # noqa: RUF012 - pydantic copies it
    splits: dict[_Code, Annotated[str, one_of((*SPLITS, UNUSED), SPLIT_NAMES)]] = {}  # noqa: RUF012
    skip_unlabelled: bool = False
    compound_labels: bool = False

    def read_tables(
        self, origin: Path, chosen: Sequence[TableFile], others: Sequence[TableFile] = (), classes: Classes = Classes()
    ) -> Manifest:
        """Return the manifest of a dataset's tables.

        Args:
            origin: The one table, or the folder that holds them all.
            chosen: The tables that make up the dataset.
            others: Further tables that lie beside those. The key `splits` may say what they are.
            classes: The classes that the dataset's card gives some columns.
        """
        root, account = origin if origin.is_dir() else origin.parent, list[Item]()
        tables = self._choose(root, chosen, others, account)
        require_all_shards(tables)
        # One name for all tables gives no split. The Hub calls a dataset that has none `train`.
        are_split = len({table.split for table in tables}) > 1
        sheets = self._sheets(tables, classes)
        warnings = [warning for sheet in sheets for warning in sheet.warnings]
        about_splits = [] if self.resplit else warnings  # a split that is set aside needs no warning
        parts = [self._records(origin, *each, about_splits, are_split) for each in zip(tables, sheets, strict=True)]
        whole = pl.concat((part.with_columns(shard=shard) for shard, part in enumerate(parts)), how="diagonal")
        records = self._keep_rows(origin, whole, warnings)
        if are_split or any("split" in sheet.places for sheet in sheets):
            records = records.with_columns(pl.col("split").fill_null(""))
        elif origin.is_dir():  # the images' folders give the split if every path names one, and they differ
            named = records["image"].str.to_lowercase().str.extract(_SPLIT_FOLDER).replace(SPLIT_NAMES)
            records = records if named.has_nulls() or named.n_unique() < 2 else records.with_columns(split=named)
        column = sheets[0].header[sheets[0].places["image"]]
        packed = PackedImages([table.path for table in tables], column, images_inside)
        if is_packed := next(images_inside(tables[0].path, column, 1), None) is not None:
            records = _name_packed(records, [path.relative_to(root).with_suffix("") for path in packed.archives])
        account += unused_rows(len(whole) - len(records), "see `where`")
        account += self._idle_keys([*chosen, *others], sheets)
        account += self._columns(origin, sheets, records)
        account += self._published_splits(origin, tables, records)
        settle(origin, account)

        account += unused_rows(int((records["split"] == UNUSED).sum()), "`splits` leaves them out")
        records = records.filter(pl.col("split").ne_missing(UNUSED))
        if not self.compound_labels:
            records = _with_single_labels(origin, records)
        records = self._labelled_only(origin, records, account, about_splits)
        if self.resplit:
            records = records.with_columns(split=pl.lit(None, pl.String))
        _require_named_splits(origin, records["split"])
        if self.columns.group and (count := records["group"].null_count()):
            warnings.append(f"{origin}: {counted(count, 'image')} with no group; each counts as a group of its own.")
        folder, unpacked = self.images or root, records.select(pl.format("{}/{}", "shard", "row")).to_series()
        locate = (lambda _: unpacked.to_list()) if is_packed else partial(find_files, folder)
        manifest = build_manifest(origin, records, folder, warnings, locate=locate)
        return replace(manifest, packed=packed if is_packed else None, account=account)

    def _choose(
        self, root: Path, chosen: Sequence[TableFile], others: Sequence[TableFile], account: list[Item]
    ) -> list[TableFile]:
        """Return the tables to read, each with the split that `splits` gives it, and account for all of them."""
        has_splits, tables = any(table.split for table in chosen) and len({table.name for table in chosen}) > 1, []
        advice = "Say which split it is, as in `splits: {{{0}: test}}`, or write `splits: {{{0}: unused}}`.".format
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
                account.append(Item("table", file, Use.UNDECIDED, f"has labels too. {advice(table.name)}"))
            else:
                account.append(Item("table", file, Use.UNUSED, "it lacks the columns"))
        first: dict[str, str] = {}  # `test_ood` must not join `test` unasked
        for _, name, split in () if self.resplit else sorted(tables, key=lambda table: table.name not in SPLIT_NAMES):
            if split and name not in self.splits and (other := first.setdefault(split, name)) != name:
                account.append(Item("table", name, Use.UNDECIDED, f"would join {other!r} in one split. {advice(name)}"))
        settle(root, account)
        if not tables:
            raise InputError(f"{root}: `splits` leaves out every table.")
        return tables

    def _read(self, path: Path, classes: Classes = Classes(), spared: Sequence[str] = ()) -> Sheet:
        """Read a table, which may lack the split's column and the `spared` ones."""
        wanted = _HEADINGS | ({"group": ()} if self.columns.group else {})
        given = self.columns.model_dump(exclude_none=True)
        return SheetReader(path, wanted, given, ["split", *spared], self.encoding, self.sheet, classes).read()

    def _has_labels(self, path: Path) -> bool:
        try:
            return not self._read(path).cells.is_empty()
        except InputError:
            return False

    def _sheets(self, tables: Sequence[TableFile], classes: Classes) -> list[Sheet]:
        """Read the tables.

        A hidden test split may lack both labels' columns, and a training split that of the attribute, if it has no
        other heading instead.
        """
        spared = {"test": ["attr", "obj"], "train": ["attr"]}
        sheets = [self._read(table.path, classes, spared.get(table.split or "", [])) for table in tables]
        headings = {heading for sheet in sheets if {"attr", "obj"} <= sheet.places.keys() for heading in sheet.header}
        both = zip(tables, sheets, strict=True)
        return [sheet if set(sheet.header) <= headings else self._read(table.path, classes) for table, sheet in both]

    def _keep_rows(self, origin: Path, records: pl.DataFrame, warnings: list[str]) -> pl.DataFrame:
        """Return only the records that `where` asks for.

        Raises:
            InputError: If a column or a value does not occur, which is probably a slip, or if no row is left.
        """
        kept = records
        for heading, values in self.where.items():
            found = set(records[f"where {heading}"].unique())
            wanted, loose = set(map(plain_value, values)), set(map(unpunctuated, values))
            for value in sorted(wanted - set(map(plain_value, found))):
                hint = f" {suggest(value, sorted(found))}" if len(found) <= 50 else ""
                raise InputError(f"{origin}: `where` asks for {value!r} in {heading!r}, which no row has.{hint}")
            fitting = {cell for cell in found if plain_value(cell) in wanted}
            kept = kept.filter(kept[f"where {heading}"].is_in(fitting))
            if near := sorted(repr(cell) for cell in found - fitting if unpunctuated(cell) in loose):
                warnings.append(f"{origin}: `where` leaves out a {heading!r} that is nearly as asked:{first_few(near)}")
        if self.where and kept.is_empty():
            raise InputError(f"{origin}: no row has all the values that `where` asks for. Ask for fewer.")
        return kept

    def _records(
        self, origin: Path, table: TableFile, sheet: Sheet, warnings: list[str], is_split: bool
    ) -> pl.DataFrame:
        """Return a table's records. In a folder of tables, their places and their images' paths start at that folder.

        If the table `is_split`, its rows are in the split that its name gives, unless they name another. The
        columns that `where` reads are called `where HEADING`, and those that nothing reads `unused HEADING`.
        """
        file = "" if table.path == origin else table.path.relative_to(origin).as_posix()
        home, images = "" if self.images else posixpath.dirname(file), sheet.column("image")
        meanings = SPLIT_NAMES | self.splits
        splits = mapped(sheet.column("split"), lambda cell: meanings.get(plain_value(cell), cell))
        if is_split and table.split:
            home = _folder_of_images(self.images or origin, home, table, images)
            splits = splits.set(~splits.is_in([*SPLITS, UNUSED]), table.split)
            if not splits.is_in([table.split, UNUSED]).all():
                warnings.append(f"{table.path}: some rows name another split than the file does. They are followed.")
        start = posixpath.join(home, "").translate(STAND_INS)
        columns = {
            "place": f"{file}, {sheet.unit} ".removeprefix(", ").translate(STAND_INS) + sheet.numbers,
            "row": sheet.numbers,
            "image": (start + images).zip_with(~images.str.contains("^(/|$)"), images),
            "attr": sheet.column("attr"),
            "obj": sheet.column("obj"),
            "split": splits if is_split or "split" in sheet.places else splits.clear(len(splits)),
            "group": mapped(sheet.column("group"), partial(group_name, as_written=self.labels_as_written)),
        }
        columns |= {f"where {heading}": sheet.cells[:, _place_of(heading, sheet, origin)] for heading in self.where}
        unused = (n for n, name in enumerate(sheet.header) if name and n not in self._roles(origin, sheet))
        return pl.DataFrame(columns | {f"unused {sheet.header[n]}": sheet.cells[:, n] for n in unused})

    def _roles(self, origin: Path, sheet: Sheet) -> dict[int, str]:
        """Return what each column that is read is used as, by its index."""
        roles = {_place_of(heading, sheet, origin): "`where`" for heading in self.where}
        return roles | {place: role for role, place in sheet.places.items() if role != "split" or not self.resplit}

    def _idle_keys(self, tables: Sequence[TableFile], sheets: Sequence[Sheet]) -> Iterator[Item]:
        """Yield a doubt about each key of the sweep file that matches nothing in the tables."""
        known = {plain_value(cell) for sheet in sheets for cell in sheet.column("split").unique() if cell}
        known |= {table.name for table in tables}
        for code in sorted(self.splits.keys() - known):
            doubt = "of `splits` names no table and no value of the split's column."
            yield Item("key", code, Use.UNDECIDED, f"{doubt} {suggest(code, sorted(known)[:20])}")
        if self.sheet and all(sheet.other_worksheets is None for sheet in sheets):
            yield Item("key", "sheet", Use.UNDECIDED, "does nothing, as this is no Excel file. Delete it.")

    def _columns(self, origin: Path, sheets: Sequence[Sheet], records: pl.DataFrame) -> Iterator[Item]:
        """Account for each column. One that looks like the split or like groups is in doubt, unless a key says."""
        for sheet in sheets:
            roles = sorted(self._roles(origin, sheet).items())
            yield from (Item("column", sheet.header[place], Use.USED, role) for place, role in roles)
            yield from (Item("worksheet", name, Use.UNUSED) for name in sheet.other_worksheets or ())
        has_split = not records["split"].has_nulls()
        may_be_split = not has_split and not self.resplit and "seed" not in self.model_fields_set
        may_group = partial(looks_like_groups, makes_split=self.makes_split(has_split=has_split))
        for column in records.select(pl.col("^unused (?s).*$")):
            heading = column.name.removeprefix("unused ")
            if may_be_split and (keys := split_advice(heading, column)):
                fix = f"Name it in the sweep file with {keys}, or set `seed: 0` to have the images split anew."
                yield Item("column", heading, Use.UNDECIDED, f"looks like the split. {fix}")
            elif self.columns.group is None and may_group(heading, column, records):
                doubt = (
                    "is not used. If it names patients, products or the like, whose images must stay on one side of "
                    f"the split, write `columns: {{group: {heading}}}`. If not, write `columns: {{group: null}}`."
                )
                yield Item("column", heading, Use.UNDECIDED, doubt)
            else:
                yield Item("column", heading, Use.UNUSED)

    def _published_splits(self, origin: Path, tables: Sequence[TableFile], records: pl.DataFrame) -> Iterator[Item]:
        """Yield a doubt if a test table's images would be trained on, or one split's table would be split anew."""
        has_split, is_alone = not records["split"].has_nulls(), len({table.split for table in tables}) == 1
        siblings = tables[0].siblings() if origin.is_file() else []
        if siblings and not has_split and not (self.resplit or self.split_keys() or self.train_from):
            raise InputError(
                f"{origin}: this is the table of only one split, and {siblings[0]} is not read. To use the published "
                f"split, give {os.path.commonpath([origin, siblings[0]])} as the path. Or add `resplit: true`."
            )
        if not has_split:
            yield from (Item("table", other.name, Use.UNUSED, "`path` names another") for other in siblings)
        for shard, table in enumerate(() if self.resplit else tables):
            is_plainly_named = len(set(re.findall(r"[a-z]+", table.name)) - _FILLERS) == 1
            is_meant = not is_alone or siblings or is_plainly_named or table.name in self.splits
            if table.split != "test" or not is_meant:  # a name may merely contain the word, as `blood_test.csv` does
                continue
            barred = ["train"] if "eval" in table.name else ["train", "val"]
            places = records.filter(pl.col("split").is_in(barred), shard=shard)["place"].to_list()
            doubt = "is a test split, which nothing may be trained on"
            if not has_split and (self.split_keys() or not self.train_from):
                fix = "name a dataset in `train_from`, or add `resplit: true` to split these images anew."
                yield Item("table", table.name, Use.UNDECIDED, f"{doubt}. Give the folder that has all splits, {fix}")
            elif places and not self.accept_leaks:
                fix = "Move them, or rename the table. Or set `accept_leaks: true` to follow the rows"
                doubt += f" or tuned on, but some rows say otherwise. {fix}:{first_few(places)}"
                yield Item("table", table.name, Use.UNDECIDED, doubt)

    def _labelled_only(
        self, origin: Path, records: pl.DataFrame, account: list[Item], warnings: list[str]
    ) -> pl.DataFrame:
        """Return the records without those that lack a label.

        A test split that has no labels at all is a hidden one. It is left out, and `val` takes its place. A training
        row that lacks only its attribute is kept, unless `skip_unlabelled` is set.

        Raises:
            InputError: If another row lacks a label, unless `skip_unlabelled` is set.
        """
        no_attr, no_obj = (
            column.is_in({""} if self.labels_as_written else non_labels(set(column.unique())))
            for column in records.select("attr", "obj")
        )
        is_excused = no_attr & records["split"].eq_missing("train") & (not self.skip_unlabelled)
        records = records.with_columns(records["attr"].set(is_excused, NO_ATTR), no_attr=no_attr & ~is_excused)
        unlabelled, is_test = records["no_attr"] | no_obj, records["split"].eq_missing("test")
        hidden = is_test & (unlabelled.filter(is_test).all() and not is_test.all())
        lines = []
        for record in () if self.skip_unlabelled else records.filter(unlabelled & ~hidden).iter_rows(named=True):
            role = "attr" if record["no_attr"] else "obj"
            why = f", as {record[role]!r} stands for a missing value" if record[role] else ""
            lines.append(f"{record['place']}: no {role}{why}")
        if lines:
            raise InputError(
                f"{origin}: every row needs both labels. Fill these in, or set `skip_unlabelled: true` to leave them "
                f"out. If such a value is a real label, set `labels_as_written: true`:{first_few(lines)}"
            )
        account += unused_rows(int(hidden.sum()), "the test split has no labels")
        account += unused_rows(int((unlabelled & ~hidden).sum()), "`skip_unlabelled` leaves them out")
        records = records.filter(~unlabelled)
        if hidden.any() and "val" in records["split"]:
            warnings.append(f"{origin}: its test split has no labels, so results are of `val`, and nothing is tuned.")
            return records.with_columns(pl.col("split").replace("val", "test"))
        return records


class TableSpec(TablesSpec):
    """A dataset whose labels are in the table at `path`, or in the tables of that folder."""

    path: SweepPath

    def read(self) -> Manifest:
        if os.path.isdir(self.path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
            return self.read_tables(self.path, *find_tables(self.path))
        require_file(self.path, "the labels table")
        return self.read_tables(self.path, [table_at(self.path)])


def _place_of(name: str, sheet: Sheet, origin: Path) -> int:
    """Return the index of the column that `where` names by its heading, or by a role such as `attr`."""
    places = sheet.places | {plain_heading(heading): place for place, heading in enumerate(sheet.header)}
    if name not in sheet.header and plain_heading(name) not in places:
        raise InputError(f"{origin}: `where` names the column {name!r}, which it lacks. {suggest(name, sheet.header)}")
    return sheet.header.index(name) if name in sheet.header else places[plain_heading(name)]


def _folder_of_images(root: Path, home: str, table: TableFile, listed: pl.Series) -> str:
    """Return the folder under `root` in which a split's table has its images: `home`, or one named after the table.

    Raises:
        InputError: If both folders have files of the listed names.
    """
    sample, named = [image for image in listed[:50] if image], posixpath.join(home, table.name)

    def has_images(folder: str) -> bool:
        return any((root / path).is_file() for path in find_files(root, [posixpath.join(folder, n) for n in sample]))

    if not sample or "/" in sample[0].replace("\\", "/") or not (root / named).is_dir() or not has_images(named):
        return home
    if has_images(home):
        raise InputError(
            f"{table.path}: both {root / home} and {root / named} have its images. Put the folder into its paths."
        )
    return named


def _name_packed(records: pl.DataFrame, shards: Sequence[Path]) -> pl.DataFrame:
    """Name the images that lie inside the tables: as those do if the names all differ, or else by shard and row."""
    names = records["image"].str.extract("([^/]+)$")
    if names.has_nulls() or names.is_duplicated().any():
        names = pl.Series([shard.as_posix() for shard in shards])[records["shard"]] + "/" + records["row"]
    return records.with_columns(image=names)


def _with_single_labels(origin: Path, records: pl.DataFrame) -> pl.DataFrame:
    """Replace each list of one label by that label, or raise an `InputError` if a cell holds several."""
    for role in ("attr", "obj"):
        found = labels_in(set(records[role].unique()))
        several = records.filter(pl.col(role).is_in([cell for cell, labels in found.items() if len(labels) > 1]))
        if lines := [f"{place}: {cell!r}" for place, cell in several.select("place", role).iter_rows()]:
            raise InputError(
                f"{origin}: an image has one attribute and one object, but these cells hold several labels. Keep one "
                f"in each; or, if each cell is meant as one label, set `compound_labels: true`:{first_few(lines)}"
            )
        records = records.with_columns(pl.col(role).replace({cell: "".join(each) for cell, each in found.items()}))
    return records


def _require_named_splits(origin: Path, splits: pl.Series) -> None:
    """Raise an `InputError` if some splits are still numbers or yes-or-no values, which could stand for any split."""
    values = set(map(plain_value, splits.drop_nulls().unique()))
    if codes := sorted(v for v in values if v.lstrip("-").isdecimal() or v in ("true", "false", "yes", "no"))[:10]:
        sides = SPLITS if len(codes) == len(SPLITS) else ("train", "test")
        example = ", ".join(f"{code}: {side}" for code, side in zip(codes, sides, strict=False))
        raise InputError(
            f"{origin}: it is unclear which splits {', '.join(codes)} stand for. Say so in the sweep file, in the "
            f"form `splits: {{{example}}}`, or add `resplit: true`."
        )
