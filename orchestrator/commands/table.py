"""`orch table`: writes one table of results, and nothing else."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.commands import options
from orchestrator.commands.output import Destination
from orchestrator.report.result_table import make_table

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
        typer.Option(metavar="FILE", help="Quote the figures of this table: method,dataset,world,metric,value,cite."),
    ] = None,
    mean: Annotated[bool, typer.Option("--mean", help="Add the mean over the datasets.")] = False,
) -> None:
    destination = Destination(output, form)
    form = destination.check(_FORMATS, [published.expanduser()] if published else [])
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
