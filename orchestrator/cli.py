"""The `orch` command line. Each command imports its code when it is run, so that help is instant."""

import atexit
import gc
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from orchestrator import __version__, events
from orchestrator import cli_options as shared
from orchestrator.environment import environment_with
from orchestrator.escaping import plain_console
from orchestrator.exit_status import FAILED, exit_status_of
from orchestrator.interrupts import INTERRUPTED, stop_like_ctrl_c
from orchestrator.ray_options import CELL_SECONDS, ENCODER_SECONDS, GPU_WAIT_SECONDS, NUMERIC_ENVIRONMENT, RayOptions
from orchestrator.request import Request
from orchestrator.streams import outlive_readers
from orchestrator.terminal.display import Display

if TYPE_CHECKING:
    from orchestrator.execution.new_images import NewImages

app = typer.Typer(
    help="Sweep training-free compositional recognition over frozen vision encoders, on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

data = typer.Typer(help="Get and check datasets.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(data, name="data")
caches = typer.Typer(rich_markup_mode=None)
app.add_typer(caches, name="cache")


class _Reported(Exception):
    """Raised to end a command with the exit status `status`, after it has printed all its messages."""

    def __init__(self, status: int) -> None:
        self.status = status


def _print_version(asked: bool) -> None:
    if asked:
        print(f"orch {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Options of `orch` itself."""


def _dispatch(request: Request, local: bool, address: str | None, cluster: Path | None) -> NoReturn:
    from orchestrator.commands.dispatch import dispatch, target_of

    raise _Reported(dispatch(request, target_of(request, local=local, address=address, cluster=cluster)))


@app.command()
def sweep(
    file: shared.SweepFile,
    results: shared.Results = Path("results"),
    cache: shared.CacheFolder = None,
    only: shared.Only = None,
    overrides: shared.Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the cells and what is cached; do nothing.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --dry-run, print the cells as JSON.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Recompute embeddings and cells that are cached.")] = False,
    local: shared.Local = False,
    address: shared.Address = None,
    cluster: shared.Cluster = None,
    cpu: shared.Cpu = False,
    gpu_wait: shared.GpuWait = GPU_WAIT_SECONDS,
    encoder_timeout: shared.EncoderTimeout = ENCODER_SECONDS,
    cell_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.001, max=1e6, help="How long one cell may run.")
    ] = CELL_SECONDS,
    keep_alive: Annotated[
        bool, typer.Option("--keep-alive", help="Keep an embedded dashboard open afterwards.")
    ] = False,
    ray: Annotated[bool, typer.Option("--ray", help="Start Ray even if the cells would be done sooner.")] = False,
) -> None:
    """Run a sweep's grid. What is cached is not computed again, so running again resumes."""
    if as_json and not dry_run:
        raise typer.BadParameter("--json goes with --dry-run")
    options = RayOptions(None, cpu, keep_alive, cell_timeout, gpu_wait, encoder_timeout, always=ray)
    request = Request("sweep", file, str(results), cache, only or (), overrides or (), force=force, ray=options)
    if not dry_run:
        _dispatch(request, local, address, cluster)
    from orchestrator.commands import dry_run as planning
    from orchestrator.commands.dispatch import target_of
    from orchestrator.terminal.plan import print_plan

    target = target_of(request, local=local, address=address, cluster=cluster)
    plan = planning.dry_run(request, target)
    if as_json:
        print(json.dumps({"cells": plan.cells}, indent=1))
        return
    print_plan(plan)
    if target.takes_jobs:
        events.note(f"It runs on {target.file or target.address}. For this machine's cache, add --local")


@app.command()
def embed(
    file: shared.SweepFile,
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="Where DIR/<dataset>/<model>.npz go.", show_default=False)
    ],
    cache: shared.CacheFolder = None,
    only: shared.Only = None,
    overrides: shared.Overrides = None,
    force: Annotated[bool, typer.Option("--force", help="Recompute embeddings that are cached.")] = False,
    local: shared.Local = False,
    address: shared.Address = None,
    cluster: shared.Cluster = None,
    cpu: shared.Cpu = False,
    gpu_wait: shared.GpuWait = GPU_WAIT_SECONDS,
    encoder_timeout: shared.EncoderTimeout = ENCODER_SECONDS,
) -> None:
    """Only embed a sweep's images and prompts, and export them as `precomputed` files."""
    options = RayOptions(cpu=cpu, gpu_wait_seconds=gpu_wait, encoder_seconds=encoder_timeout)
    request = Request("embed", file, str(output), cache, only or (), overrides or (), force=force, ray=options)
    _dispatch(request, local, address, cluster)


