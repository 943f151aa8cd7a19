"""Relaying a job's progress and run folder: the head publishes them as files, and the laptop follows those."""

import io
import json
import math
import tempfile
import threading
import time
import zipfile
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import polars as pl

from orchestrator import events
from orchestrator.cluster.link import Link, is_running
from orchestrator.events import Stage
from orchestrator.runs.files import (
    METRICS_FILE,
    RECORD_FILE,
    SPLITS_FOLDER,
    discard_groups,
    lasting_files,
    read_run,
    require_room,
    run_files,
    save_groups,
)
from orchestrator.runs.frames import PreviousRun
from orchestrator.termination import FAILED, INTERRUPTED, point_to_run
from tasks.atomic import StorageError, atomic_write, file_name, write_file
from tasks.errors import InputError

STATE_VERSION = 1

_STATE_SECONDS = 0.5
_RUN_SECONDS = 20.0
# The dashboard cuts any transfer off after five minutes, whatever timeout is asked for.
# A part takes that long at 14 kB/s.
_PART_BYTES = 4 << 20
_POLL_SECONDS = 0.5
_LAST_LINES = 15


def state_file(job_id: str) -> str:
    """Return the name of the JSON file that holds a job's `messages`, `meters`, `run` and exit `status`."""
    return f"{job_id}.state.json"


def run_file(job_id: str) -> str:
    """Return the name of the zip archive of a job's run folder."""
    return f"{job_id}.run.zip"


def part_file(job_id: str, number: int) -> str:
    """Return the name of one part of a run's archive. A large archive is also published in parts when the job ends."""
    return f"{run_file(job_id)}.{number}"


class Publisher:
    """An event listener that keeps a job's state file and run archive up to date in the folder `logs`."""

    def __init__(self, logs: Path, job_id: str) -> None:
        self._logs, self._id = logs, job_id
        self._run: Path | None = None
        self._written_at_start: int | None = None
        self._written_at_last_pack: int | None = None
        self._messages: list[tuple[str | None, str]] = []
        self._meters: dict[str, Stage | None] = {}
        self._packed: dict[str, Any] | None = None
        self._pack_due, self._closing = 0.0, threading.Event()
        self._thread = threading.Thread(target=self._keep_publishing, daemon=True)
        self._thread.start()

    def message(self, text: str, kind: str | None) -> None:
        self._messages.append((kind, text))

    def stage(self, key: str, state: Stage | None) -> None:
        self._meters[key] = state

    def watch(self, run: Path) -> None:
        """Start publishing the run folder `run` whenever the job rewrites it."""
        self._written_at_start = _written(run)
        self._run = run

    def close(self, status: int) -> None:
        """Stop the background thread, and publish the final state with the job's exit `status`."""
        self._closing.set()
        self._thread.join()
        self._publish(status)

    def _keep_publishing(self) -> None:
        while not self._closing.wait(_STATE_SECONDS):
            with suppress(StorageError, OSError):  # a failure to publish progress must not stop the sweep
                self._publish(None)

    def _publish(self, status: int | None) -> None:
        if self._run and (status is not None or time.monotonic() >= self._pack_due):
            self._pack(self._run, whole=status is not None)
        meters = {key: state for key, state in self._meters.copy().items() if state}
        state = {"version": STATE_VERSION, "messages": list(self._messages), "meters": meters}
        write_file(
            self._logs / state_file(self._id), json.dumps(state | {"run": self._packed, "status": status}).encode()
        )

    def _pack(self, run: Path, *, whole: bool) -> None:
        """Archive the run folder, unless the job has not written it or the archive is up to date.

        The per-image outcomes and labels are large, so they are included only with `whole`, when the job ends.
        """
        if (written := _written(run)) == self._written_at_start or (
            written == self._written_at_last_pack and not whole
        ):
            return
        with atomic_write(self._logs / run_file(self._id)) as file, zipfile.ZipFile(file, "w") as archive:
            for path in lasting_files(run) if whole else ():
                archive.write(path, path.relative_to(run))
            for name, content in run_files(run).items():
                archive.writestr(name, content)
        self._written_at_last_pack, self._pack_due = written, time.monotonic() + _RUN_SECONDS
        self._packed = {"name": run.name, "written": time.time_ns(), "parts": self._cut_archive() if whole else 0}

    def _cut_archive(self) -> int:
        """Publish a large archive in parts, and return their number. Return 0 if the archive fits in one part."""
        archive = self._logs / run_file(self._id)
        count = math.ceil(archive.stat().st_size / _PART_BYTES)
        if count == 1:
            return 0
        with archive.open("rb") as file:
            for number in range(count):
                write_file(self._logs / part_file(self._id, number), file.read(_PART_BYTES))
        return count


def _written(run: Path) -> int | None:
    """Return when a run's record was last written, in nanoseconds, or None if there is no record."""
    return (run / RECORD_FILE).stat().st_mtime_ns if (run / RECORD_FILE).is_file() else None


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


class Follower:
    """A watcher of one job. It remembers what it has shown and fetched, so it can resume over a new `Link`."""

    def __init__(self, job_id: str, results: Path) -> None:
        self.job_id, self._results = job_id, results
        self._shown, self._fetched = 0, None
        self._parts: list[bytes] = []  # the parts of a large archive that have arrived; a new link resumes after them
        self._meters: dict[str, Any] = {}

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
            events.show_stage(key, None)
        for kind, message in messages[self._shown :]:
            self._shown += 1
            events.warn(message, kind=kind)
        self._meters = meters
        for key, state in meters.items():
            events.show_stage(key, Stage(*state))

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
        PreviousRun(folder).protect(pl.read_parquet(archive.read(METRICS_FILE)))
        for name in archive.namelist():
            write_file(folder.joinpath(*map(file_name, PurePosixPath(name).parts)), archive.read(name))
