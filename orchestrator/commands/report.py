"""`orch report`: from a run's folder to a document, and to figures."""

import io
import sys
from pathlib import Path

from orchestrator.atomic import require_writable, write_file
from orchestrator.report.compose import View, compose, select
from orchestrator.report.formats.latex import latex
from orchestrator.report.formats.markdown import markdown
from orchestrator.report.formats.records import records
from orchestrator.report.formats.terminal import print_document
from orchestrator.runs.folder import RECORD_FILE, Run
from orchestrator.runs.scores import scores_of
from orchestrator.terminal.reporter import Reporter
from orchestrator.terminal.text import make_console
from tasks.errors import InputError, counted, suggest
from tasks.filenames import file_name

FORMATS = {"rich": ".txt", "markdown": ".md", "latex": ".tex", "csv": ".csv", "html": ".html"}


def report(run: Run, view: View, *, form: str | None, output: Path | None, figures: Path | None) -> None:
    """Write the report to `output`, or else to standard output; and the figures into their folder, if one is given.

    Raises:
        InputError: If an option does not fit the run.
    """
    form = _format_of(form, output)
    if form == "html" and output is None and sys.stdout.isatty():
        output = run.folder / "report.html"
    _check_places(output, figures)
    shown = select(planned := scores_of(run), view)
    document, drawings = compose(run, planned, shown, view), []
    if figures or form == "html":
        from orchestrator.report.figures import draw_all

        drawings = draw_all(run, shown)
    match form:
        case "html":
            from orchestrator.report.formats.page import page

            text = page(document, run, shown, drawings)
        case "rich":
            captured = io.StringIO()
            print_document(make_console(file=captured if output else None), document)
            text = captured.getvalue()
        case "csv":
            text = records(document, view.digits)
        case _:
            text = latex(document) if form == "latex" else markdown(document)
    if output:
        write_file(output, text.encode())
        Reporter().note(f"Wrote {output}")
    else:
        sys.stdout.write(text)
    if figures:
        for drawing in drawings:
            for kind in ("png", "pdf"):
                write_file(figures / f"{file_name(drawing.name)}.{kind}", drawing.file(kind))
        Reporter().warn(f"{counted(len(drawings), 'figure')} in {figures}, as PNG and PDF", kind="wrote")


def _format_of(asked: str | None, output: Path | None) -> str:
    if asked is None:
        return next((name for name, suffix in FORMATS.items() if output and output.suffix.lower() == suffix), "rich")
    if asked.lower() not in FORMATS:
        raise InputError(f"--format {asked}: unknown format. {suggest(asked, FORMATS)}")
    return asked.lower()


def _check_places(output: Path | None, figures: Path | None) -> None:
    if output:
        require_writable(output.parent, "--output")
        if output.exists() and not output.is_file():
            raise InputError(f"--output {output}: this is no file. Name one, or leave the option out.")
        if (output.parent / RECORD_FILE).is_file() and output.suffix in (".parquet", ".json"):
            raise InputError(f"--output {output}: that could overwrite a run's results. Choose another name.")
    if figures:
        require_writable(figures, "--figures")
