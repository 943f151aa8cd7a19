"""Filling the HTML templates of this folder. Users' text is escaped, and pictures are embedded in the page."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from orchestrator.escaping import inert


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
