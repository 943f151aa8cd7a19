"""The content of a report, independent of the output format, and the pivot that makes a table of numbers.

All text here is unescaped, and much of it comes from the user, so each format must escape it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import groupby
from typing import Any, NamedTuple, Self

import polars as pl

from orchestrator.runs.scores import Estimate, Score
from tasks.study.tasks import TASKS

# The marks of a report's entries. `orch table` has only the mark `highest`, which says nothing about significance.
LEGEND = {
    "overall": "significantly ahead of all others in its table",
    "best": "significantly ahead of all others in its row (with one method, of its model)",
    "tied": "not significantly behind any of those",
    "differs": "a significant difference",
}
SIGNIFICANT = "A difference is significant if its paired interval excludes 0."
Number = dict[str, Any]  # a row of the frame of results, which has one for each number
# The columns that hold measurements. The last four are those of a comparison.
MEASURED = ("value", "low", "high", "spread", "paper", "other", "difference", "difference_low", "difference_high")


class Entry(NamedTuple):
    """A number in a table with its interval and mark, or a word such as `failed`. It never holds a user's text.

    `number` is the row of the frame of results that it shows, if any.
    """

    text: str = ""
    interval: str = ""
    mark: str = ""
    number: Mapping[str, Any] = {}


class Column(NamedTuple):
    """A column called `name`, under any `outer` headings."""

    name: str
    outer: tuple[str, ...] = ()

    @property
    def group(self) -> str:
        """The outer headings as one."""
        return ", ".join(self.outer)


@dataclass(frozen=True)
class Table:
    """One table.

    Attributes:
        title: The table's title.
        about: A subtitle that names what all rows share.
        columns: The headings of all columns.
        rows: The cells of each row. A column holds either texts or entries. The leading texts label the row.
        records: The table's content with one record per number, for CSV.
        is_grouped: Whether the rows are grouped by their first label, so that it need not be repeated.
        quoted: The name and the source of each label that stands for figures from another paper.
    """

    title: str
    about: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[str | Entry]]
    records: Sequence[Mapping[str, Any]] = ()
    is_grouped: bool = False
    quoted: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, title: str, about: str, rows: Sequence[Mapping[str, str | Entry]]) -> Self:
        """Build a table from each row's cells by heading. A column with nothing in it is left out."""
        headings = dict.fromkeys(name for row in rows for name in row)
        used = [name for name in headings if any(row[name] not in ("", Entry()) for row in rows)]
        return cls(title, about, list(map(Column, used)), [[row[name] for name in used] for row in rows])

    def texts(self) -> list[bool]:
        """Return whether each column holds texts."""
        return [isinstance(cell, str) for cell in self.rows[0]]

    def groups(self) -> list[tuple[str, int]]:
        """Return each group heading with the number of columns that it spans, or nothing if no column has a group."""
        spans = [(group, len(list(members))) for group, members in groupby(column.group for column in self.columns)]
        return spans if any(group for group, _ in spans) else []

    def shown_rows(self) -> Iterator[Sequence[str | Entry]]:
        """Yield the rows, with the first label blank where it only repeats the group's."""
        for above, row in zip([[None], *self.rows], self.rows, strict=False):
            yield ["", *row[1:]] if self.is_grouped and above[0] == row[0] else row

    def pieces(self, width: int, widths: Sequence[int] = ()) -> Iterator[Self]:
        """Split the table into ones that are at most `width` wide, given its columns' `widths`, which default to 1.

        Each piece repeats the labels, and the columns of a group stay together if they fit.
        """
        labels = list(range([*self.texts(), False].index(False)))
        pieces, widths = [labels.copy()], widths or [1] * len(self.columns)
        for _, members in groupby(range(len(labels), len(widths)), lambda place: self.columns[place].group or place):
            group = list(members)
            for place in group:
                needed = group if place == group[0] else [place]
                if pieces[-1] != labels and sum(widths[each] for each in (*pieces[-1], *needed)) > width:
                    pieces.append(labels.copy())
                pieces[-1].append(place)
        for places in pieces:
            rows = [[row[place] for place in places] for row in self.rows]
            yield replace(self, columns=[self.columns[place] for place in places], rows=rows)


class Point(NamedTuple):
    """A bullet point, with lines of detail below it."""

    text: str
    details: Sequence[str] = ()


