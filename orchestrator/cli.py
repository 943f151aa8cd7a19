"""The `orch` command line. Only the module of the command that is run is imported, so that help is instant."""

import atexit
import gc
import sys
from collections.abc import Collection
from pkgutil import resolve_name
from typing import Annotated

import typer

from orchestrator import __version__, events
from orchestrator.events import Display
from orchestrator.ray_options import NUMERIC_ENVIRONMENT, environment_with
from orchestrator.termination import INTERRUPTED, exit_status_of, outlive_readers, stop_like_ctrl_c

# The help of each command. Its function in `orchestrator.commands` declares its options, and runs it.
_COMMANDS = {
    "sweep": "Run a sweep's grid. What is cached is not computed again, so running again resumes.",
    "embed": "Only embed a sweep's images and prompts, and export them as `precomputed` files.",
    "fit": "Save one method of one cell, with its whitening and its calibrated bias, for `orch predict`.",
    "predict": "Label images with their best pairs, each with its probability and marked seen or unseen.",
    "search": "Find the images that most probably show a pair, seen or not, or one attribute or object.",
    "doctor": "Check the GPUs and versions of every machine, and a sweep's weights, data and disk space.",
    "status": "List a cluster's jobs, and how far they are. The cluster is by default the one that was used last.",
    "attach": "Follow a job on a cluster, and fetch its run's folder.",
    "cancel": "Stop a job on a cluster. What it has finished is kept.",
    "report": "Show what won, whether the difference is real, and how it compares with the paper.",
    "table": "Write one table of results and nothing else, for a paper or a spreadsheet.",
    "mistakes": "Show what a result confuses, where it gains or loses against another, and its surest mistakes.",
    "init": "Write the bundled sweeps into a folder. No file is overwritten.",
    "data check": "Show each dataset's counts beside the published ones, its bad images, and its untrained concepts.",
    "data get": "Download, verify and unpack a benchmark; or, if it has no direct link, say how to get it.",
    "cache": "Show what this machine's cache holds, or prune it.",
    "cache prune": "Delete from the cache. Runs' folders and the Hugging Face cache are not touched.",
}
# A command's function has the command's name. So has its module, except for these.
_MODULES = dict.fromkeys(("status", "attach", "cancel"), "jobs")
_MODULES |= {"search": "predict", "table": "report", "mistakes": "report", "cache_prune": "cache"}


class _Finished(Exception):
    """Raised with a command's exit status as its argument, after the command has printed all its messages."""


def _finish(status: int | None, **options: object) -> None:
    raise _Finished(status or 0)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"orch {__version__}")
        raise typer.Exit


def _own_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Sweep training-free compositional recognition over frozen vision encoders, on Ray."""


def make_app(words: Collection[str] | None = None) -> typer.Typer:
    """Return the command line. If `words` are given, a command that starts with none of them is only listed."""
    app = typer.Typer(
        callback=_own_options,
        result_callback=_finish,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    groups = {"data": typer.Typer(help="Get and check datasets.", no_args_is_help=True), "cache": typer.Typer()}
    for name, typer_group in groups.items():
        app.add_typer(typer_group, name=name)
    for name, text in _COMMANDS.items():
        is_wanted, own = words is None or name.split()[0] in words, name.replace(" ", "_")
        function = resolve_name(f"orchestrator.commands.{_MODULES.get(own, own)}:{own}") if is_wanted else lambda: None
        if name in groups:
            groups[name].callback(invoke_without_command=True, help=text)(function)
        else:
            group, _, word = name.rpartition(" ")
            groups.get(group, app).command(word, help=text)(function)
    return app


def main() -> None:
    """Run `orch`, and turn each error that the user can fix into a message and an exit status."""

    def run() -> int:
        try:
            make_app(sys.argv[1:3])()
        except _Finished as finished:
            return finished.args[0]
        except (SystemExit, KeyboardInterrupt) as stop:
            if getattr(stop, "code", INTERRUPTED) != INTERRUPTED:
                raise
            print("Interrupted. What was finished is saved; run again to go on.", file=sys.stderr)
        return INTERRUPTED

    atexit.register(gc.freeze)  # collecting torch's objects at the exit would only take time
    outlive_readers()
    stop_like_ctrl_c()
    with environment_with(NUMERIC_ENVIRONMENT), events.listening(Display()):
        sys.exit(exit_status_of(run))
