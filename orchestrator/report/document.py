"""The content of a report, independent of the output format.

All text here is unescaped, and much of it comes from the user, so each format must escape it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, Self

from orchestrator.runs.scores import Estimate

Mark = Literal["", "tied", "best", "overall", "differs"]

LEGEND = {
    "overall": "clearly best of its table",
    "best": "clearly best of its row (with one method, of its model)",
    "tied": "among the best there, of which none is clearly ahead",
    "differs": "a clear difference",
}
CLEARLY = "Clearly means that the 95% interval of the difference excludes 0."


class Quoted(str):
    """The name of a method whose figures are quoted from the source `cite`. As plain text, it says so."""

    name: str
    cite: str

    def __new__(cls, name: str, cite: str) -> Self:
        text = super().__new__(cls, f"{name} [{cite}] (quoted)" if cite else f"{name} (quoted)")
        text.name, text.cite = name, cite
        return text


@dataclass(frozen=True)
class Entry:
    """One entry of a table: a number with its interval and mark, or a word such as `failed`.

    With `is_text`, it holds a user's words, which must be escaped.
    """

    text: str = ""
    interval: str = ""
    mark: Mark = ""
    is_text: bool = False


@dataclass(frozen=True)
class Column:
    """A column called `name`, under the heading `group`. If a table is split to fit, each `part` stays together."""

    name: str
    group: str = ""
    part: str = ""


@dataclass(frozen=True)
class Table:
    """One table of a report.

    Attributes:
        title: The table's title.
        about: A subtitle that names what all rows share.
        headings: The headings of the label columns.
        columns: The columns of entries.
        rows: Each row's labels, of which the first is usually the model, and its entries.
        records: The table's content with one record per number, for CSV.
        is_ranking: Whether the rows are in order of merit, rather than grouped by their first label.
        is_headed: Whether a terminal must show the heading of every label column, and not only of the first.
    """

    title: str
    about: str
    headings: Sequence[str]
    columns: Sequence[Column]
    rows: Sequence[tuple[Sequence[str], Sequence[Entry]]]
    records: Sequence[Mapping[str, Any]] = ()
    is_ranking: bool = False
    is_headed: bool = False

    def groups(self) -> list[tuple[str, int]]:
        """Return each group heading with the number of columns that it spans, or nothing if no column has a group."""
        spans = [(group, len(list(members))) for group, members in groupby(column.group for column in self.columns)]
        return spans if any(group for group, _ in spans) else []

    def labels(self) -> list[list[str]]:
        """Return each row's labels, leaving the first blank where it repeats the row above."""
        rows = [labels for labels, _ in self.rows]
        if len(self.headings) == 1 or self.is_ranking:
            return list(map(list, rows))
        return [["" if n and rows[n - 1][0] == row[0] else row[0], *row[1:]] for n, row in enumerate(rows)]

    def narrowed(self, places: Sequence[int]) -> Self:
        """Return the table with only the columns that have these indices."""
        rows = [(labels, [entries[place] for place in places]) for labels, entries in self.rows]
        return replace(self, columns=[self.columns[place] for place in places], rows=rows)


@dataclass(frozen=True)
class Point:
    """A bullet point, with lines of detail below it."""

    text: str
    details: Sequence[str] = ()


@dataclass(frozen=True)
class Section:
    """Bullet points, followed by tables and then notes. A `summary` section is put where the reader looks first."""

    title: str
    points: Sequence[Point] = ()
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()
    summary: bool = False

    def marks(self) -> list[str]:
        """Return the marks that the section's tables use, in the order of the legend."""
        used = {entry.mark for table in self.tables for _, entries in table.rows for entry in entries}
        return [mark for mark in LEGEND if mark in used]


@dataclass(frozen=True)
class Document:
    """A whole report.

    Attributes:
        title: The sweep's name.
        status: How many cells the run has, and how many of them lack a result.
        sections: The sections, with the most important first.
        intervals: Whether every format shows the 95% intervals in its tables.
        closing: A last line, which says what a brief report leaves out.
    """

    title: str
    status: str
    sections: Sequence[Section]
    intervals: bool
    closing: str = ""


@dataclass(frozen=True)
class Digits:
    """Formats numbers with `decimals` places. A `statistic` smaller than 1 gets `decimals + 1` significant digits."""

    decimals: int = 2

    def number(self, value: float, *, statistic: bool = False, signed: bool = False) -> str:
        form = f"#.{self.decimals + 1}g" if statistic and abs(value) < 1 else f"z.{self.decimals}f"
        return format(value, f"+{form}" if signed else form)

    def interval(self, estimate: Estimate) -> str:
        if estimate.low is None or estimate.high is None:
            return ""
        return f"[{self.number(estimate.low)}, {self.number(estimate.high)}]"

    def estimate(self, estimate: Estimate) -> str:
        return f"{self.number(estimate.value)} {self.interval(estimate)}".rstrip()
