"""Tidying up after the driver, even if it is killed. This file is also the script of the process that does so.

The driver cannot rely on itself: it is killed without warning when Ray dies, or when the machine runs out of memory.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock

from tasks.atomic import StorageError, write_file

_ALL_IS_WELL = b"done"


@contextmanager
def followed_by(action: Callable[..., None], *arguments: object, always: bool) -> Iterator[None]:
    """Have another process call a function of this module if this one dies in the block, or `always` after it."""
    command = [sys.executable, "-P", __file__, action.__name__, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as watcher:
        try:
            yield
        finally:
            watcher.communicate(b"" if always else _ALL_IS_WELL)


def end_processes_in(folder: str, session: str) -> None:
    """Kill the processes of a Unix session whose working folder is `folder`, and delete it.

    Ray's servers die with their driver, but its agents would go on trying to reach them for over a minute.
    """
    found = True
    while found:
        found = False
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == int(session) and process.cwd() == folder:
                    process.kill()
                    found = True
        time.sleep(0.05 * found)
    shutil.rmtree(folder, ignore_errors=True)


def mark_interrupted(record_file: str, lock: str) -> None:
    """Change a run's status from running to interrupted, unless another sweep has taken over its `lock`."""
    with suppress(OSError, ValueError, StorageError), FileLock(lock, timeout=1):
        if (record := json.loads(Path(record_file).read_bytes()))["status"] == "running":
            write_file(Path(record_file), json.dumps(record | {"status": "interrupted"}, indent=1).encode())
            message = "error: the sweep was killed, or its Ray died. What was finished is cached; run again to go on."
            print(message, file=sys.stderr)


if __name__ == "__main__" and sys.stdin.buffer.read() != _ALL_IS_WELL:
    globals()[sys.argv[1]](*sys.argv[2:])
