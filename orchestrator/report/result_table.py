"""One table of results for publication, in each of its formats. This is what `orch table` writes."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import polars as pl

from orchestrator.escaping import csv_text
from orchestrator.report.added_numbers import Added, dataset_means, title_of
from orchestrator.report.document import Column, Digits, Table
from orchestrator.report.formats.latex import tabular
from orchestrator.report.formats.markdown import markdown_table
from orchestrator.report.formats.terminal import table_text
from orchestrator.report.layout import Layout, arrange
from orchestrator.report.pivot import METRIC, Key, Number, Pivot, Place
from orchestrator.report.titles import axis_title, metric_title
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import Score, grouped, ranked
from tasks.errors import InputError, counted, suggest
from tasks.study.axes import AXES, CATEGORIES
from tasks.study.methods import method_entry

_BEST = ("column", "row", "none")
# Numbers compete for bold only if they agree on these, as they otherwise answer different questions.
_SAME_QUESTION = ("dataset", "task", "world", *(name for name, axis in AXES.items() if axis.selects or axis.repeats))


class ResultTable:
    """A table with one number in each place. Printing it gives plain text.

    Attributes:
        notes: What a reader must be told that the table does not show, such as that its numbers are means.

    Raises:
        InputError: If the layout does not fit the runs.
    """

    def __init__(self, runs: Sequence[Run], layout: Layout) -> None:
        if layout.best not in (None, *_BEST):
            raise InputError(f"--best {layout.best}: unknown value. {suggest(str(layout.best), _BEST)}")
        self._layout, self._digits = layout, Digits(layout.decimals)
        self._row_axes, self._column_axes, numbers, notes = arrange(runs, layout)
        axes = [*self._row_axes, *self._column_axes]
        shown = [*numbers, *(dataset_means(numbers, axes) if layout.mean else ())]
        self._places = {(n.words(self._row_axes), n.words(self._column_axes)): n for n in shown}
        self._rows = _titles(shown, self._row_axes, headed=True)
        self._columns = _titles(shown, self._column_axes, headed=False)
        if layout.sd and not any(number.score.seeds for number in numbers):
            raise InputError(
                "--sd needs repeated splits or few-shot seeds, and these results have none. Try --intervals."
            )
        self.notes = [*self._notes([n for n in numbers if not isinstance(n.score, Added)]), *notes]

    def latex(self) -> str:
        """Return a `tabular` environment, for a document that loads the package booktabs."""
        return tabular(self._table(), intervals=self._layout.intervals)

    def markdown(self) -> str:
        """Return the table as GitHub-flavoured Markdown."""
        return markdown_table(self._table(), intervals=self._layout.intervals) + "\n"

    def text(self, *, styled: bool = False) -> str:
        """Return the table as plain text, with a star on the best. With `styled`, a terminal shows those in bold."""
        return table_text(self._table(), intervals=self._layout.intervals, styled=styled)

    def csv(self) -> str:
        """Return the table as CSV. An interval or a standard deviation has columns of its own."""
        records = self._records(rounded=True)
        return csv_text(list(records[0]), records)

    def frame(self) -> pl.DataFrame:
        """Return the table as a Polars frame with the columns of `csv`, and numbers that are not rounded."""
        return pl.DataFrame(self._records(rounded=False), infer_schema_length=None)

    def __repr__(self) -> str:
        return self.text()

    def _repr_markdown_(self) -> str:
        return self.markdown()

    def _table(self) -> Table:
        columns = {
            key: Column(name, outer[0] if len(outer) == 1 else ", ".join(outer))
            for key, (*outer, name) in self._columns.items()
        }
        pivot = Pivot(list(map(axis_title, self._row_axes)), self._rows, columns, self._places)
        has_rivals_above = any(axis not in (METRIC, *_SAME_QUESTION) for axis in self._row_axes)
        within = self._layout.best or ("column" if has_rivals_above and "method" not in self._column_axes else "row")

        def contest_of(place: Place, number: Number) -> object:
            return place[0] if within == "row" else place[1], number.score.key(_SAME_QUESTION), number.score.test_images

        bold = {} if within == "none" else pivot.winners(contest_of, self._best_as_written)
        return pivot.table(self._digits, dict.fromkeys(bold, "best"), spread=self._layout.sd, empty="-")

    def _best_as_written(self, scores: Sequence[Score], metric: str) -> list[Score]:
        """Return the scores with the best number. Numbers that are written alike tie; if all tie, none is the best."""
        order = [score for score in ranked(scores, metric) if not score.is_statistic]
        texts = [self._digits.number(found.value) for score in order if (found := score.metrics[metric])]
        return order[: texts.count(texts[0])] if len(set(texts)) > 1 else []

    def _records(self, *, rounded: bool) -> list[dict[str, Any]]:
        """Return a mapping from heading to value for each row."""
        parts = ["", *([" low", " high"] if self._layout.intervals else []), *([" sd"] if self._layout.sd else [])]
        headings = [*map(axis_title, self._row_axes)]
        headings += [" ".join(titles) + part for titles in self._columns.values() for part in parts]
        headings = [f"{h} ({n + 1})" if h in headings[:n] else h for n, h in enumerate(headings)]

        def values(number: Number | None) -> list[Any]:
            if number is None or (found := number.score.metrics.get(number.metric)) is None:
                return [None] * len(parts)
            known = {"": found.value, " low": found.low, " high": found.high}
            wanted = [(known | {" sd": number.score.spread.get(number.metric)})[part] for part in parts]
            if not rounded:
                return wanted
            statistic = number.score.is_statistic
            return [
                None if value is None else Decimal(self._digits.number(value, statistic=statistic)) for value in wanted
            ]

        rows = (
            [*labels, *(value for column in self._columns for value in values(self._places.get((row, column))))]
            for row, labels in self._rows.items()
        )
        return [dict(zip(headings, row, strict=True)) for row in rows]

    def _notes(self, numbers: Sequence[Number]) -> list[str]:
        notes, axes = [], [*self._row_axes, *self._column_axes]
        if not self._layout.metrics:
            notes.append(f"The numbers are {numbers[0].metric}. --metric shows others")
        which = "The" if all(number.score.seeds for number in numbers) else "Some"
        for score in {(len(n.score.seeds), len(n.score.splits)): n.score for n in numbers if n.score.seeds}.values():
            seeds = len(score.seeds) // (len(score.splits) or 1)
            counts = [
                f"{count} {noun}" for noun, count in (("splits", len(score.splits)), ("seeds", seeds)) if count > 1
            ]
            notes.append(f"{which} numbers are means over {' and '.join(counts)}")
        has_usual_weights = all(
            n.score["weighting"] in (None, method_entry(n.score["method"]).usual_weighting) for n in numbers
        )
        for axis in (axis for axis in CATEGORIES if axis != "weighting" or not has_usual_weights):
            if axis not in axes and len(words := dict.fromkeys(filter(None, (n.word(axis) for n in numbers)))) > 1:
                notes.append(f"The numbers differ in {axis} ({', '.join(words)}), which the table does not show")
        for (dataset, _), members in grouped(
            (n.score for n in numbers if n.score.metrics), ("dataset", "split_seed")
        ).items():
            if len({score.test_images for score in members}) > 1:
                notes.append(f"The numbers for {dataset} are not all of the same test images")
        if lacking := {number.score for number in numbers if not number.score.metrics}:
            notes.append(f"The table lacks {counted(len(lacking), 'result')} that failed or did not run")
        return list(dict.fromkeys(notes))


def _titles(numbers: Sequence[Number], axes: Sequence[str], *, headed: bool) -> dict[Key, list[str]]:
    """Return the titles of each row or column. Each axis keeps the order in which the sweep has its values."""

    def title(number: Number, axis: str) -> str:
        return metric_title(number.metric) if axis == METRIC else title_of(number.score, axis, axes, headed=headed)

    orders = [{word: n for n, word in enumerate(dict.fromkeys(each.word(axis) for each in numbers))} for axis in axes]
    titles = {number.words(axes): [title(number, axis) for axis in axes] for number in numbers}
    return dict(sorted(titles.items(), key=lambda item: list(map(dict.__getitem__, orders, item[0]))))