@app.command()
def fit(
    file: shared.SweepFile,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = Path("model.safetensors"),
    cache: shared.CacheFolder = None,
    only: shared.Only = None,
    overrides: shared.Overrides = None,
    keep_split: Annotated[
        bool, typer.Option("--keep-split", help="Fit on the split that a sweep would make, not on all the images.")
    ] = False,
    local: shared.Local = False,
    address: shared.Address = None,
    cluster: shared.Cluster = None,
    cpu: shared.Cpu = False,
    gpu_wait: shared.GpuWait = GPU_WAIT_SECONDS,
    encoder_timeout: shared.EncoderTimeout = ENCODER_SECONDS,
) -> None:
    """Save one method of one cell, with its whitening and its calibrated bias, for `orch predict`."""
    options = RayOptions(cpu=cpu, gpu_wait_seconds=gpu_wait, encoder_seconds=encoder_timeout)
    request = Request("fit", file, str(output), cache, only or (), overrides or (), keep_split=keep_split, ray=options)
    _dispatch(request, local, address, cluster)


@app.command()
def predict(
    model: shared.FittedFile,
    images: shared.Images,
    top: Annotated[int, typer.Option(metavar="K", min=1, max=100, help="How many pairs for each image.")] = 3,
    bias: shared.Bias = None,
    form: Annotated[
        str | None, typer.Option("--format", metavar="F", help="table, csv or jsonl.  [default: by --output]")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the labels to this file.")] = None,
    overrides: shared.EncoderOverrides = None,
    plugins: shared.Plugins = None,
    same_model: shared.SameModel = False,
    cache: shared.CacheFolder = None,
    min_probability: Annotated[
        float | None, typer.Option(metavar="P", help="Give no label if the best one is less probable than this.")
    ] = None,
    abstain_unfamiliar: Annotated[
        bool, typer.Option("--abstain-unfamiliar", help="Give no label to an image that is unlike the training ones.")
    ] = False,
) -> None:
    """Label images with their best pairs, each with its probability and marked seen or unseen."""
    from orchestrator.commands import predict as predicting
    from orchestrator.commands.output import Destination

    with _new_images(model, images, cache, overrides, plugins, same_model, output) as found:
        has_failures = predicting.predict(
            found, Destination(output, form), predicting.Asked(top, bias, min_probability, abstain_unfamiliar)
        )
    raise _Reported(FAILED if has_failures else 0)


@app.command()
def search(
    model: shared.FittedFile,
    images: shared.Images,
    attr: Annotated[str | None, typer.Option(metavar="A", help="The attribute to find.")] = None,
    obj: Annotated[str | None, typer.Option(metavar="O", help="The object to find.")] = None,
    top: Annotated[int, typer.Option(metavar="K", min=1, help="How many images to list.")] = 20,
    bias: shared.Bias = None,
    form: Annotated[
        str | None, typer.Option("--format", metavar="F", help="table, csv, jsonl or html.  [default: by --output]")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write what is found to this file.")] = None,
    overrides: shared.EncoderOverrides = None,
    plugins: shared.Plugins = None,
    same_model: shared.SameModel = False,
    cache: shared.CacheFolder = None,
) -> None:
    """Find the images that most probably show a pair, seen or not, or one attribute or object."""
    from orchestrator.commands import search as searching
    from orchestrator.commands.output import Destination

    with _new_images(model, images, cache, overrides, plugins, same_model, output) as found:
        has_failures = searching.search(found, Destination(output, form), attr=attr, obj=obj, top=top, bias=bias)
    raise _Reported(FAILED if has_failures else 0)


@contextmanager
def _new_images(
    model: Path,
    images: list[Path],
    cache: str | None,
    overrides: list[str] | None,
    plugins: Path | None,
    same_model: bool,
    output: Path | None,
) -> Iterator["NewImages"]:
    """Yield the images that `orch predict` or `orch search` was given. Progress is kept out of a pipe meanwhile."""
    from orchestrator.cache.store import cache_folder, writable_cache
    from orchestrator.execution.new_images import NewImages

    with (
        events.listening(Display(quiet=not (output or sys.stdout.isatty()))),
        writable_cache(cache_folder(cache)) as usable_cache,
    ):
        yield NewImages(model, images, usable_cache, overrides or (), plugins, same_model)


@app.command()
def doctor(
    file: Annotated[
        str | None, typer.Argument(metavar="[SWEEP]", help="A sweep file, whose needs are checked too.")
    ] = None,
    results: shared.Results = Path("results"),
    cache: shared.CacheFolder = None,
    only: shared.Only = None,
    overrides: shared.Overrides = None,
    local: shared.Local = False,
    address: shared.Address = None,
    cluster: shared.Cluster = None,
    cpu: shared.Cpu = False,
) -> None:
    """Check the GPUs and versions of every machine, and a sweep's weights, data, disk space and time."""
    if not file and (only or overrides):
        raise typer.BadParameter("--only and --set go with a sweep file")
    request = Request("doctor", file or "", str(results), cache, only or (), overrides or (), ray=RayOptions(cpu=cpu))
    _dispatch(request, local, address, cluster)


@app.command()
def status(address: shared.Address = None, cluster: shared.Cluster = None) -> None:
    """List a cluster's jobs, and how far they are. The cluster is by default the one that was used last."""
    from orchestrator.cluster.target import Target
    from orchestrator.commands import jobs

    jobs.show_status(Target.of_jobs(address, cluster))


@app.command()
def attach(
    job: shared.JobName = None,
    results: shared.Results = Path("results"),
    address: shared.Address = None,
    cluster: shared.Cluster = None,
) -> None:
    """Follow a job on a cluster, and fetch its run's folder."""
    from orchestrator.cluster.target import Target
    from orchestrator.commands import jobs

    raise _Reported(jobs.attach(job, Target.of_jobs(address, cluster), results.expanduser()))


@app.command()
def cancel(job: shared.JobName = None, address: shared.Address = None, cluster: shared.Cluster = None) -> None:
    """Stop a job on a cluster. What it has finished is kept."""
    from orchestrator.cluster.target import Target
    from orchestrator.commands import jobs

    jobs.cancel(job, Target.of_jobs(address, cluster))


@app.command()
def report(
    run: shared.RunName = None,
    results: shared.Results = Path("results"),
    form: Annotated[
        str | None,
        typer.Option("--format", metavar="F", help="rich, markdown, latex, csv or html.  [default: by --output]"),
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report to this file.")] = None,
    figures: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write figures, as PNG and PDF.")] = None,
    against: Annotated[str | None, typer.Option(metavar="RUN", help="Compare with `paper`, or another run.")] = None,
    experiment: shared.Experiments = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Show these metrics, or `all`, in place of the usual ones.")
    ] = None,
    only: shared.Only = None,
    intervals: shared.Intervals = False,
    decimals: shared.Decimals = 2,
    full: Annotated[bool, typer.Option("--full", help="In the terminal, show every table and finding.")] = False,
    width: Annotated[
        float | None, typer.Option(metavar="INCHES", min=2, max=20, help="Draw figures for a paper's column this wide.")
    ] = None,
) -> None:
    """Show what won, whether the difference is real, and how it compares with the paper."""
    from orchestrator.commands import report as reporting
    from orchestrator.commands.output import Destination
    from orchestrator.report.compose import View
    from orchestrator.report.document import Digits
    from orchestrator.runs.folder import find_run, read_run

    if width and not figures:
        raise typer.BadParameter("--width goes with --figures")
    found = read_run(find_run(run, results := results.expanduser()))
    other = against if against in (None, "paper") else read_run(find_run(against, results))
    filters = _filters(only, experiment)
    view = View(filters, _listed(metric), other, Digits(decimals), intervals, brief=not full)
    reporting.report(
        found,
        view,
        plain_console(),
        Destination(output and output.expanduser(), form),
        figures and figures.expanduser(),
        width,
    )


@app.command()
def table(
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="Runs' folders or names.  [default: the latest]")
    ] = None,
    results: shared.Results = Path("results"),
    rows: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The axes of the rows.  [default: whatever varies]")
    ] = None,
    columns: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The axes of the columns.  [default: dataset]")
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The metrics to show.  [default: the one that ranks]")
    ] = None,
    experiment: shared.Experiments = None,
    only: shared.Only = None,
    form: Annotated[
        str | None, typer.Option("--format", metavar="F", help="rich, latex, markdown or csv.  [default: by --output]")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the table to this file.")] = None,
    intervals: shared.Intervals = False,
    sd: Annotated[bool, typer.Option("--sd", help="Show the standard deviation over splits or seeds.")] = False,
    decimals: shared.Decimals = 1,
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
    """Write one table of results and nothing else, for a paper or a spreadsheet."""
    from orchestrator.commands.output import Destination
    from orchestrator.commands.table import write_table
    from orchestrator.report.layout import Layout
    from orchestrator.runs.folder import find_run, read_run

    found = [read_run(find_run(run, results.expanduser())) for run in runs or [None]]  # type: ignore[list-item]
    filters = _filters(only, experiment)
    quoted = published and published.expanduser()
    layout = Layout(
        _listed(rows), _listed(columns), _listed(metric), filters, intervals, sd, decimals, best, quoted, mean
    )
    write_table(found, layout, Destination(output and output.expanduser(), form))


@app.command()
def mistakes(
    run: shared.RunName = None,
    results: shared.Results = Path("results"),
    experiment: shared.Experiments = None,
    only: shared.Only = None,
    against: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A", help="Compare with the result that has this value instead.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="K", min=1, help="How many rows each table has.")] = 10,
    form: Annotated[
        str | None, typer.Option("--format", metavar="F", help="rich, csv or html.  [default: by --output]")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write them to this file.")] = None,
) -> None:
    """Show what a result confuses, where it gains or loses against another, and its surest mistakes."""
    from orchestrator.commands.mistakes import show_mistakes
    from orchestrator.commands.output import Destination
    from orchestrator.runs.folder import find_run, read_run

    found, destination = (
        read_run(find_run(run, results.expanduser())),
        Destination(output and output.expanduser(), form),
    )
    show_mistakes(found, _filters(only, experiment), against or (), top, destination)


