"""CSV in which users' text stays text."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from orchestrator.terminal.text import inert


def csv_text(columns: Sequence[str], records: Iterable[Mapping[str, Any]]) -> str:
    """A spreadsheet would run a text that starts like a formula, so that gets an apostrophe."""

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return ("'" if value.lstrip().startswith(("=", "+", "-", "@")) else "") + inert(value)

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([cell(record.get(name)) for name in columns] for record in records)
    return text.getvalue()
