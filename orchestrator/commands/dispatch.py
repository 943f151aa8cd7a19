"""Deciding whether a request runs on this machine or on a cluster, and running it there."""

import os
import shlex
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from orchestrator import events
from orchestrator.cluster.bundle import preview
from orchestrator.cluster.target import Target
from orchestrator.request import Request
from orchestrator.runs.files import RECORD_FILE, SOURCE_FOLDER, read_run
from orchestrator.sweepfile.load import read_sweep
from orchestrator.sweepfile.schema import Sweep
from tasks.atomic import file_name
from tasks.errors import InputError
from tasks.spec import expand


def with_sweep_of_run(request: Request, plugins: Path | None) -> Request:
    """Return a request with the folder of its `plugins` and, if it names a run's folder, with what made that run.

    Raises:
        InputError: If the run does not hold its sweep file, or if that names code and the user has not vouched for it.
    """
    request = replace(request, plugins=str(plugins.expanduser().absolute()) if plugins else None)
    folder = Path(request.subject).expanduser()
    if not (folder / RECORD_FILE).is_file():
        return request
    run = read_run(folder)
    if "source" not in run.record:
        raise InputError(f"{folder}: this run does not hold its sweep file, as an older orch made it. Give that file.")
    source, only = run.record["source"], request.only
    file = folder / SOURCE_FOLDER / file_name(source["file"])
    home = Path(source["folder"]) if os.path.isfile(Path(source["folder"], file.name)) else Path.cwd()  # noqa: PTH113
    if not only and any(cell["status"] == "pending" for cell in run.record["cells"]):
        keys = ["experiment", "model", "dataset"]
        if not request.overrides:  # those would make other cells
            keys += [key for key in ("cell", "world", "method") if not run.metrics[key].has_nulls()]
        only = [f"{key}={value}" for key in keys for value in run.metrics[key].unique(maintain_order=True)]
    overrides = [*source["overrides"], *request.overrides]
    request = replace(request, subject=str(file), overrides=overrides, only=only, home=str(home))
    if not plugins and preview(request).has_plugins():
        raise InputError(
            f"{folder}: this run's sweep runs code. If you trust it, add --plugins {shlex.quote(str(file.parent))}"
        )
    events.warn(f"the relative paths of the run's sweep start at {home}", kind="note")
    return request


def target_of(request: Request, *, local: bool, address: str | None, cluster: Path | None) -> Target:
    """Return where a request runs, going by the options or else by the sweep file's `cluster`."""
    named = None
    if request.has_sweep and not request.home:  # a run of someone else's is not sent to their cluster
        document = read_sweep(path := Path(request.subject).expanduser(), request.overrides)
        if isinstance(text := document.data.get("cluster"), str) and not (local or address or cluster):
            try:
                named = path.parent / Path(expand(text)).expanduser() if expand(text).strip() else None
            except (ValueError, RuntimeError) as error:
                raise InputError(f"{document.where(('cluster',))}: {error}.") from None
    return Target.choose(local=local, address=address, cluster=cluster, named=named)


def dispatch(request: Request, target: Target, load: Callable[[], Sweep] | None = None) -> int:
    """Run a request on this machine or on a cluster, and return its exit status.

    If `load` is given and the request runs on this machine, `load` supplies the sweep in place of the sweep file.
    """
    if target.takes_jobs:
        from orchestrator.commands.jobs import submit

        return submit(request, target)
    request = replace(request, ray=replace(request.ray, address=target.address))
    load = load or request.load_sweep
    return run_here(request, load)


def run_here(request: Request, load: Callable[[], Sweep]) -> int:
    """Run a request on this machine and return its exit status. `load` is called if the command needs a sweep."""
    return import_module(f"orchestrator.commands.{request.command}").run(request, load)
