"""`orch data check`: shows each dataset's counts beside the published ones, and any problems with the dataset."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product

from rich import box
from rich.table import Table

from orchestrator import events
from orchestrator.cache.store import Cache, cache_folder
from orchestrator.commands import options
from orchestrator.commands.dispatch import dispatch, target_of
from orchestrator.escaping import inert, plain_text
from orchestrator.planning.selection import Selection
from orchestrator.request import Request
from orchestrator.sources.dataset import Dataset
from orchestrator.sources.images import ImageSet
from orchestrator.sources.joined import Joined
from orchestrator.sources.loading import DatasetLoader
from orchestrator.sources.pixel_range import rendering_for
from orchestrator.sources.precomputed import PrecomputedSource
from orchestrator.sources.prompt_checks import idle_phrases
from orchestrator.sweepfile.schema import Sweep
from tasks.account import Use, settle, unused_lines
from tasks.datasets.labels import NO_ATTR, SPLITS
from tasks.datasets.leaks import refuse_leaks
from tasks.datasets.published import BENCHMARKS
from tasks.encoders.base import EncoderSpec
from tasks.encoders.precomputed import PrecomputedSpec
from tasks.errors import InputError, counted, first_few


def data_check(
    file: options.SweepFile,
    cache: options.CacheFolder = None,
    only: options.Only = None,
    overrides: options.Overrides = None,
    local: options.Local = False,
    address: options.Address = None,
    cluster: options.Cluster = None,
) -> int:
    request = Request("data_check", file, None, cache, only or (), overrides or ())
    return dispatch(request, target_of(request, local=local, address=address, cluster=cluster))


def run(request: Request, load: Callable[[], Sweep]) -> int:
    """Print a section for each selected dataset.

    Raises:
        InputError: After all sections are printed, if a sweep would refuse any of the datasets.
    """
    sweep, only = load(), request.only
    subjects, unusable = Selection.parse(only, sweep).subjects(sweep), []
    loader = DatasetLoader(sweep, cache := Cache(cache_folder(request.cache)))
    for name in dict.fromkeys(dataset for _, dataset in subjects) if only else sweep.datasets:
        events.note(inert(name))
        models = [model for model, dataset in subjects if dataset == name] or list(sweep.models)
        dataset, verdict = None, "Its images need not be there, as its models are all read from files."
        accepted: list[str] = []
        try:
            dataset = listed = loader.labels(name, thorough=True)
            settle(f"dataset {name!r}", idle_phrases(sweep, name, {name: dataset.labels}))
            if any(isinstance(sweep.models[model], EncoderSpec) for model in models):
                dataset = loader.images(dataset, thorough=True) or dataset
                verdict = f"All {counted(len(dataset.manifest.images), 'image')} that will be used are there."
            else:
                parts = [loader.without(part, dict, thorough=True) for part in dataset.originals()]
                dataset = Joined(*parts) if len(parts) > 1 else parts[0]
            leaks = dataset.leaks()
            for spec in (sweep.models[model] for model in models):
                if isinstance(spec, EncoderSpec) and isinstance(dataset, ImageSet):
                    rendering_for(dataset, spec.preprocess.rendering())
                elif isinstance(spec, PrecomputedSpec):
                    with suppress(InputError):  # a model's file may not be made yet, which is no fault of the dataset
                        source = PrecomputedSource(spec, listed, cache, partial(loader.without, thorough=True))
                        leaks += source.leaks(thorough=True)
            refuse_leaks(dataset.manifest, leaks := list(dict.fromkeys(leaks)))
            accepted = leaks
        except InputError as error:
            unusable.append(name)
            verdict = f"error: {error}"
        if dataset:
            events.note(f"{_vocabulary(dataset)}\n{_counts(dataset)}\n{_prompts(sweep, dataset)}")
        trained = (
            ["Every attribute and object has a training image."]
            if dataset and not any(dataset.labels.untrained()) and not dataset.manifest.lacking_attr
            else []
        )
        for line in [
            *trained,
            *(_account(dataset) if dataset else ()),
            *(f"warning: {warning}" for warning in ([*dataset.warnings, *accepted] if dataset else ())),
            verdict,
            "",
        ]:
            events.note(line)
    if unusable:
        raise InputError(f"{counted(len(unusable), 'dataset')} cannot be used: {', '.join(unusable)}")
    return 0


def _account(dataset: Dataset) -> list[str]:
    """Return a line on what was used of a dataset's files and one on all that was left, if anything was left."""
    account = dataset.manifest.account
    used = dict.fromkeys(
        f"{item} as {item.detail}" if item.detail else str(item) for item in account if item.use is Use.USED
    )
    unused = unused_lines(account, limit=len(account))
    return [f"Used:{first_few(list(used), limit=20)}", f"Not used:{first_few(unused, limit=50)}"] if unused else []


def _vocabulary(dataset: Dataset) -> str:
    """Describe how many attributes, objects and pairs a dataset has, beside the published numbers if there are any."""
    (attrs, objs), known = dataset.labels.shape, BENCHMARKS.get(dataset.manifest.benchmark or "")
    attrs -= NO_ATTR in dataset.labels.attrs
    line = f"{counted(attrs, 'attribute')} by {counted(objs, 'object')}: {attrs * objs:,} pairs in the open world"
    if known is None:
        return line
    caveat = "" if known.confirmed else ", which are unconfirmed,"
    return (
        f"{line}\n{known.title} has {known.shape[0]} by {known.shape[1]}; its published counts{caveat} are in brackets"
    )


def _prompts(sweep: Sweep, dataset: Dataset) -> str:
    """Show some of the prompts that the sweep's experiments would make of a dataset's labels."""
    users = [
        name
        for name, experiment in sweep.experiments.items()
        if dataset.name in (experiment.datasets or sweep.datasets)
    ]
    lines = (line for name in users for line in sweep.prompts_for(name, dataset.name).examples(dataset.labels))
    return f"Prompts, for the methods that read them:{first_few(list(dict.fromkeys(lines)))}" if users else ""


def _counts(dataset: Dataset) -> str:
    """Return a text table of each split's images, seen pairs and unseen pairs, with published counts in brackets."""
    known = BENCHMARKS.get(dataset.manifest.benchmark or "")
    table = Table("split", box=box.SIMPLE_HEAD, show_edge=False)
    headings = ["images"] if dataset.manifest.lacking_attr else ["images", "seen pairs", "unseen pairs"]
    for heading in headings:
        table.add_column(heading, justify="right")
    for (seed, repeat), split in product(dataset.each_split().items(), SPLITS):
        found = repeat.labels.counts(split)[: len(headings)]
        published = known.counts[split][: len(headings)] if known else found
        row = [
            f"{ours:,} ({theirs:,})" if known else f"{ours:,}" for ours, theirs in zip(found, published, strict=True)
        ]
        name = split if seed is None else f"seed {seed}: {split}"
        table.add_row(name, *row, "differs" if found != published else "")
    return plain_text(table).rstrip()
