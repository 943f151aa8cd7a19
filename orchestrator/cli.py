"""The `orch` command line. Each command imports its code when it is run, so that help is instant."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator import __version__

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

app = typer.Typer(
    help="Sweep training-free compositional recognition over frozen vision encoders, on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

SweepFile = Annotated[Path, typer.Argument(metavar="FILE", help="The sweep file.", show_default=False)]
Results = Annotated[Path, typer.Option(metavar="DIR", help="The folder that holds a folder for each run.")]
CacheFolder = Annotated[
    Path | None,
    typer.Option("--cache", metavar="DIR", help="The cache's folder.  [default: $ORCH_CACHE, or the user's cache]"),
]
Only = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=A,B", help="Keep only these models, datasets, experiments, ... May be repeated."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a value of the file, as in models.m.name=x. May be repeated."
    ),
]

data = typer.Typer(help="Get and check datasets.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(data, name="data")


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


@app.command()
def sweep(
    file: SweepFile,
    results: Results = Path("results"),
    cache: CacheFolder = None,
    only: Only = None,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the cells and what is cached; do nothing.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --dry-run, print the cells as JSON.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Recompute embeddings and cells that are cached.")] = False,
    local: Annotated[bool, typer.Option("--local", help="Run on this machine.")] = False,
) -> None:
    """Run a sweep's grid. What is cached is not computed again, so running again resumes."""
    import shlex

    from orchestrator.cache.store import cache_folder
    from orchestrator.sweepfile.load import load_sweep
    from orchestrator.terminal.reporter import Reporter

    if as_json and not dry_run:
        raise typer.BadParameter("--json goes with --dry-run")
    loaded = load_sweep(file.expanduser(), overrides or ())
    if dry_run:
        from orchestrator.commands import dry_run as planning

        planning.dry_run(loaded, cache_folder(cache), only=only or (), force=force, as_json=as_json)
        return
    from orchestrator.commands.sweep import run_sweep

    reporter = Reporter()
    done = run_sweep(loaded, results.expanduser(), cache_folder(cache), reporter, only=only or (), force=force)
    reporter.note(f"{done.computed:,} computed, {done.cached:,} cached, {done.failed:,} failed")
    reporter.note(f"See the results with: orch report {shlex.quote(str(done.folder))}")
    if done.failed:
        reporter.warn(f"the tracebacks are in {done.folder / 'run.json'}", kind="failed")
        raise typer.Exit(FAILED)


@app.command()
def embed(
    file: SweepFile,
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="Where DIR/<dataset>/<model>.npz go.", show_default=False)
    ],
    cache: CacheFolder = None,
    only: Only = None,
    overrides: Overrides = None,
    force: Annotated[bool, typer.Option("--force", help="Recompute embeddings that are cached.")] = False,
) -> None:
    """Only embed a sweep's images and prompts, and export them as `precomputed` files."""
    from orchestrator.cache.store import cache_folder
    from orchestrator.commands.embed import run_embed
    from orchestrator.sweepfile.load import load_sweep
    from orchestrator.terminal.reporter import Reporter

    loaded = load_sweep(file.expanduser(), overrides or ())
    if run_embed(loaded, output.expanduser(), cache_folder(cache), Reporter(), only=only or (), force=force):
        raise typer.Exit(FAILED)


@app.command()
def report(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's folder or name.  [default: the latest]")
    ] = None,
    results: Results = Path("results"),
    metric: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Show these metrics, or `all`, in place of the usual ones.")
    ] = None,
) -> None:
    """Show a run's results."""
    from orchestrator.report.terminal import print_report
    from orchestrator.runs.folder import find_run, read_run
    from orchestrator.terminal.text import make_console

    metrics = [name.strip() for option in metric or () for name in option.split(",")]
    print_report(make_console(), read_run(find_run(run, results.expanduser())), metrics)


@data.command("check")
def data_check(file: SweepFile, cache: CacheFolder = None, only: Only = None, overrides: Overrides = None) -> None:
    """Show each dataset's counts beside the published ones, its bad images, and concepts absent from training."""
    from orchestrator.cache.store import cache_folder
    from orchestrator.commands.data_check import check_data
    from orchestrator.sweepfile.load import load_sweep
    from orchestrator.terminal.reporter import Reporter

    check_data(load_sweep(file.expanduser(), overrides or ()), cache_folder(cache), Reporter(), only=only or ())


@data.command("get")
def data_get(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="mit-states, ut-zappos, vaw-czsl, clothing16k, cgqa, waterbirds or celeba."
        ),
    ],
    to: Annotated[
        Path, typer.Option(metavar="DIR", envvar="ORCH_DATA", help="The folder that holds a folder for each dataset.")
    ] = Path("data"),
    archive: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A local copy of one of its archives. May be repeated.")
    ] = None,
) -> None:
    """Download, verify and unpack a benchmark; or, if it has no direct link, say how to get it."""
    from orchestrator.commands.data_get import get_dataset
    from orchestrator.terminal.reporter import Reporter

    get_dataset(name, to.expanduser(), [path.expanduser() for path in archive or ()], Reporter())


def main() -> None:
    """Run `orch`, and turn what a user can mend into a message and an exit status."""
    from orchestrator.atomic import StorageError
    from tasks.errors import DownloadError, InputError

    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # A batch system's request to stop is treated like Ctrl-C, which saves what is done.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
    try:
        app()
    except (InputError, StorageError, DownloadError) as error:
        from orchestrator.terminal.reporter import Reporter

        Reporter().warn(str(error), kind="error")
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
    except SystemExit as stop:
        if stop.code == INTERRUPTED:
            print("Interrupted. What was finished is saved; run again to go on.", file=sys.stderr)
        raise
