"""Reading named columns from a table, whatever its format and however it was saved. Every value is read as text."""

import csv
import posixpath
import re
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, islice
from pathlib import Path
from typing import Self

from tasks.datasets.typed_tables import ARROW_MARK, PARQUET_MARK, Row, arrow_rows, json_rows, worksheets
from tasks.errors import InputError, suggest
from tasks.textfile import lines_of, read_text

_SEPARATORS = ",;\t| "
_HEADER_SEARCH_ROWS = 50
_MOST_SHARED_VALUES = 10_000
_PADDING = " \t\n\xa0\u200b\u202f\u3000"


@dataclass(frozen=True)
class Sheet:
    """The contents of a table file.

    Attributes:
        header: The headings of the columns.
        columns: The values below each heading.
        unit: The word for a row's location: `line`, `row` or `entry`.
        numbers: The number of each row's line, row or entry.
        places: The index of each wanted column that the file has.
        warnings: What the user should know about how the file was read.
        other_worksheets: The worksheets of an Excel file that were not read. None for any other file.
    """

    header: list[str]
    columns: list[list[str]]
    unit: str
    numbers: "array[int]"
    places: dict[str, int]
    warnings: Sequence[str] = ()
    other_worksheets: Sequence[str] | None = None

    @classmethod
    def of(cls, header: list[str], rows: Iterable[Row], unit: str, places: dict[str, int]) -> Self:
        """Gather rows into columns. Equal values of a column share one string, which saves most of the memory."""
        columns, shared, numbers = [list[str]() for _ in header], [dict[str, str]() for _ in header], array("q")
        for number, row in rows:
            numbers.append(number)
            for column, known, value in zip(columns, shared, row + [""] * (len(header) - len(row)), strict=False):
                column.append(known.setdefault(value, value) if len(known) < _MOST_SHARED_VALUES else value)
        return cls(header, columns, unit, numbers, places)

    @property
    def rows(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each row's location, such as `line 7`, and its values."""
        return [(f"{self.unit} {n}", row) for n, row in zip(self.numbers, zip(*self.columns, strict=True), strict=True)]

    def where(self, flags: Sequence[bool]) -> Self:
        """Return the sheet with only the rows whose flag is true."""
        columns = [list(compress(column, flags)) for column in self.columns]
        return replace(self, columns=columns, numbers=array("q", compress(self.numbers, flags)))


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
    """

    path: Path
    wanted: Mapping[str, Sequence[str]]
    given: Mapping[str, str] | None = None
    optional: Collection[str] = ()
    encoding: str | None = None
    worksheet: str | None = None

    def read(self) -> Sheet:
        """Read the file.

        Raises:
            InputError: If the file is malformed, or a column is missing or ambiguous.
        """
        with self.path.open("rb") as file:
            mark = file.read(4)
        if mark in (PARQUET_MARK, ARROW_MARK):
            return self._from_rows("row", arrow_rows(self.path))
        if mark == b"PK\x03\x04":
            return self._workbook()
        notes: list[str] = []
        text = read_text(self.path, notes, encoding=self.encoding)
        is_json = re.match(r'\s*(\[\s*)?\{\s*"', text)
        sheet = self._from_rows(*json_rows(self.path, text)) if is_json else self._delimited(text)
        advice = " Or name its encoding in the dataset's key `encoding`." if self.given is not None else ""
        return replace(sheet, warnings=[note + advice for note in notes])

    def _delimited(self, text: str) -> Sheet:
        """Read a table whose values are separated by commas, tabs or the like."""
        separator, header_line, header = self._find_header(text)
        places = self._column_indices(header, f"line {header_line}")

        def rows(start: int) -> Iterator[Row]:
            return (row for row in self._rows(text, separator) if row[0] >= start)

        def checked(body: Iterable[Row]) -> Iterator[Row]:
            for line, row in body:
                if row == header or (row[0].startswith("#") and not any(row[1:])):
                    continue
                if any(row[len(header) :]):
                    raise InputError(
                        f"{self.path}, line {line}: {len(row)} values under {len(header)} headings. "
                        f"Put quotes around a value that holds {separator!r}, or add the missing heading."
                    )
                if any("\n" in row[place] for place in places.values() if place < len(row)):
                    raise InputError(f"{self.path}, line {line}: a value runs over several lines. Close its quote.")
                yield line, row

        filled_lines = (line for line in lines_of(text) if line.strip(_PADDING + separator + '"'))
        if '"' in text and sum(1 for _ in rows(0)) != sum(1 for _ in filled_lines):
            self._refuse_open_quotes(text.split("\n"), separator, list(rows(header_line)), places)
        # R writes row numbers without a heading.
        skip = all(len(row) == len(header) + 1 and row[0].isdecimal() and row[-1] for _, row in rows(header_line + 1))
        return Sheet.of(header, checked((line, row[skip:]) for line, row in rows(header_line + 1)), "line", places)

    def _refuse_open_quotes(
        self, lines: Sequence[str], separator: str, body: Sequence[tuple[int, list[str]]], places: Mapping[str, int]
    ) -> None:
        """Raise an `InputError` if an unclosed quote makes one value absorb the rows below it.

        A properly quoted value that runs over several lines, such as a caption, is allowed.
        """
        ends = [line - 1 for line, _ in body[1:]] + [len(lines)]
        spans = [
            (line, end)
            for (line, _), end in zip(body, ends, strict=False)
            if any(later.strip(_PADDING + separator + '"') for later in lines[line:end])
        ]
        if not spans:
            return
        # A line counts as a row, not as prose, if its file name has a suffix that occurs in the table, or if most of
        # its wanted values occur in their columns.
        known = {(p, _suffix_or_value(row[p])) for _, row in body for p in places.values() if any(row[p : p + 1])}

        def is_row(line: str) -> bool:
            values = [value.strip(_PADDING + '"') for value in line.split(separator)]
            if len(values) <= max(places.values()):
                return False
            fits = [(place, _suffix_or_value(values[place])) in known for place in places.values()]
            return fits[0] or 2 * sum(fits) > len(fits)  # the first wanted column is the image's

        for line, end in spans:
            row_lines = [f"{text}\n" for text in lines[line - 1 : end]]
            try:
                next(csv.reader(row_lines, delimiter=separator, skipinitialspace=True, strict=True))
                is_open = sum(map(is_row, row_lines)) > 1
            except csv.Error:
                is_open = True
            if is_open:
                raise InputError(
                    f"{self.path}, line {line}: a value runs over several lines, and takes in the rows below. Close "
                    'its quote; a quote that belongs to the text is written "" inside quotes.'
                )

    def _from_rows(self, unit: str, rows: Iterable[Row], *, search: int = 1) -> Sheet:
        """Build the sheet from a typed table's rows. The header is the best of the first `search` filled ones."""
        filled = ((number, values) for number, row in rows if any(values := [value.strip(_PADDING) for value in row]))
        if not (first := list(islice(filled, search))):
            raise self._empty()
        start = max(range(len(first)), key=lambda place: self._count_wanted(first[place][1]))
        number, header = first[start]
        places = self._column_indices(header, f"{unit} {number}" if number else "header")
        return Sheet.of(header, (row for row in chain(first[start:], filled) if row[1] != header), unit, places)

    def _workbook(self) -> Sheet:
        """Read the named worksheet of an Excel file, or else the only one that has the wanted columns."""
        sheets = worksheets(self.path)
        if self.worksheet and self.worksheet not in sheets:
            raise InputError(f"{self.path}: no worksheet {self.worksheet!r}. {suggest(self.worksheet, sheets)}")
        counts = {
            name: max((self._count_wanted(row) for _, row in rows[:_HEADER_SEARCH_ROWS]), default=0)
            for name, rows in sheets.items()
        }
        fitting = [name for name, count in counts.items() if count >= len(self.wanted) - len(self.optional)]
        if len(fitting) > 1 and not self.worksheet:
            raise InputError(
                f"{self.path}: the worksheets {' and '.join(map(repr, fitting))} could each hold the labels. Name one "
                "with the dataset's key `sheet`."
            )
        name = self.worksheet or max(counts, key=counts.__getitem__, default="")
        sheet = self._from_rows("row", sheets.get(name, []), search=_HEADER_SEARCH_ROWS)
        return replace(sheet, other_worksheets=[other for other, rows in sheets.items() if other != name and rows])

    def _count_wanted(self, row: Sequence[str]) -> int:
        """Return how many of the wanted columns a row has a heading for."""
        return sum(bool(self._matches(column, row)) for column in self.wanted)

    def _empty(self) -> InputError:
        needed = ", ".join(column for column in self.wanted if column not in self.optional)
        return InputError(f"{self.path}: the table is empty. It needs the columns {needed}.")

    def _find_header(self, text: str) -> tuple[str, int, list[str]]:
        """Return the separator, and the header's line number and headings.

        Every separator is tried on the first rows of the file. The row with the most wanted headings is the header.
        """
        blank = len(text) - len(text.lstrip("\n"))
        start = "".join(islice(lines_of(text), blank + _HEADER_SEARCH_ROWS))
        options = []
        for separator in _SEPARATORS:
            rows = list(islice(self._rows(start, separator), _HEADER_SEARCH_ROWS))
            for line, row in rows:  # a title may hold the same words, so ties go to a row as wide as the data
                options.append(((self._count_wanted(row), len(rows[-1][1]) == len(row)), separator, line, row))
        if not options:
            raise self._empty()
        return max(options, key=lambda option: option[0])[1:]

    def _rows(self, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
        """Yield the starting line number and the values of each non-empty row."""
        reader = csv.reader(lines_of(text), delimiter=separator, skipinitialspace=True)
        line = 1
        try:
            for row in reader:
                if any(values := [value.strip(_PADDING) for value in row]):
                    yield line, values
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {line}: {error}. Is a quote left open?") from None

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
        places = {}
        for column in self.wanted:
            found, given = self._matches(column, header), (self.given or {}).get(column)
            fix = (
                ""
                if self.given is None
                else f", or name the right one in the sweep file with `columns: {{{column}: ...}}`"
            )
            if not found and (column not in self.optional or (given and column == "split")):
                raise InputError(
                    f"{self.path}, {where}: no column {given or column!r}. Add that heading{fix}. "
                    + suggest(given or column, [heading[:40] for heading in header[:20]])
                )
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
