"""Renders the report as one HTML page, which embeds its pictures and has no script."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import yaml

from orchestrator.escaping import inert
from orchestrator.report.document import CLEARLY, LEGEND, Document
from orchestrator.report.figures.drawing import Drawing
from orchestrator.report.labels import PLACE, phrases, place_of
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import Score, distinct, first_splits, grouped


def page(document: Document, run: Run, scores: Sequence[Score], drawings: Sequence[Drawing]) -> str:
    """Return the HTML page: the document, the figures, thumbnails of mistakes, and the sweep's settings."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: inert(value) if isinstance(value, str) else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    sweep = yaml.safe_dump(run.record["sweep"], sort_keys=False, default_flow_style=None, allow_unicode=True)
    parts = {"document": document, "drawings": drawings, "mistakes": list(_mistakes(run, scores))}
    return template.render(parts, sweep=sweep.splitlines(), record=run.record, legend=LEGEND, clearly=CLEARLY)


def _mistakes(run: Run, scores: Sequence[Score]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yield a heading and the rows of `pictures.parquet` for each score that has thumbnails of its mistakes."""
    pictures = run.table("pictures").partition_by("dataset", "outcomes", as_dict=True)
    for place, members in grouped(distinct(first_splits(scores)), PLACE).items():
        for score, name in phrases(members).items():
            if score.outcomes and (own := pictures.pop((place[0], score.outcomes), None)) is not None:
                yield f"{place_of(*place)}: {name}", own.to_dicts()
