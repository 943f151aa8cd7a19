"""Fills the HTML templates of this folder. Users' text is escaped, and pictures are embedded. There is no script."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import yaml

from orchestrator.escaping import inert
from orchestrator.report.document import Document
from orchestrator.runs.record import RunRecord

_MOST_COLUMNS = 14  # what a laptop's screen holds. A wider table is split


def render(template: str, /, **values: Any) -> str:
    """Return the page that the template file of this name gives for `values`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: inert(value) if isinstance(value, str) else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template(template).render(values)


def page(
    document: Document, record: RunRecord, figures: Sequence[tuple[str, bytes]], mistakes: Mapping[str, Sequence[Any]]
) -> str:
    """Return a report's page.

    Args:
        document: The report.
        record: The run's record, for the provenance.
        figures: The title and the PNG file of each figure. The page opens with the first.
        mistakes: Under each heading, some mistakes, each with the `jpeg` of its image.
    """
    sweep = yaml.safe_dump(record["sweep"], sort_keys=False, default_flow_style=None, allow_unicode=True).splitlines()
    parts = {"document": document, "record": record, "figures": figures, "mistakes": mistakes, "sweep": sweep}
    return render("web_page.html", **parts, columns=_MOST_COLUMNS)
