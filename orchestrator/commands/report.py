"""`orch report`: writes the report and the figures of a run."""

import io
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from orchestrator import events
from orchestrator.commands.output import Destination
from orchestrator.escaping import plain_console
from orchestrator.report.compose import View, compose
from orchestrator.report.formats.csv_table import records
from orchestrator.report.formats.latex import latex
from orchestrator.report.formats.markdown import markdown
from orchestrator.report.formats.terminal import print_document
from orchestrator.report.mistakes import mistakes_sections
from orchestrator.runs.folder import Run
from orchestrator.runs.scores import scores_of
from tasks.atomic import require_writable
from tasks.errors import counted
from tasks.filenames import file_name
from tasks.ownership import require_replaceable, write_output

if TYPE_CHECKING:
    from orchestrator.report.figures.drawing import Drawing

FORMATS = {"rich": (), "markdown": (".md",), "latex": (".tex",), "csv": (".csv",), "html": (".html", ".htm")}


def report(
    run: Run, view: View, console: Console, destination: Destination, figures: Path | None, width: float | None
) -> None:
    """Write the report to a file, or else to the console. If the folder `figures` is given, write the figures too.

    With a `width` in inches, those files are drawn for a paper's column.

    Raises:
        InputError: If an option does not fit the run.
    """
    if destination.check(FORMATS) == "html" and destination.output is None and console.file.isatty():
        destination = replace(destination, output=run.folder / "report.html")
    form, output = destination.check(FORMATS), destination.output
    if figures:
        require_writable(figures, "--figures")
    view = replace(view, brief=view.brief and form == "rich")
    shown = scores_of(run, only=view.only)
    document = compose(run, shown, view)

    @cache
    def drawings(inches: float | None) -> list["Drawing"]:
        from orchestrator.report.figures import draw_all

        return draw_all(run, shown, inches)

    kinds = ("png", "pdf")
    files = {figures / f"{file_name(d.name)}.{kind}": d for d in drawings(width) for kind in kinds} if figures else {}
    for path in files:
        require_replaceable(path)
    match form:
        case "html":
            from orchestrator.report.formats.web_page import page, stored_sheets

            document = replace(document, sections=[*document.sections, *mistakes_sections(shown)])
            text = page(document, run, drawings(None), stored_sheets(run, shown))
        case "rich":
            captured = io.StringIO()
            print_document(plain_console(file=captured) if output else console, document)
            text = captured.getvalue()
        case "csv":
            text = records(document, view.digits)
            if not any(section.tables for section in document.sections):
                events.warn(document.sections[-1].points[0].text)
        case _:
            text = latex(document) if form == "latex" else markdown(document)
    destination.write(text)
    if output:
        events.note(f"Wrote {output}")
    if figures:
        for path, drawing in files.items():
            write_output(path, drawing.file(path.suffix[1:]))
        events.warn(f"{counted(len(drawings(width)), 'figure')} in {figures}, as PNG and PDF", kind="wrote")
