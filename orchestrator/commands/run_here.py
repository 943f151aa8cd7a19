"""Running a command on this machine, which may be a cluster's head."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator import events
from orchestrator.exit_status import FAILED
from orchestrator.request import Request

if TYPE_CHECKING:
    from orchestrator.sweepfile.schema import Sweep


def run_here(request: Request, load: Callable[[], "Sweep"], finished: Callable[[Path, bool], None]) -> int:
    """Run a request on this machine and return its exit status.

    Args:
        request: The command and its options.
        load: Returns the sweep. It is called only if the command needs one.
        finished: Is called at the end of `orch sweep`, with the run's folder and whether any cell failed.
    """
    from orchestrator.cache.store import cache_folder
    from orchestrator.commands.session import Session

    if request.command == "get":
        from orchestrator.commands.data_get import get_dataset

        folder = Path(request.folder or os.environ.get("ORCH_DATA") or "data").expanduser()
        get_dataset(request.subject, folder, [Path(path).expanduser() for path in request.archives])
        return 0
    cache, folder = cache_folder(request.cache), Path(request.folder or "results").expanduser()
    if request.command == "doctor":
        from orchestrator.commands.doctor import run_doctor

        with Session(request.ray) as session:
            found = run_doctor(load() if request.has_sweep else None, folder, cache, session, only=request.only)
        return FAILED if found else 0
    sweep = load()
    if request.command == "check":
        from orchestrator.commands.data_check import check_data

        check_data(sweep, cache, only=request.only)
        return 0
    with Session(request.ray) as session:
        if request.command == "embed":
            from orchestrator.commands.embed import run_embed

            failures = run_embed(sweep, folder, cache, session, only=request.only, force=request.force)
            return FAILED if failures else 0
        if request.command == "fit":
            from orchestrator.commands.fit import run_fit

            has_failed = run_fit(sweep, folder, cache, session, only=request.only, keep_split=request.keep_split)
            return FAILED if has_failed else 0
        from orchestrator.commands.sweep import compute_sweep

        done = compute_sweep(sweep, folder, cache, session, only=request.only, force=request.force)
        events.note(f"{done.computed:,} computed, {done.cached:,} cached, {done.failed:,} failed")
        finished(done.folder, bool(done.failed))
        return FAILED if done.failed else 0
