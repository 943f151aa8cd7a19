"""Renders the report as one HTML page, which embeds its pictures and has no script."""

from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from orchestrator.report.document import CLEARLY, LEGEND, Document
from orchestrator.report.figures.drawing import Drawing
from orchestrator.report.formats.templates import render
from orchestrator.report.labels import PLACE, phrases, place_of
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import Score, distinct, first_splits, grouped


def page(document: Document, run: Run, scores: Sequence[Score], drawings: Sequence[Drawing]) -> str:
    """Return the HTML page: the document, the figures, thumbnails of mistakes, and the sweep's settings."""
    sweep = yaml.safe_dump(run.record["sweep"], sort_keys=False, default_flow_style=None, allow_unicode=True)
    parts = {"document": document, "drawings": drawings, "mistakes": list(_mistakes(run, scores))}
    return render("web_page.html", **parts, sweep=sweep.splitlines(), record=run.record, legend=LEGEND, clearly=CLEARLY)


def _mistakes(run: Run, scores: Sequence[Score]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yield a heading and the rows of `pictures.parquet` for each score that has thumbnails of its mistakes."""
    pictures = run.table("pictures").partition_by("dataset", "outcomes", as_dict=True)
    for place, members in grouped(distinct(first_splits(scores)), PLACE).items():
        for score, name in phrases(members).items():
            if score.outcomes and (own := pictures.pop((place[0], score.outcomes), None)) is not None:
                yield f"{place_of(*place)}: {name}", own.to_dicts()
