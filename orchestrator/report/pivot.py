"""The frame of results, which has a row for each number, and the pivot that makes a table of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import polars as pl

from orchestrator.report.document import Column, Entry, Table
from orchestrator.runs.scores import Estimate, Score
from tasks.study.tasks import TASKS

Number = dict[str, Any]  # a row of the frame of results

# The columns that hold measurements. The last four are those of a comparison.
MEASURED = ("value", "low", "high", "spread", "paper", "other", "difference", "difference_low", "difference_high")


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
    numbers: pl.DataFrame,
    rows: Mapping[str, str],
    columns: Sequence[str],
    digits: Digits,
    *,
    titles: Mapping[str, Mapping[str, str]] = {},
    empty: str = "",
) -> Table:
    """Arrange numbers in an untitled table. The values of each axis keep the order in which they first appear.

    Args:
        numbers: The frame of results, with at most one number for each place.
        rows: The frame's columns that label the rows, each with its heading. One that is all blank is not shown.
        columns: The frame's columns that head the table's columns, outermost first.
        digits: How to write the numbers.
        titles: For some of the frame's columns, what to show in place of each value.
        empty: What a place without a number shows.
    """
    found, first = numbers.to_dicts(), pl.col("index").min()
    places = numbers.with_row_index().with_columns(head=first.over(columns).cast(pl.String))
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
