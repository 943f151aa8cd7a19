"""The `table` format: a CSV, TSV or Parquet file with a row for each image."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Annotated

from pydantic import AfterValidator

from tasks.datasets.base import DatasetSpec, Manifest
from tasks.datasets.records import Record, build_manifest
from tasks.errors import InputError, suggest
from tasks.spec import Spec, SweepPath
from tasks.textfile import FALLBACK_ENCODING, read_text, require_file

_HEADINGS = {
    "image": ("image", "imagepath", "path", "filepath", "file", "filename"),
    "attr": ("attr", "attribute"),
    "obj": ("obj", "object"),
    "split": ("split", "set"),
}
_SEPARATORS = ",;\t| "
_HEADER_SEARCH_ROWS = 50
_PADDING = " \t\n\xa0\u200b\u202f\u3000"
_OTHER_KINDS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x1f\x8b": "compressed",
    b"<!doctype": "a web page",
    b"<html": "a web page",
}


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError(f"unknown encoding {name!r}. Try utf-8, cp1252 or shift_jis") from None
    return codecs.lookup(name).name


class Columns(Spec):
    """The table's own headings, where they are not the usual ones."""

    image: str | None = None
    attr: str | None = None
    obj: str | None = None
    split: str | None = None


class TableSpec(DatasetSpec):
    """A table at `path`. Image paths are relative to its folder, and every value is text."""

    path: SweepPath
    columns: Columns = Columns()
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None

    def load(self) -> Manifest:
        require_file(self.path, "the labels table")
        with self.path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"PAR1"):
            return build_manifest(self.path, self._parquet_records(), self.path.parent)
        for mark, kind in _OTHER_KINDS.items():
            if start.lstrip().lower().startswith(mark.lower()):
                raise InputError(f"{self.path}: this file is {kind}. Give the table as CSV, TSV or Parquet.")
        text, guessed = read_text(self.path, encoding=self.encoding)
        note = (
            f"{self.path}: not UTF-8, so read as {FALLBACK_ENCODING}. If that is wrong, set the dataset's `encoding`."
        )
        return build_manifest(self.path, self._text_records(text), self.path.parent, [note] if guessed else [])

    def _parquet_records(self) -> list[Record]:
        import polars as pl

        try:
            frame = pl.read_parquet(io.BytesIO(self.path.read_bytes()))
            columns = [frame[:, place].cast(pl.String).fill_null("") for place in self._places(frame.columns, "header")]
        except pl.exceptions.PolarsError as error:
            raise InputError(f"{self.path}: cannot read this Parquet file ({error}). Save it again.") from None
        rows = enumerate(zip(*columns, strict=True), start=1)
        return [Record(f"row {n}", *(value.strip(_PADDING) for value in row)) for n, row in rows if any(row)]

    def _text_records(self, text: str) -> list[Record]:
        separator, header_line, header = self._find_header(text)
        places = self._places(header, f"line {header_line}")
        records = []
        for line, row in self._rows(text, separator):
            if line <= header_line or row == header:
                continue
            if any(row[len(header) :]):
                raise InputError(
                    f"{self.path}, line {line}: {len(row)} values under {len(header)} headings. "
                    f"Put quotes around a value that holds {separator!r}, or add the missing heading."
                )
            if row[0].startswith("#") and not any(row[1:]):
                continue
            record = Record(f"line {line}", *(row[place] if place < len(row) else "" for place in places))
            if any("\n" in value for value in record):
                raise InputError(f"{self.path}, line {line}: a value runs over several lines. Close its quote.")
            records.append(record)
        return records

    def _find_header(self, text: str) -> tuple[str, int, list[str]]:
        """The separator and the early row that show the most of the wanted headings."""
        start = "\n".join(text.lstrip("\n").split("\n", _HEADER_SEARCH_ROWS)[:_HEADER_SEARCH_ROWS])
        start = text[: len(text) - len(text.lstrip("\n"))] + start
        options = [
            (sum(bool(self._matches(column, row)) for column in _HEADINGS), separator, line, row)
            for separator in _SEPARATORS
            for line, row in islice(self._rows(start, separator), _HEADER_SEARCH_ROWS)
        ]
        if not options:
            raise InputError(f"{self.path}: the table is empty. It needs the columns {', '.join(_HEADINGS)}.")
        return max(options, key=lambda option: option[0])[1:]

    def _rows(self, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
        """The rows that hold something, each with the line on which it starts."""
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
        """The places of the best heading for `column`."""
        given = getattr(self.columns, column)
        if given in header:
            return [place for place, heading in enumerate(header) if heading == given]
        headings = [_plain(heading) for heading in header]
        if given is None and column not in headings:
            return [place for place, heading in enumerate(headings) if heading in _HEADINGS[column]]
        return [place for place, heading in enumerate(headings) if heading == _plain(given or column)]

    def _places(self, header: Sequence[str], where: str) -> list[int]:
        places = []
        for column in _HEADINGS:
            found, wanted = self._matches(column, header), getattr(self.columns, column) or column
            fix = f"or name the right one in the sweep file with `columns: {{{column}: ...}}`"
            if not found:
                raise InputError(
                    f"{self.path}, {where}: no column {wanted!r}. Add that heading, {fix}. "
                    + suggest(wanted, [heading[:40] for heading in header[:20]])
                )
            if len(found) > 1:
                names = " and ".join(repr(header[place]) for place in found)
                raise InputError(f"{self.path}, {where}: {names} could each be {wanted!r}. Rename one, {fix}.")
            places.append(found[0])
        return places


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.lower())