def _filters(only: list[str] | None, experiments: list[str] | None) -> list[str]:
    """Return the filters of `--only`, followed by those that `--experiment` stands for."""
    return [*(only or ()), *(f"experiment={names}" for names in experiments or ())]


def _listed(options: list[str] | None) -> list[str]:
    """Return the names that a repeated option gives, each of which may list several with commas."""
    return [name.strip() for option in options or () for name in option.split(",")]


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write them.")] = Path()) -> None:
    """Write the bundled sweeps and cluster files into a folder. No file is overwritten."""
    from orchestrator.commands import init as starting

    starting.init(folder.expanduser())


@caches.callback(invoke_without_command=True)
def cache_show(context: typer.Context, cache: shared.CacheFolder = None) -> None:
    """Show what this machine's cache holds, or prune it."""
    from orchestrator.cache.store import Cache, cache_folder
    from orchestrator.commands.cache import show_cache

    context.obj = cache
    if context.invoked_subcommand is None:
        show_cache(Cache(cache_folder(cache)))


@caches.command("prune")
def cache_prune(
    context: typer.Context,
    what: Annotated[
        list[str] | None, typer.Argument(metavar="[WHAT]...", help="Kinds or ids that `orch cache` shows, or all.")
    ] = None,
    older_than: Annotated[
        float | None,
        typer.Option(metavar="DAYS", min=0, help="Only what is unused for so long.  [default: 30 without WHAT]"),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say how much that is.")] = False,
    cache: shared.CacheFolder = None,
) -> None:
    """Delete from the cache. Runs' folders and the Hugging Face cache are not touched."""
    from orchestrator.cache.store import Cache, cache_folder
    from orchestrator.commands.cache import prune_cache

    prune_cache(Cache(cache_folder(cache or context.obj)), what or (), older_than, dry_run=dry_run)


@data.command("check")
def data_check(
    file: shared.SweepFile,
    cache: shared.CacheFolder = None,
    only: shared.Only = None,
    overrides: shared.Overrides = None,
    local: shared.Local = False,
    address: shared.Address = None,
    cluster: shared.Cluster = None,
) -> None:
    """Show each dataset's counts beside the published ones, its bad images, and concepts absent from training."""
    _dispatch(Request("check", file, None, cache, only or (), overrides or ()), local, address, cluster)


@data.command("get")
def data_get(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="mit-states, ut-zappos, vaw-czsl, clothing16k, cgqa, waterbirds or celeba; or the tutorial's shapes.",
        ),
    ],
    to: Annotated[
        str | None, typer.Option(metavar="DIR", help="The folder of all datasets.  [default: $ORCH_DATA, or data]")
    ] = None,
    archive: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A copy of one of its archives. May be repeated.")
    ] = None,
    local: shared.Local = False,
    address: shared.Address = None,
    cluster: shared.Cluster = None,
) -> None:
    """Download, verify and unpack a benchmark; or, if it has no direct link, say how to get it."""
    _dispatch(Request("get", name, to, archives=archive or ()), local, address, cluster)


def main() -> None:
    """Run `orch`, and turn each error that the user can fix into a message and an exit status."""

    def run() -> int:
        try:
            app()
        except _Reported as reported:
            return reported.status
        except SystemExit as stop:
            if stop.code == INTERRUPTED:
                print("Interrupted. What was finished is saved; run again to go on.", file=sys.stderr)
            raise
        return 0

    atexit.register(gc.freeze)  # collecting torch's objects at the exit would only take time
    outlive_readers()
    stop_like_ctrl_c()
    with environment_with(NUMERIC_ENVIRONMENT), events.listening(Display()):
        sys.exit(exit_status_of(run))
