"""The key `where`, which keeps those rows of a table that have certain values."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from tasks.datasets.labels import tidy_label
from tasks.datasets.sheet import Sheet, plain_heading
from tasks.datasets.typed_tables import as_text
from tasks.errors import InputError, first_few, suggest


def _values(given: Any) -> list[str]:
    values = given if isinstance(given, list | tuple) else [given]
    if not values or not all(isinstance(value, str | int | float) for value in values):
        raise ValueError("expected a value or a list of values, as in {season: [summer, fall]}")
    return list(map(as_text, values))


Where = dict[str, Annotated[tuple[str, ...], BeforeValidator(_values)]]


def plain_value(value: str) -> str:
    """Return a value as it is compared: in lower case, and without the `.0` that pandas adds to whole numbers."""
    return tidy_label(value).lower().removesuffix(".0")


def keep_rows(sheets: Sequence[Sheet], where: Mapping[str, Sequence[str]], origin: Path) -> list[Sheet]:
    """Return a dataset's tables with only the rows that have one of the listed values in each named column.

    Raises:
        InputError: If a column or a value does not occur, which is probably a slip, or if no row is left.
    """
    kept = list(sheets)
    for column, values in where.items():
        places = [column_place(sheet, column, origin) for sheet in sheets]
        cells = {cell for sheet, place in zip(sheets, places, strict=True) for cell in sheet.columns[place]}
        plain = {cell: plain_value(cell) for cell in cells}
        wanted, present = set(map(plain_value, values)), set(plain.values())
        if absent := [value for value in values if plain_value(value) not in present]:
            hint = suggest(absent[0], sorted(cells)) if len(cells) <= 50 else ""
            raise InputError(
                f"{origin}: `where` asks for {absent[0]!r} in {column!r}, which no row has. {hint}".strip()
            )
        kept = [
            sheet.where([plain[cell] in wanted for cell in sheet.columns[place]])
            for sheet, place in zip(kept, places, strict=True)
        ]
        loose = set(map(_letters_of, wanted))
        if near := sorted(repr(cell) for cell in cells if plain[cell] not in wanted and _letters_of(cell) in loose):
            warning = f"{origin}: `where` leaves out rows whose {column!r} is nearly as asked:{first_few(near)}"
            kept[0] = replace(kept[0], warnings=[*kept[0].warnings, warning])
    if where and not any(sheet.numbers for sheet in kept):
        raise InputError(f"{origin}: no row has all the values that `where` asks for. Ask for fewer.")
    return kept


def _letters_of(value: str) -> str:
    """Return a value's letters and digits alone, in their plain lower-case forms."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", value).lower()))


def column_place(sheet: Sheet, column: str, origin: Path) -> int:
    """Return the index of the column with a heading, or with a role such as `attr`."""
    if column in sheet.header:
        return sheet.header.index(column)
    places = sheet.places | {plain_heading(heading): place for place, heading in enumerate(sheet.header)}
    if (place := places.get(plain_heading(column))) is None:
        raise InputError(
            f"{origin}: `where` names the column {column!r}, which it lacks. {suggest(column, sheet.header)}"
        )
    return place
