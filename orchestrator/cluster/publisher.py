"""Writing a job's progress and run folder into the head's log folder, from which the dashboard serves them."""

import json
import math
import threading
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.events import Listener, Progress
from orchestrator.runs.files import RECORD_FILE, lasting_files, run_files
from tasks.atomic import StorageError, atomic_write, write_file

STATE_VERSION = 1

_STATE_SECONDS = 0.5
_RUN_SECONDS = 20.0
# The dashboard cuts any transfer off after five minutes, whatever timeout is asked for.
# A part takes that long at 14 kB/s.
_PART_BYTES = 4 << 20


def state_file(job_id: str) -> str:
    """Return the name of the JSON file that holds a job's `messages`, `meters`, `run` and exit `status`."""
    return f"{job_id}.state.json"


def run_file(job_id: str) -> str:
    """Return the name of the zip archive of a job's run folder."""
    return f"{job_id}.run.zip"


def part_file(job_id: str, number: int) -> str:
    """Return the name of one part of a run's archive. A large archive is also published in parts when the job ends."""
    return f"{run_file(job_id)}.{number}"


class Publisher(Listener):
    """An event listener that keeps a job's state file and run archive up to date in the folder `logs`."""

    def __init__(self, logs: Path, job_id: str) -> None:
        self._logs, self._id = logs, job_id
        self._run: Path | None = None
        self._written_at_start: int | None = None
        self._written_at_last_pack: int | None = None
        self._messages: list[tuple[str | None, str]] = []
        self._meters: list[Progress] = []
        self._packed: dict[str, Any] | None = None
        self._pack_due, self._closing = 0.0, threading.Event()
        self._thread = threading.Thread(target=self._keep_publishing, daemon=True)
        self._thread.start()

    def message(self, text: str, kind: str | None) -> None:
        self._messages.append((kind, text))

    def stage_started(self, stage: Progress) -> None:
        self._meters.append(stage)

    def stage_ended(self, stage: Progress) -> None:
        self._meters.remove(stage)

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
        meters = {id(m): [m.label, m.done, m.total, m.status()] for m in list(self._meters)}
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
