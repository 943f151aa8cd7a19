"""`orch report`, `orch table` and `orch mistakes`: show a run's report and figures, one table, or what went wrong."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator import events
from orchestrator.cache.store import Cache, cache_folder, writable_cache
from orchestrator.commands import options
from orchestrator.commands.output import Destination, format_option
from orchestrator.escaping import csv_text
from orchestrator.report.compose import compose
from orchestrator.report.document import Digits, Document
from orchestrator.report.mistakes import COLUMNS, PICTURES, Mistakes, best_mistakes, picture_of
from orchestrator.report.rendering import latex, markdown, page, terminal_text
from orchestrator.report.result_table import make_table
from orchestrator.runs.files import Run, load_run, storable
from orchestrator.runs.scores import Score, distinct, scores_of
from orchestrator.sources.dataset import DatasetLoader
from orchestrator.sweepfile.document import SweepDocument
from orchestrator.sweepfile.load import validate
from tasks.atomic import file_name, require_replaceable, require_writable, write_output
from tasks.datasets.formats import FORMATS
from tasks.errors import InputError, counted, first_line

_FORMATS = {"rich": (), "markdown": (".md",), "latex": (".tex",), "csv": (".csv",), "html": (".html", ".htm")}
_PAGE_MISTAKES = 5  # the rows of each table of mistakes on the report's page
_TABLE_FORMATS = {"rich": (), "latex": (".tex",), "markdown": (".md",), "csv": (".csv",)}
_MISTAKE_FORMATS = {"rich": (), "csv": (".csv",), "html": (".html", ".htm")}
_PICTURES_PER_ROW = 3  # a contact sheet has room for more than a table


def _listed(text: str) -> Any:
    return typer.Option(metavar="A,B", help=text)


def report(
    run: options.RunName = None,
    results: options.Results = Path("results"),
    form: Annotated[str | None, format_option(_FORMATS)] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report to this file.")] = None,
    figures: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write figures, as PNG and PDF.")] = None,
    against: Annotated[str | None, typer.Option(metavar="RUN", help="Compare with `paper`, or another run.")] = None,
    mine: Annotated[
        str | None, typer.Option(metavar="KEY=NAME", help="Set this method or model against each other one.")
    ] = None,
    experiment: options.Experiments = None,
    metric: Annotated[list[str] | None, _listed("Show these metrics, or `all`, in place of the usual ones.")] = None,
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
    found = load_run(run, results=results)
    other = against if against in (None, "paper") else load_run(against, results=results)
    if form and form.lower() == "html" and not output and sys.stdout.isatty():
        output = found.folder / "report.html"
    destination = Destination(output, form, _FORMATS)
    form, filters, digits = destination.form, options.filters(only, experiment), Digits(decimals)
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
            wrong = [a.section(b, _PAGE_MISTAKES, a.pictures(PICTURES)) for a, b in best_mistakes(shown, shown)]
            document = replace(document, sections=[*document.sections, *wrong])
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
    rows: Annotated[list[str] | None, _listed("The axes of the rows.  [default: whatever varies]")] = None,
    columns: Annotated[list[str] | None, _listed("The axes of the columns.  [default: dataset]")] = None,
    metric: Annotated[list[str] | None, _listed("The metrics to show.  [default: the one that ranks]")] = None,
    experiment: options.Experiments = None,
    only: options.Only = None,
    form: Annotated[str | None, format_option(_TABLE_FORMATS)] = None,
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
    destination = Destination(output, form, _TABLE_FORMATS, [published.expanduser()] if published else [])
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
    form, is_styled = destination.form, not output and sys.stdout.isatty()
    destination.write(made.text(styled=is_styled) if form == "rich" else getattr(made, form)())


def mistakes(
    run: options.RunName = None,
    results: options.Results = Path("results"),
    experiment: options.Experiments = None,
    only: options.Only = None,
    against: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A", help="Compare with the result that has this value instead.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="K", min=1, help="How many rows each table has.")] = 10,
    form: Annotated[str | None, format_option(_MISTAKE_FORMATS)] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write them to this file.")] = None,
) -> None:
    source, filters = load_run(run, results=results), options.filters(only, experiment)
    destination = Destination(output, form, _MISTAKE_FORMATS)
    form, scores = destination.form, scores_of(source, only=filters)
    found = list(best_mistakes(scores, _rivals(source, filters, against) if against else scores))
    if not found:
        raise InputError("none of these results has predictions. Choose those of czsl or robustness that are finished.")
    if against and (alone := [best.name for best, rival in found if rival is None]):
        raise InputError(f"--against selects no other result on the same test images as {alone[0]}.")
    count = sum(bool(score.headline) for score in distinct(scores))
    status = counted(count, "result")
    if count > len(found):
        status = f"the best of {status}. --only chooses another"
    sections = [
        best.section(rival if against else None, top, _pictures(best, top) if form == "html" else None)
        for best, rival in found
    ]
    document = Document(source.record["name"], status, sections)
    if form == "csv":
        text = csv_text(COLUMNS, [row for section in sections for table in section.tables for row in table.records])
    else:
        text = page(document, source.record, []) if form == "html" else terminal_text(document, styled=not output)
    destination.write(text)


def _rivals(run: Run, only: Sequence[str], against: Sequence[str]) -> list[Score]:
    """Return the results that pass `against`, and `only` on its other keys, or else on all but model and method."""
    kept = [option for option in only if _key(option) not in map(_key, against)]
    with suppress(InputError):
        return scores_of(run, only=[*kept, *against])
    try:
        return scores_of(run, only=[*(option for option in kept if _key(option) not in ("model", "method")), *against])
    except InputError as error:
        raise InputError(f"with --against: {error}") from None


def _key(option: str) -> str:
    return option.partition("=")[0].strip().removesuffix("s")


def _pictures(best: Mistakes, top: int) -> list[dict[str, Any]]:
    """Return the pictures of the surest mistakes. Those that the run lacks are read from the dataset."""
    name, rows = best.score["dataset"], best.pictures(_PICTURES_PER_ROW * top)
    why = "the files are missing or damaged"
    with writable_cache(cache_folder()) as cache:
        try:
            dataset = _loader(best.score.run, name, cache).labels(name, thorough=False)
            places = {storable(image): row for row, image in enumerate(dataset.manifest.images)}
            for row in (row for row in rows if not row["jpeg"] and row["image"] in places):
                row["jpeg"] = picture_of(dataset, places[row["image"]], cache)
        except InputError as error:
            why = first_line(error)
    if lacking := sum(not row["jpeg"] for row in rows):
        events.warn(f"{counted(lacking, 'image')} of {name} cannot be shown: {why}")
    return rows


def _loader(run: Run, name: str, cache: Cache) -> DatasetLoader:
    """Return a loader of one dataset as the run recorded it, and of the one that it trains on."""
    recorded, datasets = run.record["sweep"]["datasets"], {}
    for each in filter(None, (name, recorded[name].get("train_from"))):
        usual = FORMATS[recorded[each]["format"]].model_construct().model_dump(mode="json", warnings=False)
        given = {key: value for key, value in recorded[each].items() if value != usual.get(key)}
        datasets[each] = given | {"format": recorded[each]["format"]}
    sweep = {"models": {"none": {"encoder": "precomputed", "path": "none"}}, "datasets": datasets}
    return DatasetLoader(validate(SweepDocument(run.folder, sweep), Path.cwd()), cache)
