"""The entry point of a Ray job on a cluster's head. It starts in the folder that `cluster.bundle` wrote."""

import json
import os
import sys
import traceback
from dataclasses import replace
from pathlib import Path

from orchestrator import events
from orchestrator.cluster.bundle import REQUEST_FILE, SWEEP_FOLDER
from orchestrator.cluster.relay import Publisher
from orchestrator.commands.dispatch import run_here
from orchestrator.events import Display
from orchestrator.execution.startup import joined_ray
from orchestrator.ray_options import RayOptions
from orchestrator.request import Request
from orchestrator.sweepfile.load import read_sweep, validate
from orchestrator.sweepfile.schema import Sweep
from orchestrator.termination import FAILED, INTERRUPTED, exit_status_of, stop_like_ctrl_c
from tasks.atomic import file_name


def main() -> int:
    """Run the bundled request in `$ORCH_HOME`, as the job's own folder is temporary, and return its exit status."""
    bundle, home = Path.cwd(), Path(os.environ.get("ORCH_HOME") or "~/orch").expanduser()
    given = json.loads((bundle / REQUEST_FILE).read_text())
    on_ray = replace(RayOptions(**given["request"]["ray"]), address="auto")
    request = Request(**given["request"] | {"ray": on_ray, "on_head": True})

    def load() -> Sweep:
        # If the head can see the submitter's sweep file, relative paths start there, as they would for the submitter.
        file = bundle / SWEEP_FOLDER / Path(request.subject).name
        original = Path(given["home"], file.name)
        folder = original.parent if original.is_file() else home / "sweeps"
        (home / "sweeps").mkdir(exist_ok=True)
        events.note(f"On the head, the sweep's relative paths start at {folder}")
        document = read_sweep(file, request.overrides)
        document.path = Path(request.subject)
        sweep = validate(document, folder, code=file.parent)
        if request.command == "sweep":
            publisher.watch(home / "results" / file_name(sweep.name))
        return sweep

    stop_like_ctrl_c()
    with joined_ray(os.environ.get("RAY_ADDRESS") or "auto"):
        from orchestrator.execution.ray_internals import logs_folder

        publisher, status = Publisher(logs_folder(), given["id"]), FAILED
        with events.listening(Display(), publisher):  # the display writes the job's log
            try:
                home.mkdir(parents=True, exist_ok=True)
                os.chdir(home)
                status = exit_status_of(lambda: run_here(request, load))
            except KeyboardInterrupt:
                events.note("Cancelled. What was finished is saved; run again to go on.")
                status = INTERRUPTED
            except Exception:
                events.warn(traceback.format_exc(), kind="error")
            finally:
                publisher.close(status)
    return status


if __name__ == "__main__":
    sys.exit(main())
