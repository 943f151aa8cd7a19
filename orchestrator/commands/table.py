"""`orch table`: writes one table of results, and nothing else."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator import events
from orchestrator.commands import options
from orchestrator.commands.output import Destination
from orchestrator.report.result_table import Layout, ResultTable
from orchestrator.runs.folder import find_run, read_run

_FORMATS = {"rich": (), "latex": (".tex",), "markdown": (".md",), "csv": (".csv",)}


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
        typer.Option(metavar="FILE", help="Quote the figures of this table: method,dataset,metric,value,cite."),
    ] = None,
    mean: Annotated[bool, typer.Option("--mean", help="Add the mean over the datasets.")] = False,
) -> None:
    found = [read_run(find_run(run, results)) for run in runs or [None]]  # type: ignore[list-item]
    rows, columns, metric = map(options.listed, (rows, columns, metric))
    quoted, destination = published and published.expanduser(), Destination(output, form)
    layout = Layout(
        rows, columns, metric, options.filters(only, experiment), intervals, sd, decimals, best, quoted, mean
    )
    form, made = destination.check(_FORMATS, filter(None, [quoted])), ResultTable(found, layout)
    if form == "rich":
        text = made.text(styled=not destination.output and sys.stdout.isatty())
    else:
        text = {"latex": made.latex, "markdown": made.markdown, "csv": made.csv}[form]()
    destination.write(text)
    for note in made.notes:  # they go to standard error, so that the output holds the table alone
        events.warn(note, kind="note")
