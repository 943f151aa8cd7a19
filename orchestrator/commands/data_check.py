"""`orch data check`: shows each dataset's counts beside the published ones, and any problems with the dataset."""

from collections.abc import Callable, Iterator
from itertools import chain, product

from rich import box
from rich.table import Table

from orchestrator import events
from orchestrator.cache.store import Cache, cache_folder
from orchestrator.commands import options
from orchestrator.commands.dispatch import dispatch, target_of
from orchestrator.escaping import inert, plain_text
from orchestrator.request import Request
from orchestrator.sources.base import diagnose
from orchestrator.sources.dataset import Dataset
from orchestrator.sources.preflight import Preflight
from orchestrator.sweepfile.schema import Sweep
from tasks.account import Use, unused_lines
from tasks.datasets.labels import NO_ATTR, SPLITS
from tasks.datasets.published import BENCHMARKS, Benchmark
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
    sweep, unusable = load(), []
    cache = Cache(cache_folder(request.cache))
    preflight = Preflight(sweep, request.only, cache, on_gpu=False, thorough=True, for_data=True)
    preflight.check()
    for name in sweep.datasets:
        if not (subjects := [subject for subject in preflight.subjects if subject[1] == name]):
            continue
        lines, datasets = [inert(name)], list(filter(None, map(preflight.datasets.get, subjects)))
        if dataset := max(datasets, key=lambda each: bool(each.facts), default=None):
            lines += _summary(sweep, dataset)
        if problems := [each for each in preflight.problems_of(subjects) if each not in preflight.model_problems]:
            unusable.append(name)
            lines += (f"error: {problem}" for problem in problems)
        elif dataset:
            sources = {subject: preflight.sources[subject] for subject in subjects if subject in preflight.sources}
            found = (diagnose(sources[s], preflight.units.get(s, ()), noted_only=True) for s in sources)
            lines += (f"warning: {warning}" for warning in chain(dataset.leaks, *found))
            if dataset.facts:
                lines.append(f"All {counted(len(dataset.manifest.images), 'image')} that will be used are there.")
            else:
                lines.append("Its images need not be there, as its models are all read from files.")
        events.note("\n".join([*lines, ""]))
    if unusable:
        raise InputError(f"{counted(len(unusable), 'dataset')} cannot be used: {', '.join(unusable)}")
    return 0


def _summary(sweep: Sweep, dataset: Dataset) -> Iterator[str]:
    """Yield lines on a dataset's counts, its prompts, what was used and left of its files, and its warnings."""
    labels, account = dataset.labels, dataset.manifest.account
    attrs, objs = len(labels.attrs) - (NO_ATTR in labels.attrs), len(labels.objs)
    yield f"{counted(attrs, 'attribute')} by {counted(objs, 'object')}: {attrs * objs:,} pairs in the open world"
    if known := BENCHMARKS.get(dataset.manifest.benchmark or ""):
        caveat = "" if known.confirmed else ", which are unconfirmed,"
        yield f"{known.title} has {known.shape[0]} by {known.shape[1]}; its published counts{caveat} are in brackets"
    yield _counts(dataset, known)
    users = [name for name, each in sweep.experiments.items() if dataset.name in (each.datasets or sweep.datasets)]
    if prompts := [line for name in users for line in sweep.prompts_for(name, dataset.name).examples(labels)]:
        yield f"Prompts, for the methods that read them:{first_few(list(dict.fromkeys(prompts)))}"
    if not any(labels.untrained()) and not labels.lacks_attr.any():
        yield "Every attribute and object has a training image."
    if unused := unused_lines(account, limit=len(account)):
        used = dict.fromkeys(f"{it} as {it.detail}" if it.detail else str(it) for it in account if it.use is Use.USED)
        yield f"Used:{first_few(list(used), limit=20)}"
        yield f"Not used:{first_few(unused, limit=50)}"
    yield from (f"warning: {warning}" for warning in dataset.warnings)


def _counts(dataset: Dataset, known: Benchmark | None) -> str:
    """Return a text table of each split's images, seen pairs and unseen pairs, with published counts in brackets."""
    table = Table("split", box=box.SIMPLE_HEAD, show_edge=False)
    headings = ["images"] if dataset.labels.lacks_attr.any() else ["images", "seen pairs", "unseen pairs"]
    for heading in headings:
        table.add_column(heading, justify="right")
    for (seed, repeat), split in product(dataset.each_split.items(), SPLITS):
        found = repeat.labels.counts(split)[: len(headings)]
        published = known.counts[split][: len(headings)] if known else found
        row = map(("{:,} ({:,})" if known else "{:,}").format, found, published)
        name = split if seed is None else f"seed {seed}: {split}"
        table.add_row(name, *row, "differs" if found != published else "")
    return plain_text(table).rstrip()
