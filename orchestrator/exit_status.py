"""Decides a command's exit status and its last message."""

import errno
import shlex
from collections.abc import Callable
from pathlib import Path

from orchestrator import events
from orchestrator.ray_options import RayFailedError
from tasks.atomic import StorageError
from tasks.errors import DownloadError, InputError

FAILED, BAD_INPUT = 1, 2


def exit_status_of(action: Callable[[], int]) -> int:
    """Run an action and return its exit status. An error that the user can fix is printed without a traceback."""
    try:
        return action()
    except (InputError, StorageError, DownloadError, RayFailedError) as error:
        events.warn(str(error), kind="error")
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        where = f"cannot write {error.filename}" if error.filename else "cannot write"
        events.warn(f"{where}: {error.strerror}. Nothing was damaged; mend that and run again.", kind="error")
        return FAILED


def point_to_run(folder: Path, failed: bool) -> None:
    """Tell the user how to see a finished run's results and, if cells `failed`, where the tracebacks are."""
    events.note(f"See the results with: orch report {shlex.quote(str(folder))}")
    if failed:
        events.warn(f"the tracebacks are in {folder / 'run.json'}", kind="failed")
