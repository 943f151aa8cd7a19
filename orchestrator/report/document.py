"""A report's content, in no format yet. All its text is plain, and much of it is the user's: formats escape it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from orchestrator.runs.scores import Estimate

Mark = Literal["", "tied", "best", "overall", "differs"]

LEGEND = {
    "overall": "clearly best of its table",
    "best": "clearly best of its row (with one method, of its model)",
    "tied": "among the best there, of which none is clearly ahead",
    "differs": "a clear difference",
}
CLEARLY = "Clearly means that the 95% bootstrap interval of the difference excludes 0."


@dataclass(frozen=True)
class Entry:
    """A number with its interval, or a word such as `failed`."""

    text: str = ""
    interval: str = ""
    mark: Mark = ""


@dataclass(frozen=True)
class Column:
    """A `name` under the heading `group`. Where width is short, the columns of one `part` stay together."""

    name: str
    group: str = ""
    part: str = ""


@dataclass(frozen=True)
class Table:
    """Rows of labels, of which the first is the model, and of entries. `records` hold the same, one number each."""

    title: str
    about: str
    headings: Sequence[str]
    columns: Sequence[Column]
    rows: Sequence[tuple[Sequence[str], Sequence[Entry]]]
    records: Sequence[Mapping[str, Any]] = ()

    def groups(self) -> list[tuple[str, int]]:
        """Each heading over the columns' names, and how many it spans; none if there is no such heading."""
        spans = [(group, len(list(members))) for group, members in groupby(column.group for column in self.columns)]
        return spans if any(group for group, _ in spans) else []

    def labels(self) -> list[list[str]]:
        """Each row's labels, with a model named only in its first row."""
        rows = [labels for labels, _ in self.rows]
        return [["" if n and rows[n - 1][0] == row[0] else row[0], *row[1:]] for n, row in enumerate(rows)]


@dataclass(frozen=True)
class Point:
    """A statement, and its details."""

    text: str
    details: Sequence[str] = ()


@dataclass(frozen=True)
class Section:
    """Statements, then tables, then small print. A `summary` goes where the eye falls first."""

    title: str
    points: Sequence[Point] = ()
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()
    summary: bool = False

    def marks(self) -> list[str]:
        """Those that its tables use."""
        used = {entry.mark for table in self.tables for _, entries in table.rows for entry in entries}
        return [mark for mark in LEGEND if mark in used]


@dataclass(frozen=True)
class Document:
    """A whole report. With `intervals`, every format shows them in the tables."""

    title: str
    status: str
    sections: Sequence[Section]
    intervals: bool


@dataclass(frozen=True)
class Digits:
    """How numbers are written: with `decimals`, and a `statistic` under 1 with one significant digit more."""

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
