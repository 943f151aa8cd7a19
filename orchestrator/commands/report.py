"""`orch report`: writes the report and the figures of a run."""

import io
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import events
from orchestrator.commands import options
from orchestrator.commands.output import Destination
from orchestrator.escaping import plain_console
from orchestrator.report.compose import View, compose
from orchestrator.report.document import Digits
from orchestrator.report.formats.csv_table import records
from orchestrator.report.formats.latex import latex
from orchestrator.report.formats.markdown import markdown
from orchestrator.report.formats.terminal import print_document
from orchestrator.report.mistakes import mistakes_sections
from orchestrator.runs.folder import Run, find_run, read_run
from orchestrator.runs.scores import scores_of
from tasks.atomic import require_writable
from tasks.errors import counted
from tasks.filenames import file_name
from tasks.ownership import require_replaceable, write_output

if TYPE_CHECKING:
    from orchestrator.report.figures.drawing import Drawing

FORMATS = {"rich": (), "markdown": (".md",), "latex": (".tex",), "csv": (".csv",), "html": (".html", ".htm")}


def report(
    run: options.RunName = None,
    results: options.Results = Path("results"),
    form: Annotated[
        str | None,
        typer.Option("--format", metavar="F", help="rich, markdown, latex, csv or html.  [default: by --output]"),
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report to this file.")] = None,
    figures: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write figures, as PNG and PDF.")] = None,
    against: Annotated[str | None, typer.Option(metavar="RUN", help="Compare with `paper`, or another run.")] = None,
    experiment: options.Experiments = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Show these metrics, or `all`, in place of the usual ones.")
    ] = None,
    only: options.Only = None,
    intervals: options.Intervals = False,
    decimals: options.Decimals = 2,
    full: Annotated[bool, typer.Option("--full", help="In the terminal, show every table and finding.")] = False,
    width: Annotated[
        float | None, typer.Option(metavar="INCHES", min=2, max=20, help="Draw figures for a paper's column this wide.")
    ] = None,
) -> None:
    if width and not figures:
        raise typer.BadParameter("--width goes with --figures")
    found = read_run(find_run(run, results))
    other = against if against in (None, "paper") else read_run(find_run(against, results))
    view = View(options.filters(only, experiment), options.listed(metric), other, Digits(decimals), intervals, not full)
    write_report(found, view, Destination(output, form), figures and figures.expanduser(), width)


def write_report(run: Run, view: View, destination: Destination, figures: Path | None, width: float | None) -> None:
    """Write the report to a file, or else to the console. If the folder `figures` is given, write the figures too.

    With a `width` in inches, those files are drawn for a paper's column.

    Raises:
        InputError: If an option does not fit the run.
    """
    console = plain_console()
    if destination.check(FORMATS) == "html" and destination.output is None and console.file.isatty():
        destination = Destination(run.folder / "report.html", destination.form)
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
