"""Deciding whether a request runs on this machine or on a cluster, and running it there."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from orchestrator.cache.store import cache_folder
from orchestrator.cluster.target import Target
from orchestrator.commands.data_check import check_data
from orchestrator.commands.data_get import get_dataset
from orchestrator.commands.doctor import run_doctor
from orchestrator.commands.embed import run_embed
from orchestrator.commands.session import Session
from orchestrator.commands.sweep import compute_sweep
from orchestrator.exit_status import FAILED, point_to_run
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
    return run_here(request, load, point_to_run)


def run_here(request: Request, load: Callable[[], Sweep], finished: Callable[[Path, bool], None]) -> int:
    """Run a request on this machine and return its exit status.

    Args:
        request: The command and its options.
        load: Returns the sweep. It is called only if the command needs one.
        finished: Is called at the end of `orch sweep`, with the run's folder and whether any cell failed.
    """
    if request.command == "get":
        folder = Path(request.folder or os.environ.get("ORCH_DATA") or "data").expanduser()
        get_dataset(request.subject, folder, [Path(path).expanduser() for path in request.archives])
        return 0
    cache, folder = cache_folder(request.cache), Path(request.folder or "results").expanduser()
    if request.command == "doctor":
        with Session(request.ray) as session:
            found = run_doctor(load() if request.has_sweep else None, folder, cache, session, only=request.only)
        return FAILED if found else 0
    sweep = load()
    if request.command == "check":
        check_data(sweep, cache, only=request.only)
        return 0
    with Session(request.ray) as session:
        if request.command == "embed":
            return FAILED if run_embed(sweep, folder, cache, session, only=request.only, force=request.force) else 0
        if request.command == "fit":
            from orchestrator.commands.fit import run_fit  # it imports torch

            has_failed = run_fit(sweep, folder, cache, session, only=request.only, keep_split=request.keep_split)
            return FAILED if has_failed else 0
        folder, has_failed = compute_sweep(sweep, folder, cache, session, only=request.only, force=request.force)
        finished(folder, has_failed)
        return FAILED if has_failed else 0
