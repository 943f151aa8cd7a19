"""Escapes users' text, so that it cannot control a terminal or run as a formula in a spreadsheet."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console, RenderableType

# Control characters, line separators, bidirectional controls, and lone surrogates, which no encoding can write.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Return text as one line that is safe to print, with each control character written as an escape sequence."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def inert_lines(text: str) -> str:
    """Escape the control characters of a text as `inert` does, but keep its line breaks."""
    return "\n".join(map(inert, text.split("\n")))


def csv_text(columns: Sequence[str], records: Iterable[Mapping[str, Any]]) -> str:
    """Return records as CSV. Text that starts like a formula gets an apostrophe, so that no spreadsheet runs it."""

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return ("'" if value.lstrip().startswith(("=", "+", "-", "@")) else "") + inert(value)

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(cell, columns))
    writer.writerows([cell(record.get(name)) for name in columns] for record in records)
    return text.getvalue()


def plain_console(*, stderr: bool = False, width: int | None = None, styled: bool | None = None) -> Console:
    """Return a Rich console that interprets no markup or emoji codes. By default, it is `styled` on a terminal."""
    return Console(stderr=stderr, width=width, force_terminal=styled, markup=False, emoji=False, highlight=False)


def plain_text(table: RenderableType, *, styled: bool = False) -> str:
    """Lay out a Rich table as text, without styles unless `styled`, in lines that are as long as they need to be."""
    console = plain_console(width=sys.maxsize, styled=styled)
    with console.capture() as captured:
        console.print(table)
    return re.sub(r"(?m) +$", "", captured.get())
