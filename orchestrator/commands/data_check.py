"""`orch data check`: shows each dataset's counts beside the published ones, and any problems with the dataset."""

from collections.abc import Callable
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
from tasks.datasets.published import BENCHMARKS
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
            lines += [_vocabulary(dataset), _counts(dataset), *_prompts(sweep, dataset)]
            if not any(dataset.labels.untrained()) and not dataset.labels.lacks_attr.any():
                lines.append("Every attribute and object has a training image.")
            lines += _account(dataset)
            lines += (f"warning: {warning}" for warning in dataset.warnings)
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


def _account(dataset: Dataset) -> list[str]:
    """Return a line on what was used of a dataset's files and one on all that was left, if anything was left."""
    account = dataset.manifest.account
    used = dict.fromkeys(f"{it} as {it.detail}" if it.detail else str(it) for it in account if it.use is Use.USED)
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


def _prompts(sweep: Sweep, dataset: Dataset) -> list[str]:
    """Show some of the prompts that the sweep's experiments would make of a dataset's labels."""
    users = [name for name, each in sweep.experiments.items() if dataset.name in (each.datasets or sweep.datasets)]
    lines = (line for name in users for line in sweep.prompts_for(name, dataset.name).examples(dataset.labels))
    return [f"Prompts, for the methods that read them:{first_few(list(dict.fromkeys(lines)))}"] if users else []


def _counts(dataset: Dataset) -> str:
    """Return a text table of each split's images, seen pairs and unseen pairs, with published counts in brackets."""
    known = BENCHMARKS.get(dataset.manifest.benchmark or "")
    table = Table("split", box=box.SIMPLE_HEAD, show_edge=False)
    headings = ["images"] if dataset.labels.lacks_attr.any() else ["images", "seen pairs", "unseen pairs"]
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