@dataclass(frozen=True)
class Section:
    """Bullet points, followed by tables and then notes. A `summary` section is put where the reader looks first.

    A page also shows its `pictures`, which are wrongly predicted images, each with any `jpeg` of its thumbnail.
    """

    title: str
    points: Sequence[Point] = ()
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()
    summary: bool = False
    pictures: Sequence[Mapping[str, Any]] = ()

    def legend(self) -> dict[str, str]:
        """Return the marks that the section's tables use, each with its meaning."""
        used = {cell.mark for table in self.tables for row in table.rows for cell in row if isinstance(cell, Entry)}
        return {mark: meaning for mark, meaning in LEGEND.items() if mark in used}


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
    intervals: bool = False
    closing: str = ""


def number_of(score: Score, metric: str) -> Number:
    """Return one metric of a score as a row of `metrics.parquet`, plus its `spread`, `status` and an empty `mark`."""
    known = {**score.about, **score.chosen, "metric": metric}
    known |= zip(Estimate._fields, score.estimate(metric) or (), strict=False)
    more = {"spread": score.spread(metric), "status": score.state, "mark": ""}
    return {name: known.get(name) for name in score.run.metrics.columns} | more


def frame_of(numbers: Iterable[Number]) -> pl.DataFrame:
    """Return the frame of some numbers."""
    floats = dict.fromkeys(("value", "low", "high", "spread"), pl.Float64)
    return pl.DataFrame(list(numbers), schema_overrides=floats, infer_schema_length=None, strict=False)


@dataclass(frozen=True)
class Digits:
    """Writes numbers with `decimals` places."""

    decimals: int = 2

    def number(self, value: float, task: str | None = None, *, signed: bool = False) -> str:
        """Write a number. In a `task` that has statistics and not percentages, a small one keeps its precision."""
        is_small = task and not TASKS[task].predicts and abs(value) < 1
        form = f"#.{self.decimals + 1}g" if is_small else f"z.{self.decimals}f"
        return format(value, f"+{form}" if signed else form)

    def interval(self, low: float | None, high: float | None) -> str:
        return "" if low is None or high is None else f"[{self.number(low)}, {self.number(high)}]"

    def estimate(self, estimate: Estimate) -> str:
        return f"{self.number(estimate.value)} {self.interval(estimate.low, estimate.high)}".rstrip()

    def entry(self, number: Number) -> Entry:
        """Return a number's entry in a table: its value and any spread, or `failed`, `pending` or `-` (undefined)."""
        if number["value"] is None:
            return Entry("-" if number["status"] == "done" else number["status"])
        text = self.number(number["value"], number["task"], signed=bool(number.get("is_difference")))
        if number["spread"] is not None:
            text += f"±{self.number(number['spread'], number['task'])}"
        return Entry(text, self.interval(number["low"], number["high"]), number["mark"], number)

    def rounded(self, number: Mapping[str, Any]) -> Number:
        """Return a number with its measurements rounded, for CSV."""
        measured = (name for name in MEASURED if number.get(name) is not None)
        return {**number, **{name: Decimal(self.number(number[name], number["task"])) for name in measured}}


def pivot(
    numbers: Iterable[Number],
    rows: Mapping[str, str],
    columns: Sequence[str],
    digits: Digits,
    *,
    titles: Mapping[str, Mapping[str, str]] = {},
    empty: str = "",
) -> Table:
    """Arrange numbers in an untitled table. The values of each axis keep the order in which they first appear.

    Args:
        numbers: Rows of the frame of results, with at most one number for each place.
        rows: The frame's columns that label the rows, each with its heading. One that is all blank is not shown.
        columns: The frame's columns that head the table's columns, outermost first.
        digits: How to write the numbers.
        titles: For some of the frame's columns, what to show in place of each value.
        empty: What a place without a number shows.
    """
    found, first = list(numbers), pl.col("index").min()
    places = frame_of(found).with_row_index().with_columns(head=first.over(columns).cast(pl.String))
    heads = places.sort([first.over(axis) for axis in columns])["head"].unique(maintain_order=True)
    wide = places.sort([first.over(axis) for axis in rows]).pivot("head", index=list(rows), values="index")

    def title(number: Number, axis: str) -> str:
        return titles.get(axis, {}).get(number[axis], number[axis])

    labels = [axis for axis in rows if any(title(number, axis) for number in found)]
    headings = [Column(rows[axis]) for axis in labels]
    for head in heads:
        *outer, name = filter(None, (title(found[int(head)], axis) for axis in columns))
        headings.append(Column(name, tuple(outer)))
    body: list[list[str | Entry]] = [
        [title(row, axis) for axis in labels]
        + [Entry(empty) if row[head] is None else digits.entry(found[row[head]]) for head in heads]
        for row in wide.to_dicts()
    ]
    return Table("", "", headings, body, is_grouped=len(labels) > 1)
