"""`orch mistakes`: shows what one result confuses, where it differs from another, and its surest mistakes."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator import events
from orchestrator.cache.store import Cache, cache_folder, writable_cache
from orchestrator.commands import options
from orchestrator.commands.output import Destination
from orchestrator.escaping import csv_text
from orchestrator.report.document import Document
from orchestrator.report.formats.templates import page
from orchestrator.report.formats.terminal import terminal_text
from orchestrator.report.mistakes import COLUMNS, Mistakes, best_mistakes, picture_of
from orchestrator.runs.files import Run, load_run, storable
from orchestrator.runs.scores import Score, distinct, scores_of
from orchestrator.sources.dataset import DatasetLoader
from orchestrator.sweepfile.document import SweepDocument
from orchestrator.sweepfile.load import validate
from tasks.datasets.formats import FORMATS
from tasks.errors import InputError, counted, first_line

_FORMATS = {"rich": (), "csv": (".csv",), "html": (".html", ".htm")}
_PICTURES_PER_ROW = 3  # a contact sheet has room for more than a table


def mistakes(
    run: options.RunName = None,
    results: options.Results = Path("results"),
    experiment: options.Experiments = None,
    only: options.Only = None,
    against: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A", help="Compare with the result that has this value instead.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="K", min=1, help="How many rows each table has.")] = 10,
    form: Annotated[
        str | None, typer.Option("--format", metavar="F", help="rich, csv or html.  [default: by --output]")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write them to this file.")] = None,
) -> None:
    source, filters = load_run(run, results=results), options.filters(only, experiment)
    destination = Destination(output, form)
    form, scores = destination.check(_FORMATS), scores_of(source, only=filters)
    found = list(best_mistakes(scores, _rivals(source, filters, against) if against else scores))
    if not found:
        raise InputError("none of these results has predictions. Choose those of czsl or robustness that are finished.")
    if against and (alone := [best.name for best, rival in found if rival is None]):
        raise InputError(f"--against selects no other result on the same test images as {alone[0]}.")
    count = sum(bool(score.headline) for score in distinct(scores))
    status = (
        f"the best of {count:,} results. --only chooses another" if count > len(found) else counted(count, "result")
    )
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


def _pictures(mistakes: Mistakes, top: int) -> list[dict[str, Any]]:
    """Return the pictures of the surest mistakes. Those that the run lacks are read from the dataset."""
    name, rows = mistakes.score["dataset"], mistakes.pictures(_PICTURES_PER_ROW * top)
    why = "the files are missing or damaged"
    with writable_cache(cache_folder()) as cache:
        try:
            dataset = _loader(mistakes.score.run, name, cache).labels(name, thorough=False)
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
        datasets[each] = {
            key: value for key, value in recorded[each].items() if key == "format" or value != usual.get(key)
        }
    models = {"none": {"encoder": "precomputed", "path": "none"}}
    return DatasetLoader(
        validate(SweepDocument(run.folder, {"models": models, "datasets": datasets}), Path.cwd()), cache
    )
