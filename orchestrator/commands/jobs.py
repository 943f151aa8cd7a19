"""Submits a command to a cluster as a Ray job, and implements `orch status`, `orch attach` and `orch cancel`."""

import math
import re
import secrets
import shlex
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from orchestrator import events
from orchestrator.cluster.bundle import preview, write_bundle
from orchestrator.cluster.link import MARK, connect, is_running
from orchestrator.cluster.relay import Follower, read_state
from orchestrator.cluster.target import NotUpError, Target
from orchestrator.commands import options
from orchestrator.commands.session import dashboard_line
from orchestrator.planning.selection import Selection
from orchestrator.ray_options import WORKER_ENVIRONMENT
from orchestrator.request import Request
from orchestrator.runs.files import require_room
from orchestrator.termination import FAILED, INTERRUPTED
from tasks.atomic import file_name, require_writable

RECONNECT_SECONDS = 120.0

_STOP_SECONDS = 30  # how long a stopped job has to save its results before Ray kills it
_LISTED = 10  # how many of the latest jobs `orch status` lists, besides any older ones that still run


def submit(request: Request, target: Target) -> int:
    """Submit a request to the cluster's head, follow it, and return its exit status."""
    results, sweep = Path("results"), preview(request) if request.has_sweep else None
    if sweep:
        Selection.parse(request.only, sweep)
    if request.command == "sweep":
        require_writable(results := Path(request.folder or results).expanduser(), "--results")
        assert sweep is not None
        require_room(results / file_name(sweep.name))
    if request.command in ("sweep", "doctor"):  # the head keeps runs in a folder of its own
        request = replace(request, folder=None)
    name = sweep.name if sweep else request.subject or "machines"
    label = re.sub(r"[^A-Za-z0-9]+", "-", f"{request.command.removeprefix('data_')} {name}")[:50]
    job_id = f"orch-{label}-{datetime.now():%m%d-%H%M}-{secrets.token_hex(2)}"
    with connect(target) as link, tempfile.TemporaryDirectory(prefix="orch-") as folder:
        metadata = {MARK: name, "request": write_bundle(Path(folder), request, job_id, sweep)}
        if same := [job["submission_id"] for job in link.jobs() if is_running(job) and job["metadata"] == metadata]:
            events.note(f"The same command is running as {(job_id := same[0])}, so this follows it")
        else:
            variables = WORKER_ENVIRONMENT | {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_SECONDS), "PYTHONUNBUFFERED": "1"}
            environment = {"working_dir": folder, "env_vars": variables}
            link.submit(job_id, metadata, "python -m orchestrator.head_job", environment)
            events.note(f"Submitted {job_id}. It goes on if this terminal closes")
    target.remember()
    return _follow(target, Follower(job_id, results))


def attach(
    job: options.JobName = None,
    results: options.Results = Path("results"),
    address: options.Address = None,
    cluster: options.Cluster = None,
) -> int:
    target = Target.of_jobs(address, cluster)
    require_writable(results, "--results")
    with connect(target) as link:
        job_id = link.find(job)["submission_id"]
    return _follow(target, Follower(job_id, results))


def status(address: options.Address = None, cluster: options.Cluster = None) -> None:
    with connect(Target.of_jobs(address, cluster)) as link:
        jobs = link.jobs()
        for job in (job for place, job in enumerate(jobs) if is_running(job) or place >= len(jobs) - _LISTED):
            words = {"SUCCEEDED": "finished", "STOPPED": "cancelled"}.get(job["status"], job["status"].lower())
            since = datetime.fromtimestamp((job["end_time"] or job["start_time"]) / 1000)
            events.note(f"{job['submission_id']}  {words}, since {since:%Y-%m-%d %H:%M}")
            if state := read_state(link, job):
                lines = [f"{label}: {text}" for label, _, _, text in state["meters"].values()]
                for line in [*(message.partition("\n")[0] for _, message in state["messages"][-1:]), *lines]:
                    events.note(f"  {line}")
        if not jobs:
            events.note("The cluster is up, and has had no job of orch")


def cancel(job: options.JobName = None, address: options.Address = None, cluster: options.Cluster = None) -> None:
    with connect(Target.of_jobs(address, cluster)) as link:
        job_id = (found := link.find(job))["submission_id"]
        if not is_running(found):
            return events.note(f"{job_id} has already ended")
        link.stop(job_id)
        while is_running(link.job(job_id)):
            time.sleep(0.5)
    return events.note(f"Cancelled {job_id}. What was finished is saved; run again to go on.")


def _follow(target: Target, follower: Follower) -> int:
    """Follow a job and return its exit status. Ctrl-C only detaches, as do `RECONNECT_SECONDS` with no connection."""
    job_id, deadline = shlex.quote(follower.job_id), math.inf
    advice = f"The job goes on: follow it with `orch attach {job_id}`, or stop it with `orch cancel {job_id}`."
    try:
        while time.monotonic() < deadline:
            with suppress(NotUpError), connect(target) as link:
                deadline = math.inf
                events.note(dashboard_line(link.url))
                return follower.follow(link)
            if deadline == math.inf:
                deadline = time.monotonic() + RECONNECT_SECONDS
                events.warn(f"the connection to the cluster is lost; trying again for {RECONNECT_SECONDS:g} s")
            time.sleep(2)
    except KeyboardInterrupt:
        events.note(f"Detached. {advice}")
        return INTERRUPTED
    events.warn(f"the cluster does not answer. {advice}", kind="error")
    return FAILED
