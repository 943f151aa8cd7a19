"""Fills the HTML templates of this folder. Users' text is escaped, and pictures are embedded. There is no script."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import yaml

from orchestrator.escaping import inert
from orchestrator.report.document import Document
from orchestrator.runs.record import RunRecord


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


def page(document: Document, record: RunRecord, figures: Sequence[tuple[str, bytes]]) -> str:
    """Return a report's page, given the title and the PNG file of each figure. It opens with the first of those."""
    sweep = yaml.safe_dump(record["sweep"], sort_keys=False, default_flow_style=None, allow_unicode=True).splitlines()
    return render("web_page.html", document=document, record=record, figures=figures, sweep=sweep)
