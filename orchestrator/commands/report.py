"""`orch report` and `orch table`: write a run's report and figures, or one table and nothing else."""

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from orchestrator import events
from orchestrator.commands import options
from orchestrator.commands.output import Destination
from orchestrator.escaping import csv_text
from orchestrator.report.compose import compose
from orchestrator.report.document import Document
from orchestrator.report.formats.latex import latex
from orchestrator.report.formats.markdown import markdown
from orchestrator.report.formats.templates import page
from orchestrator.report.formats.terminal import terminal_text
from orchestrator.report.mistakes import best_mistakes
from orchestrator.report.pivot import Digits
from orchestrator.report.result_table import make_table
from orchestrator.runs.files import load_run
from orchestrator.runs.scores import scores_of
from tasks.atomic import file_name, require_replaceable, require_writable, write_output
from tasks.errors import InputError, counted

_FORMATS = {"rich": (), "markdown": (".md",), "latex": (".tex",), "csv": (".csv",), "html": (".html", ".htm")}
_MISTAKES, _PICTURES = 5, 12  # on the page, the rows of each table of mistakes, and the pictures of the surest
_TABLE_FORMATS = {"rich": (), "latex": (".tex",), "markdown": (".md",), "csv": (".csv",)}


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
    mine: Annotated[
        str | None, typer.Option(metavar="KEY=NAME", help="Set this method or model against each other one.")
    ] = None,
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
    if mine and against:
        raise typer.BadParameter("give --mine or --against, and not both")
    found, destination = load_run(run, results=results), Destination(output, form)
    other = against if against in (None, "paper") else load_run(against, results=results)
    if destination.check(_FORMATS) == "html" and not output and sys.stdout.isatty():
        destination = Destination(found.folder / "report.html", form)
    form, filters, digits = destination.check(_FORMATS), options.filters(only, experiment), Digits(decimals)
    shown, metrics, brief = scores_of(found, only=filters), options.listed(metric), form == "rich" and not full
    document = compose(found, shown, digits, only=filters, metrics=metrics, against=other, mine=mine, brief=brief)
    document = replace(document, intervals=intervals or bool(mine))

    if figures or form == "html":  # Matplotlib is slow to import
        from orchestrator.report.figures import charts_of, file_of

        charts = charts_of(found, shown)
    if figures:
        require_writable(figures := figures.expanduser(), "--figures")
        files = [(each, [figures / f"{file_name(each.name)}.{kind}" for kind in ("png", "pdf")]) for each in charts]
        for path in (path for _, paths in files for path in paths):
            require_replaceable(path)
    if form == "html":
        with suppress(InputError):  # the run lacks its outcomes
            mistakes = [a.section(b, _MISTAKES, a.pictures(_PICTURES)) for a, b in best_mistakes(shown, shown)]
            document = replace(document, sections=[*document.sections, *mistakes])
        pictures = [(chart.title, file_of(chart.draw(), "png", dpi=100)) for chart in charts]
        destination.write(page(document, found.record, pictures))
    elif form == "csv":
        destination.write(_csv(document, digits))
    elif form == "rich":
        destination.write(terminal_text(document, styled=not output))
    else:
        destination.write(latex(document) if form == "latex" else markdown(document))
    if destination.output:
        events.note(f"Wrote {destination.output}")
    if figures:
        for chart, paths in files:
            figure = chart.draw(width)
            for path in paths:
                write_output(path, file_of(figure, path.suffix[1:]))
        events.warn(f"{counted(len(charts), 'figure')} in {figures}, as PNG and PDF", kind="wrote")


def _csv(document: Document, digits: Digits) -> str:
    """Return a row for each number of the document's tables. If there are none, say why."""
    tables = [table for section in document.sections for table in section.tables]
    if not tables:
        events.warn(next(section for section in document.sections if section.title != "Failures").points[0].text)
    rows = [{"table": table.title} | digits.rounded(record) for table in tables for record in table.records]
    return csv_text(list(rows[0] if rows else ["table"]), rows)


def table(
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="Runs' folders or names.  [default: the latest]")
    ] = None,
    results: options.Results = Path("results"),
    rows: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The axes of the rows.  [default: whatever varies]")
    ] = None,
    columns: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The axes of the columns.  [default: dataset]")
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The metrics to show.  [default: the one that ranks]")
    ] = None,
    experiment: options.Experiments = None,
    only: options.Only = None,
    form: Annotated[
        str | None, typer.Option("--format", metavar="F", help="rich, latex, markdown or csv.  [default: by --output]")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the table to this file.")] = None,
    intervals: options.Intervals = False,
    sd: Annotated[bool, typer.Option("--sd", help="Show the standard deviation over splits or seeds.")] = False,
    decimals: options.Decimals = 1,
    best: Annotated[
        str | None,
        typer.Option(metavar="WHERE", help="Bold the best of each column or row, or none.  [default: across methods]"),
    ] = None,
    published: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Quote the figures of this table: method,dataset,world,metric,value,cite."),
    ] = None,
    mean: Annotated[bool, typer.Option("--mean", help="Add the mean over the datasets.")] = False,
) -> None:
    destination = Destination(output, form)
    form = destination.check(_TABLE_FORMATS, [published.expanduser()] if published else [])
    made = make_table(
        *runs or (),
        rows=options.listed(rows),
        columns=options.listed(columns),
        metric=options.listed(metric),
        only=options.filters(only, experiment),
        intervals=intervals,
        sd=sd,
        decimals=decimals,
        best=best,
        published=published,
        mean=mean,
        results=results,
    )
    is_styled = not output and sys.stdout.isatty()
    destination.write(made.text(styled=is_styled) if form == "rich" else getattr(made, form)())
