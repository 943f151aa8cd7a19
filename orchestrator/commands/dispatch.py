"""Deciding whether a request runs on this machine or on a cluster, and running it there."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from orchestrator.cluster.target import Target
from orchestrator.request import Request
from orchestrator.sweepfile.load import load_sweep, read_sweep
from orchestrator.sweepfile.schema import Sweep
from tasks.errors import InputError
from tasks.spec import expand


def target_of(request: Request, *, local: bool, address: str | None, cluster: Path | None) -> Target:
    """Return where a request runs, going by the options or else by the sweep file's `cluster`."""
    named = None
    if request.has_sweep:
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
    load = load or partial(load_sweep, Path(request.subject).expanduser(), request.overrides)
    return run_here(request, load)


def run_here(request: Request, load: Callable[[], Sweep]) -> int:
    """Run a request on this machine and return its exit status. `load` is called if the command needs a sweep."""
    return import_module(f"orchestrator.commands.{request.command}").run(request, load)
