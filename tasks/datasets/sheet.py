"""Reading named columns from a table, whatever its format and however it was saved. Every value is read as text.

The libraries for Parquet, Arrow and Excel are slow to import, so each function imports those that it needs.
"""

import csv
import json
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple
from warnings import catch_warnings

import polars as pl

from tasks.datasets.records import mapped, text_table
from tasks.errors import InputError, first_line, suggest
from tasks.textfile import lines_of, read_text

Row = tuple[int, list[str]]  # the number of a row or a line, which is 0 for a header that has none, and its values

_ARROW_MARKS = (b"PAR1", b"\xff\xff\xff\xff")  # the first bytes of a Parquet file, and of an Arrow stream
_SEPARATORS = ",;\t| "
_HEADER_SEARCH_ROWS = 50
# Arrow's names of the types that hold bytes or lists of floating-point numbers, at any depth. No label does.
_BULKY = re.compile(r"(^|: )(\w*binary|extension<)|list<\w+: (halffloat|float|double)")
_PADDING = " \t\n\xa0\u200b\u202f\u3000"


def as_text(value: Any) -> str:
    """Return a cell's value as a person would type it. A list or a mapping becomes JSON."""
    if value is None or value != value:  # pandas writes NaN for a missing value
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


class Classes(NamedTuple):
    """The `datasets` library's `features` of some columns. Those that are a `ClassLabel` name the column's classes.

    `are_parsed` says whether the library finds the numbers in a CSV file before it applies them.
    """

    features: Mapping[str, Any] = {}
    are_parsed: bool = True

    def name(self, heading: str, value: Any) -> str:
        """Return a cell as text, with the name of each class in it. The library writes -1 where there is no label."""
        feature: Any = self.features.get(heading)
        feature = getattr(feature, "feature", feature)  # of a list's items
        if not hasattr(feature, "int2str") or not as_text(value):
            return as_text(value)
        try:
            items = value if isinstance(value, list) else [value]
            numbers = [feature.str2int(item) if isinstance(item, str) else int(item) for item in items]
            names = [feature.int2str(number) for number in numbers if number != -1]
        except (ValueError, TypeError):
            raise InputError(f"the column {heading!r} has {value!r}, which is none of its listed classes.") from None
        return as_text(names) if len(names) > 1 else "".join(names)

    def names_of_text(self, heading: str, cells: pl.Series) -> pl.Series:
        """Return the `name` of each cell in a column of a CSV file."""
        if not hasattr(self.features.get(heading), "int2str"):
            return cells
        are_numbers = self.are_parsed and cells.str.contains(r"^(-?\d+(\.0)?)?$").all()
        return mapped(cells, lambda cell: self.name(heading, float(cell) if cell and are_numbers else cell))


