"""Renders the report as one HTML page, which embeds its pictures and has no script."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import yaml

from orchestrator.report.document import CLEARLY, LEGEND, Document, Table
from orchestrator.report.figures.drawing import Drawing
from orchestrator.report.formats.templates import render
from orchestrator.report.labels import PLACE, phrases, place_of
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import Score, distinct, first_splits, grouped

Sheet = tuple[str, list[dict[str, Any]]]  # a heading, and mistakes with the `jpeg` of each

# A table is laid out in the least of these widths, in rem, that holds it. A narrower window shows its rows as cards.
_WIDTHS = (20, 30, 40, 50, 60, 76)
_CHARACTER_REM, _PADDING_REM = 0.62, 1.0
_MOST_CHARACTERS = 16  # a longer text is wrapped
_INTERVAL = 8  # an interval in small print is as wide as this many characters


def page(document: Document, run: Run, drawings: Sequence[Drawing], sheets: Iterable[Sheet]) -> str:
    """Return the HTML page: the document, the figures, thumbnails of mistakes, and the sweep's settings."""
    sweep = yaml.safe_dump(run.record["sweep"], sort_keys=False, default_flow_style=None, allow_unicode=True)
    sections = [replace(each, tables=[p for t in each.tables for p in _pieces(t)]) for each in document.sections]
    parts = {
        "document": replace(document, sections=sections),
        "widths": _WIDTHS,
        "width_of": _width_class,
        "drawings": drawings,
        "mistakes": [sheet for sheet in sheets if sheet[1]],
    }
    return render("web_page.html", **parts, sweep=sweep.splitlines(), record=run.record, legend=LEGEND, clearly=CLEARLY)


def _width(table: Table) -> float:
    """Estimate the width in rem that a table needs. Labels and texts can wrap, and numbers cannot."""
    columns = zip(table.headings, *(labels for labels, _ in table.rows), strict=True)
    labels = [min(max(map(len, words)), _MOST_CHARACTERS) for words in columns]
    numbers = [
        max(len(column.name), *(min(len(entries[n].text), _MOST_CHARACTERS) for _, entries in table.rows), _INTERVAL)
        for n, column in enumerate(table.columns)
    ]
    return sum(_CHARACTER_REM * length + _PADDING_REM for length in (*labels, *numbers))


def _width_class(table: Table) -> int:
    return next((width for width in _WIDTHS if width >= _width(table)), _WIDTHS[-1])


def _pieces(table: Table) -> list[Table]:
    """Split a table that is too wide for a laptop's screen, keeping each part's columns together if possible."""
    if _width(table) <= _WIDTHS[-1] or len(table.columns) == 1:
        return [table]
    places, parts = range(len(table.columns)), list(dict.fromkeys(column.part for column in table.columns))
    first = [n for n in places if table.columns[n].part in parts[: len(parts) // 2]] or list(places[: len(places) // 2])
    return [*_pieces(table.narrowed(first)), *_pieces(table.narrowed([n for n in places if n not in first]))]


def stored_sheets(run: Run, scores: Sequence[Score]) -> Iterator[Sheet]:
    """Yield a heading and the rows of `pictures.parquet` for each score that has thumbnails of its mistakes."""
    pictures = run.table("pictures").partition_by("dataset", "outcomes", as_dict=True)
    for place, members in grouped(distinct(first_splits(scores)), PLACE).items():
        for score, name in phrases(members).items():
            if score.outcomes and (thumbnails := pictures.pop((place[0], score.outcomes), None)) is not None:
                yield f"{place_of(*place)}: {name}", thumbnails.to_dicts()
