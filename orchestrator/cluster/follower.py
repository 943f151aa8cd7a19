"""Showing a cluster job's progress as if it ran on this machine, and downloading its run folder."""

import io
import json
import tempfile
import time
import zipfile
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

import polars as pl

from orchestrator import events
from orchestrator.cluster.link import Link, is_running
from orchestrator.cluster.publisher import STATE_VERSION, part_file, run_file, state_file
from orchestrator.events import Progress
from orchestrator.exit_status import FAILED, point_to_run
from orchestrator.interrupts import INTERRUPTED
from orchestrator.runs.files import METRICS_FILE, SPLITS_FOLDER, require_room
from orchestrator.runs.folder import read_run
from orchestrator.runs.groups import discard_groups, save_groups
from orchestrator.runs.previous_run import PreviousRun
from tasks.atomic import write_file
from tasks.errors import InputError
from tasks.filenames import file_name

_POLL_SECONDS = 0.5
_LAST_LINES = 15


def read_state(link: Link, job: dict[str, Any]) -> dict[str, Any] | None:
    """Return the state that a job's `Publisher` last wrote, or None if there is none to read.

    Raises:
        InputError: If the state was written by a newer release of orch.
    """
    link.download(job, state_file(job["submission_id"]), content := io.BytesIO())
    try:
        state = json.loads(content.getvalue())
    except ValueError:
        return None
    if state["version"] > STATE_VERSION:
        raise InputError(f"the job {job['submission_id']} is from a newer orch. Upgrade this one.")
    return state


class _RemoteProgress(Progress):
    """A progress meter that shows the status text of a meter in the job."""

    text = ""

    def status(self) -> str:
        return self.text


class Follower:
    """A watcher of one job. It remembers what it has shown and fetched, so it can resume over a new `Link`."""

    def __init__(self, job_id: str, results: Path) -> None:
        self.job_id, self._results = job_id, results
        self._shown, self._fetched = 0, None
        self._parts: list[bytes] = []  # the parts of a large archive that have arrived; a new link resumes after them
        self._meters: dict[str, tuple[_RemoteProgress, ExitStack]] = {}

    def follow(self, link: Link) -> int:
        """Show the job's progress and fetch its run until the job ends, and return its exit status."""
        try:
            while True:
                job = link.job(self.job_id)  # before the state: if the job has ended, the state is then final
                if state := read_state(link, job):
                    self._show(state["messages"], state["meters"])
                    folder = self._fetch(link, job, state["run"])
                    if state["status"] is not None:
                        if folder and state["status"] != INTERRUPTED:
                            point_to_run(folder, state["status"] == FAILED)
                        return state["status"]
                if not is_running(job):
                    return self._ended_abruptly(link, job)
                time.sleep(_POLL_SECONDS)
        finally:
            self._show([], {})

    def _ended_abruptly(self, link: Link, job: dict[str, Any]) -> int:
        """Report a job that ended without publishing an exit status, and return a status for it."""
        if job["status"] == "STOPPED":
            events.note("Cancelled. What was finished is saved; run again to go on.")
            return INTERRUPTED
        lines = (link.output(self.job_id) or job.get("message") or "").strip().splitlines()[-_LAST_LINES:]
        advice = "Run again to go on. If a module is missing, install orch on the cluster again with `ray up`"
        events.warn(
            "\n".join([f"the job {self.job_id} ended abruptly. {advice}. It ended with:", *lines]), kind="error"
        )
        return FAILED

    def _show(self, messages: list[tuple[str | None, str]], meters: dict[str, Any]) -> None:
        """Show the job's new messages, and make the local progress meters match the job's."""
        for key in self._meters.keys() - meters.keys():
            self._meters.pop(key)[1].close()
        for kind, message in messages[self._shown :]:
            self._shown += 1
            if kind:
                events.warn(message, kind=kind)
            else:
                events.note(message)
        for key, (label, done, total, text) in meters.items():
            if key not in self._meters:
                meter = _RemoteProgress(label, total, "")
                stack = ExitStack()
                self._meters[key] = meter, stack
                stack.enter_context(meter)
            meter = self._meters[key][0]
            meter.label, meter.text = label, text
            meter.set(done, total)

    def _fetch(self, link: Link, job: dict[str, Any], run: dict[str, Any] | None) -> Path | None:
        """Download and unpack the job's run if it has changed, and return its local folder (None if no run yet)."""
        if run is None:
            return None
        folder = self._results / file_name(run["name"])
        if run["written"] != self._fetched:
            for number in range(len(self._parts), run.get("parts", 0)):
                link.download(job, part_file(self.job_id, number), part := io.BytesIO())
                self._parts.append(part.getvalue())
            with tempfile.TemporaryFile() as file:
                if self._parts:
                    file.writelines(self._parts)
                    self._parts.clear()
                else:
                    link.download(job, run_file(self.job_id), file)
                try:
                    self._unpack(zipfile.ZipFile(file), folder)
                except zipfile.BadZipFile:
                    raise ConnectionError("the run's folder did not arrive whole") from None
            (fetched := read_run(folder)).prune()
            if fetched.record["status"] == "running":
                discard_groups(folder)
            else:
                save_groups(fetched)
            self._fetched = run["written"]
        return folder

    def _unpack(self, archive: zipfile.ZipFile, folder: Path) -> None:
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(damaged)
        require_room(folder, [name for name in archive.namelist() if name.startswith(f"{SPLITS_FOLDER}/")])
        if copy := PreviousRun(folder).protect(pl.read_parquet(archive.read(METRICS_FILE))):
            events.note(f"Earlier results that this run replaces are kept in {copy}")
        for name in archive.namelist():
            write_file(folder.joinpath(*map(file_name, PurePosixPath(name).parts)), archive.read(name))
