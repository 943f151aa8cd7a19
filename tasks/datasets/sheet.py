"""Reading named columns from a table, whatever its format and however it was saved. Every value is read as text."""

import csv
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import polars as pl

from tasks.datasets.records import mapped, text_table
from tasks.datasets.typed_tables import ARROW_MARKS, Classes, Row, arrow_rows, json_rows, worksheets
from tasks.errors import InputError, suggest
from tasks.textfile import lines_of, read_text

_SEPARATORS = ",;\t| "
_HEADER_SEARCH_ROWS = 50
_PADDING = " \t\n\xa0\u200b\u202f\u3000"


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

    def where(self, mask: pl.Series) -> "Sheet":
        """Return the sheet with only the rows that a mask marks."""
        return replace(self, cells=self.cells.filter(mask), numbers=self.numbers.filter(mask))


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
    classes: Classes = Classes()  # noqa: RUF009 - it is immutable

    def read(self) -> Sheet:
        """Read the file.

        Raises:
            InputError: If the file is malformed, or a column is missing or ambiguous.
        """
        with self.path.open("rb") as file:
            mark = file.read(4)
        if mark in ARROW_MARKS:
            rows = arrow_rows(self.path, self.classes)
            return self._sheet("row", next(rows), rows)
        if mark == b"PK\x03\x04":
            return self._workbook()
        notes: list[str] = []
        text = read_text(self.path, notes, encoding=self.encoding)
        if re.match(r'\s*(\[\s*)?\{\s*"', text):
            sheet = self._sheet(*json_rows(self.path, text, self.classes))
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
        sheets = worksheets(self.path)
        if self.worksheet and self.worksheet not in sheets:
            raise InputError(f"{self.path}: no worksheet {self.worksheet!r}. {suggest(self.worksheet, sheets)}")
        headers = {name: self._find_header(rows) for name, rows in sheets.items()}
        fitting = [name for name, (count, *_) in headers.items() if count >= len(self.wanted) - len(self.optional)]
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
        options = ((count, len(row[1]) == len(first[-1][1]), row) for count, row in zip(counts, first, strict=True))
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