@dataclass(frozen=True)
class Sheet:
    """The contents of a table file.

    Attributes:
        header: The headings of the columns.
        cells: The values below each heading, followed by any that have none.
        unit: The word for a row's location: `line`, `row` or `entry`.
        numbers: The number of each row's line, row or entry.
        places: The index of each wanted column that the file has.
        warnings: What the user should know about how the file was read.
        other_worksheets: The worksheets of an Excel file that were not read. None for any other file.
    """

    header: list[str]
    cells: pl.DataFrame
    unit: str
    numbers: pl.Series
    places: dict[str, int]
    warnings: Sequence[str] = ()
    other_worksheets: Sequence[str] | None = None

    @property
    def rows(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each row's location, such as `line 7`, and its values."""
        return [(f"{self.unit} {n}", row) for n, row in zip(self.numbers, self.cells.rows(), strict=True)]

    def column(self, name: str) -> pl.Series:
        """Return the values of a wanted column. They are all empty if the file lacks it."""
        return self.cells[:, self.places[name]] if name in self.places else self.numbers.str.head(0)


@dataclass(frozen=True)
class SheetReader:
    """A reader that finds the wanted columns in a table file.

    Attributes:
        path: The file to read.
        wanted: Each column's name, and the other headings that may stand for it. The image column comes first.
        given: The headings that the user named, by column. None if the dataset's format has no `columns` key.
        optional: The columns that may be absent.
        encoding: The text encoding that the user named, or None to detect the encoding.
        worksheet: The worksheet of an Excel file that the user named, or None to find it.
        classes: The classes that a Hugging Face dataset's card gives some columns.
    """

    path: Path
    wanted: Mapping[str, Sequence[str]]
    given: Mapping[str, str] | None = None
    optional: Collection[str] = ()
    encoding: str | None = None
    worksheet: str | None = None
    classes: Classes = Classes()

    def read(self) -> Sheet:
        """Read the file.

        Raises:
            InputError: If the file is malformed, or a column is missing or ambiguous.
        """
        with self.path.open("rb") as file:
            mark = file.read(4)
        if mark in _ARROW_MARKS:
            rows = _arrow_rows(self.path, self.classes)
            return self._sheet("row", next(rows), rows)
        if mark == b"PK\x03\x04":
            return self._workbook()
        notes: list[str] = []
        text = read_text(self.path, notes, encoding=self.encoding)
        if re.match(r'(#.*\n|//.*\n|\s)*(\[\s*)?\{\s*"', text):
            sheet = self._sheet(*_json_rows(self.path, text, self.classes))
        else:
            sheet = self._delimited(text)
        advice = " Or name its encoding in the dataset's key `encoding`." if self.given is not None else ""
        return replace(sheet, warnings=[note + advice for note in notes])

    def _sheet(self, unit: str, header: Row, rows: Iterable[Row]) -> Sheet:
        """Gather the rows below the header, without padding, empty rows, comments or repeats of the header."""
        start, headings = header[0], [heading.strip(_PADDING) for heading in header[1]]
        places = self._column_indices(headings, f"{unit} {start}" if start else "header")
        names = [str(place) for place in range(len(headings) + 1)]
        table = text_table(([str(number), *row] for number, row in rows if number > start), names)
        table = table.select(pl.all().fill_null("").str.strip_chars(_PADDING))
        is_header = pl.all_horizontal(pl.col(name) == text for name, text in zip(names[1:], headings, strict=True))
        is_blank = pl.all_horizontal(pl.col("1").str.contains("^(#|$)"), pl.exclude("0", "1") == "")
        table = table.filter(~is_header, ~is_blank)
        return Sheet(headings, table.drop("0"), unit, table["0"], places)

    def _workbook(self) -> Sheet:
        """Read the named worksheet of an Excel file, or else the only one that has the wanted columns."""
        sheets = _worksheets(self.path)
        if self.worksheet and self.worksheet not in sheets:
            raise InputError(f"{self.path}: no worksheet {self.worksheet!r}. {suggest(self.worksheet, sheets)}")
        headers = {name: self._find_header(rows) for name, rows in sheets.items()}
        fitting = [name for name, (found, *_) in headers.items() if found >= len(self.wanted) - len(self.optional)]
        if len(fitting) > 1 and not self.worksheet:
            raise InputError(
                f"{self.path}: the worksheets {' and '.join(map(repr, fitting))} could each hold the labels. Name one "
                "with the dataset's key `sheet`."
            )
        name = self.worksheet or max(headers, key=lambda name: headers[name][:2])
        sheet = self._sheet("row", headers[name][2], sheets[name])
        return replace(sheet, other_worksheets=[other for other, rows in sheets.items() if other != name and rows])

    def _delimited(self, text: str) -> Sheet:
        """Read a table whose values are separated by commas, tabs or the like: by whichever gives the best header."""
        start = "".join(islice(lines_of(text), len(text) - len(text.lstrip("\n")) + _HEADER_SEARCH_ROWS))
        headers = {separator: self._find_header(self._rows(start, separator, {})) for separator in _SEPARATORS}
        separator, spans = max(headers, key=lambda separator: headers[separator][:2]), dict[int, int]()
        sheet = self._sheet("line", header := headers[separator][2], self._rows(text, separator, spans))
        width, cells = len(sheet.header), sheet.cells
        if cells.width == width + 1 and cells[:, 0].str.contains(r"^\d+$").all() and (cells[:, width] != "").all():
            sheet = replace(sheet, cells=(cells := cells[:, 1:]))  # R writes row numbers without a heading
        self._refuse_open_quotes(text, separator, {a: b for a, b in spans.items() if a >= header[0]}, sheet)
        for place in reversed(range(width, cells.width)):
            for line in sheet.numbers.filter(cells[:, place] != ""):
                raise InputError(
                    f"{self.path}, line {line}: {place + 1} values under {width} headings. "
                    f"Put quotes around a value that holds {separator!r}, or add the missing heading."
                )
        for name in sheet.places:
            for line in sheet.numbers.filter(sheet.column(name).str.contains("\n")):
                raise InputError(f"{self.path}, line {line}: a value runs over several lines. Close its quote.")
        named = (self.classes.names_of_text(h, cells[:, n]) for n, h in enumerate(sheet.header))
        return replace(sheet, cells=cells.with_columns(named))

    def _rows(self, text: str, separator: str, spans: dict[int, int]) -> Iterator[Row]:
        """Yield each row with the number of its first line. `spans` gets the last line of each row that has several."""
        # Polars' reader would swallow the rows between two stray quotes without a word.
        reader, line = csv.reader(lines_of(text), delimiter=separator, skipinitialspace=True), 1
        try:
            for row in reader:
                if reader.line_num > line:
                    spans[line] = reader.line_num
                yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {line}: {error}. Is a quote left open?") from None

    def _refuse_open_quotes(self, text: str, separator: str, spans: Mapping[int, int], sheet: Sheet) -> None:
        """Raise an `InputError` if an unclosed quote makes one value absorb the rows below it.

        A properly quoted value that runs over several lines, such as a caption, is allowed. A line counts as a row, and
        not as prose, if its file name has a suffix that occurs in the table, or most of its wanted values occur there.
        """
        if not spans:
            return
        lines = text.split("\n")
        known = {
            n: {sheet.header[n], *mapped(sheet.cells[:, n], _suffix_or_value)} - {""} for n in sheet.places.values()
        }

        def is_row(line: str) -> bool:
            values = dict(enumerate(_suffix_or_value(value.strip(_PADDING + '"')) for value in line.split(separator)))
            fits = [values.get(place) in known[place] for place in known]
            return max(known) in values and (fits[0] or 2 * sum(fits) > len(fits))  # the first is the image's

        for first, last in spans.items():
            own = [f"{line}\n" for line in lines[first - 1 : last]]
            try:
                next(csv.reader(own, delimiter=separator, skipinitialspace=True, strict=True))
                is_open = sum(map(is_row, own)) > 1
            except csv.Error:
                is_open = any(line.strip(_PADDING + separator + '"') for line in own[1:])
            if is_open:
                raise InputError(
                    f"{self.path}, line {first}: a value runs over several lines, and takes in the rows below. Close "
                    'its quote; a quote that belongs to the text is written "" inside quotes.'
                )

    def _find_header(self, rows: Iterable[Row]) -> tuple[int, bool, Row]:
        """Return the best header among the first rows, after how many wanted columns it has and whether it is wide.

        A title may hold the same words, so ties go to a row that is as wide as the data.
        """
        stripped = ((number, [value.strip(_PADDING) for value in row]) for number, row in rows)
        first = list(islice((row for row in stripped if any(row[1])), _HEADER_SEARCH_ROWS)) or [(0, [])]
        counts = [sum(bool(self._matches(column, values)) for column in self.wanted) for _, values in first]
        options = ((found, len(row[1]) == len(first[-1][1]), row) for found, row in zip(counts, first, strict=True))
        return max(options, key=lambda option: option[:2])

    def _matches(self, column: str, header: Sequence[str]) -> list[int]:
        """Return the indices of the headings that best match `column`. More than one means that it is ambiguous."""
        given = (self.given or {}).get(column)
        if given in header:
            return [place for place, heading in enumerate(header) if heading == given]
        headings = [plain_heading(heading) for heading in header]
        if given is None and plain_heading(column) not in headings:
            return [place for place, heading in enumerate(headings) if heading in self.wanted[column]]
        return [place for place, heading in enumerate(headings) if heading == plain_heading(given or column)]

    def _column_indices(self, header: Sequence[str], where: str) -> dict[str, int]:
        """Return the index of each wanted column in `header`. `where` locates the header for error messages."""
        if not header:
            needed = ", ".join(column for column in self.wanted if column not in self.optional)
            raise InputError(f"{self.path}: the table is empty. It needs the columns {needed}.")
        places = {}
        for column in self.wanted:
            found, given = self._matches(column, header), (self.given or {}).get(column)
            fix = "" if self.given is None else f", or name the right one with the key `columns: {{{column}: ...}}`"
            if not found and (column not in self.optional or (given and column == "split")):
                hint = suggest(given or column, [heading[:40] for heading in header[:20]])
                raise InputError(f"{self.path}, {where}: no column {given or column!r}. Add that heading{fix}. {hint}")
            if len(found) > 1:
                names = " and ".join(repr(header[place]) for place in found)
                raise InputError(f"{self.path}, {where}: {names} could each be {given or column!r}. Rename one{fix}.")
            if found:
                places[column] = found[0]
        return places


def plain_heading(heading: str) -> str:
    """Return a heading in lower case and without spaces or punctuation, which is how headings are compared."""
    return re.sub(r"[\W_]+", "", heading.lower())


def _suffix_or_value(value: str) -> str:
    """Return the suffix of a value that looks like a file name, and any other value unchanged."""
    return posixpath.splitext(value)[1].strip(".") or value


def _json_rows(path: Path, text: str, classes: Classes) -> tuple[str, Row, Iterator[Row]]:
    """Return the word for a row of a JSON Lines file or of a JSON list of objects, its header, and its rows."""
    unit = "entry" if text[:4096].lstrip().startswith("[") else "line"

    def parse(part: str, start: int) -> Any:
        try:
            return json.loads(part)
        except (json.JSONDecodeError, RecursionError) as error:
            line, cause = start + getattr(error, "lineno", 1) - 1, getattr(error, "msg", "nested too deep")
            raise InputError(f"{path}, line {line}: this is not valid JSON ({cause}). Correct it.") from None

    def records() -> Iterator[tuple[int, Any]]:
        if unit == "entry":
            return enumerate(parse(text, 1), start=1)
        return ((n, parse(line.rstrip(), n)) for n, line in enumerate(lines_of(text), start=1) if line.strip())

    with suppress(json.JSONDecodeError, RecursionError):
        whole = json.loads(text) if unit == "line" else {}
        if any(isinstance(value, list | dict) for value in whole.values()):
            is_coco = {"images", "annotations"} <= whole.keys()
            layout = "in COCO's layout" if is_coco else f"with {', '.join(list(whole)[:5])}"
            raise InputError(
                f"{path}: this is one JSON object {layout}. orch needs a table with a row for each image: save the "
                "columns image, attr and obj as CSV, as JSON Lines, or as a JSON list of objects."
            )
    keys: dict[str, None] = {}
    for number, record in records():
        if not isinstance(record, dict):
            raise InputError(f'{path}, {unit} {number}: expected an object, as in {{"image": "a.jpg", "attr": ...}}.')
        keys |= dict.fromkeys(record)
    return unit, (0, list(keys)), ((n, [classes.name(key, each.get(key)) for key in keys]) for n, each in records())


def _worksheets(path: Path) -> dict[str, list[Row]]:
    """Return the rows of each visible worksheet of an `.xlsx` file, by name. A formula gives its saved result."""
    import openpyxl

    def rows(sheet: Any) -> list[Row]:
        sheet.reset_dimensions()  # some programs record too small a size, which would hide rows
        return [(n, list(map(as_text, values))) for n, values in enumerate(sheet.iter_rows(values_only=True), start=1)]

    try:
        # The library warns about styles and data validation, which do not matter here.
        with path.open("rb") as file, catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return {sheet.title: rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"} or {"": []}
    except Exception as error:  # the zip and XML readers each raise errors of their own
        raise InputError(
            f"{path}: this is a zip archive, but no whole Excel workbook ({first_line(error)}). Unpack it, or save it "
            "as .xlsx or as CSV."
        ) from None


def _arrow_rows(path: Path, classes: Classes) -> Iterator[Row]:
    """Yield the header and the rows of a Parquet or Arrow file.

    Classes are named once: by `classes`, or else by the features in the file. A column of images gives their paths, and
    the images themselves are not read. Nor is a column of bytes, of sound or of vectors, whose cells are empty here.
    """
    schema = next(_read_arrow(path, [], 1))
    if b"ClassLabel" in (schema.metadata or {}).get(b"huggingface", b""):
        from datasets import Features

        classes = Classes({**Features.from_arrow_schema(schema), **classes.features})
    images = [f.name for f in schema if {part.name for part in f.flatten()} == {f"{f.name}.bytes", f"{f.name}.path"}]
    read = [field.name for field in schema if field.name in images or not _BULKY.search(str(field.type))]

    def texts(name: str, column: Any) -> list[str]:
        values = (column.field("path") if name in images else column).to_pylist()
        is_text = column.type in ("string", "large_string") and name not in classes.features
        return values if is_text else [classes.name(name, value) for value in values]

    batches, numbers = _read_arrow(path, [f"{name}.path" if name in images else name for name in read], 4096), count(1)
    yield 0, next(batches).names
    for batch in batches:
        columns = (texts(name, batch[name]) if name in read else [""] * len(batch) for name in schema.names)
        yield from ((next(numbers), list(row)) for row in zip(*columns, strict=True))


def _read_arrow(path: Path, columns: Sequence[str], size: int) -> Iterator[Any]:
    """Yield the schema of a Parquet or Arrow file, and then some of its columns in batches of `size` rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.memory_map(str(path)) as memory:
            if memory.read_at(4, 0) == _ARROW_MARKS[0]:
                file = pq.ParquetFile(memory)
                yield from chain([file.schema_arrow], file.iter_batches(size, columns=columns))
            else:
                table = pa.ipc.open_stream(memory).read_all()  # this maps the file, and copies nothing
                yield from chain([table.schema], table.to_batches(size))
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path}: cannot read this table ({first_line(error)}). Save it again.") from None


def images_inside(path: Path, column: str, size: int = 64) -> Iterator[bytes | None]:
    """Yield the bytes in each cell of a Parquet or Arrow file's column, or None. `size` cells are read at a time."""
    with path.open("rb") as file:
        if file.read(4) not in _ARROW_MARKS:
            return
    next(batches := _read_arrow(path, [column], size))
    for cell in (cell for batch in batches for cell in batch[column].to_pylist()):
        content = cell.get("bytes") if isinstance(cell, dict) else cell
        yield content if isinstance(content, bytes) else None
