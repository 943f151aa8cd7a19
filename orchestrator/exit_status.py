"""How a command ends: its exit status, and its last message."""

import errno
import shlex
from collections.abc import Callable
from pathlib import Path

from orchestrator.atomic import StorageError
from orchestrator.execution.options import RayFailedError
from orchestrator.terminal.reporter import Reporter
from tasks.errors import DownloadError, InputError

FAILED, BAD_INPUT = 1, 2


def exit_status_of(action: Callable[[], int], reporter: Reporter) -> int:
    """Run an action and return its exit status. An error that the user can mend is printed without a traceback."""
    try:
        return action()
    except (InputError, StorageError, DownloadError, RayFailedError) as error:
        reporter.warn(str(error), kind="error")
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        where = f"cannot write {error.filename}" if error.filename else "cannot write"
        reporter.warn(f"{where}: {error.strerror}. Nothing was damaged; mend that and run again.", kind="error")
        return FAILED


def point_to_run(reporter: Reporter, folder: Path, failed: bool) -> None:
    """Say where a finished run is."""
    reporter.note(f"See the results with: orch report {shlex.quote(str(folder))}")
    if failed:
        reporter.warn(f"the tracebacks are in {folder / 'run.json'}", kind="failed")
