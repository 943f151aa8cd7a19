"""Reading named columns from a CSV, TSV or Parquet file, however it was saved. Every value is read as text."""

import csv
import io
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tasks.errors import InputError, suggest
from tasks.textfile import read_text

_SEPARATORS = ",;\t| "
_HEADER_SEARCH_ROWS = 50
_PADDING = " \t\n\xa0\u200b\u202f\u3000"

Row = tuple[str, list[str]]  # a row's location in the file, such as `line 7`, and its values


@dataclass(frozen=True)
class Sheet:
    """The contents of a table file.

    Attributes:
        header: The headings of the columns.
        rows: The rows below the header. Each has a value for every heading.
        places: The index of each wanted column that the file has.
        warnings: What the user should know about how the file was read.
    """

    header: list[str]
    rows: list[Row]
    places: dict[str, int]
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class SheetReader:
    """A reader that finds the wanted columns in a table file.

    Attributes:
        path: The file to read.
        wanted: Each column's name, and the other headings that may stand for it. The image column comes first.
        given: The headings that the user named, by column. None if the dataset's format has no `columns` key.
        optional: The columns that may be absent.
        encoding: The text encoding that the user named, or None to detect the encoding.
    """

    path: Path
    wanted: Mapping[str, Sequence[str]]
    given: Mapping[str, str] | None = None
    optional: Collection[str] = ()
    encoding: str | None = None

    def read(self) -> Sheet:
        """Read the file.

        Raises:
            InputError: If the file is malformed, or a column is missing or ambiguous.
        """
        with self.path.open("rb") as file:
            if file.read(4) == b"PAR1":
                return self._parquet()
        notes: list[str] = []
        text = read_text(self.path, notes, encoding=self.encoding)
        separator, header_line, header = self._find_header(text)
        places, rows = self._column_indices(header, f"line {header_line}"), []
        found = list(self._rows(text, separator))
        self._refuse_open_quotes(text.split("\n"), separator, [row for row in found if row[0] >= header_line], places)
        body = [(line, row) for line, row in found if line > header_line]
        if all(len(row) == len(header) + 1 and row[0].isdecimal() and row[-1] for _, row in body):
            body = [(line, row[1:]) for line, row in body]  # drop the row numbers that R writes without a heading
        for line, row in body:
            if row == header or (row[0].startswith("#") and not any(row[1:])):
                continue
            if any(row[len(header) :]):
                raise InputError(
                    f"{self.path}, line {line}: {len(row)} values under {len(header)} headings. "
                    f"Put quotes around a value that holds {separator!r}, or add the missing heading."
                )
            row += [""] * (len(header) - len(row))
            if any("\n" in row[place] for place in places.values()):
                raise InputError(f"{self.path}, line {line}: a value runs over several lines. Close its quote.")
            rows.append((f"line {line}", row))
        advice = " Or name its encoding in the dataset's key `encoding`." if self.given is not None else ""
        return Sheet(header, rows, places, [note + advice for note in notes])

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
            own = [f"{text}\n" for text in lines[line - 1 : end]]
            try:
                next(csv.reader(own, delimiter=separator, skipinitialspace=True, strict=True))
                is_open = sum(map(is_row, own)) > 1
            except csv.Error:
                is_open = True
            if is_open:
                raise InputError(
                    f"{self.path}, line {line}: a value runs over several lines, and takes in the rows below. Close "
                    'its quote; a quote that belongs to the text is written "" inside quotes.'
                )

    def _parquet(self) -> Sheet:
        import polars as pl

        try:
            frame = pl.read_parquet(io.BytesIO(self.path.read_bytes()))
            places = self._column_indices(frame.columns, "header")
            columns = [
                column.cast(pl.String).fill_null("")
                if place in places.values() or column.dtype in (pl.String, pl.Categorical)
                else [""] * len(frame)
                for place, column in enumerate(frame)
            ]
        except pl.exceptions.PolarsError as error:
            raise InputError(f"{self.path}: cannot read this Parquet file ({error}). Save it again.") from None
        rows = enumerate(zip(*columns, strict=True), start=1)
        return Sheet(
            frame.columns, [(f"row {n}", [v.strip(_PADDING) for v in row]) for n, row in rows if any(row)], places
        )

    def _find_header(self, text: str) -> tuple[str, int, list[str]]:
        """Return the separator, and the header's line number and headings.

        Every separator is tried on the first rows of the file. The row with the most wanted headings is the header.
        """
        start = "\n".join(text.lstrip("\n").split("\n", _HEADER_SEARCH_ROWS)[:_HEADER_SEARCH_ROWS])
        start = text[: len(text) - len(text.lstrip("\n"))] + start
        options = []
        for separator in _SEPARATORS:
            rows = list(islice(self._rows(start, separator), _HEADER_SEARCH_ROWS))
            for line, row in rows:  # a title may hold the same words, so ties go to a row as wide as the data
                found = sum(bool(self._matches(column, row)) for column in self.wanted)
                options.append(((found, len(rows[-1][1]) == len(row)), separator, line, row))
        if not options:
            raise InputError(f"{self.path}: the table is empty. It needs the columns {', '.join(self.wanted)}.")
        return max(options, key=lambda option: option[0])[1:]

    def _rows(self, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
        """Yield the starting line number and the values of each non-empty row."""
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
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
        headings = [_normalised(heading) for heading in header]
        if given is None and _normalised(column) not in headings:
            return [place for place, heading in enumerate(headings) if heading in self.wanted[column]]
        return [place for place, heading in enumerate(headings) if heading == _normalised(given or column)]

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
            if not found and (given or column not in self.optional):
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


def _normalised(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.lower())


def _suffix_or_value(value: str) -> str:
    """Return the suffix of a value that looks like a file name, and any other value unchanged."""
    return posixpath.splitext(value)[1].strip(".") or value
