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
from orchestrator.report.mistakes import COLUMNS, Mistakes, best_mistakes
from orchestrator.report.names import place_name
from orchestrator.runs.folder import Run, find_run, read_run
from orchestrator.runs.frames import storable
from orchestrator.runs.pictures import picture_of
from orchestrator.runs.scores import Score, distinct, scores_of
from orchestrator.sources.loading import DatasetLoader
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
    source, filters, destination = (
        read_run(find_run(run, results)),
        options.filters(only, experiment),
        Destination(output, form),
    )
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
    sections = [best.section(rival if against else None, top, surest=form != "html") for best, rival in found]
    document = Document(source.record["name"], status, sections)
    if form == "csv":
        text = csv_text(COLUMNS, [row for section in sections for table in section.tables for row in table.records])
    elif form == "html":
        with writable_cache(cache_folder()) as cache:
            sheets = {place_name(best.score): _with_pictures(best, _PICTURES_PER_ROW * top, cache) for best, _ in found}
        text = page(document, source.record, [], sheets)
    else:
        text = terminal_text(document, styled=not output)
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


def _with_pictures(mistakes: Mistakes, count: int, cache: Cache) -> list[dict[str, Any]]:
    """Return the surest mistakes, each with the `jpeg` of its thumbnail, or None if the image is not at hand."""
    run, name, rows = mistakes.score.run, mistakes.score["dataset"], mistakes.surest(count).to_dicts()
    pictures = dict(run.table("pictures").filter(dataset=name).select("image", "jpeg").rows())
    why = "the files are missing or damaged"
    try:
        dataset = _loader(run, name, cache).labels(name, thorough=False)
        places = {storable(image): row for row, image in enumerate(dataset.manifest.images)}
        for image in {row["image"] for row in rows} & places.keys() - pictures.keys():
            pictures[image] = picture_of(dataset, places[image], cache)
    except InputError as error:
        why = first_line(error)
    if lacking := sum(not pictures.get(row["image"]) for row in rows):
        events.warn(f"{counted(lacking, 'image')} of {name} cannot be shown: {why}")
    return [row | {"jpeg": pictures.get(row["image"])} for row in rows]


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
