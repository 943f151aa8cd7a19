"""Killing the leftover processes of an embedded Ray once its driver has exited.

This file also runs as a script, which is the watchdog process. If the driver is killed, Ray's servers die with it, but
Ray's agents go on trying to reach them for over a minute.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def watched_folder(parent: str | None = None) -> Iterator[Path]:
    """Yield a temporary folder. Processes started in it are killed when the context or this process ends."""
    folder = Path(tempfile.mkdtemp(prefix="orch-", dir=parent)).resolve()
    command = [sys.executable, "-P", __file__, str(folder), str(os.getsid(0))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield folder


def _kill_processes_in(folder: str, session: int) -> bool:
    """Kill the processes of a Unix session whose working folder is `folder`, and return whether there were any."""
    found = False
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == session and process.cwd() == folder:
                process.kill()
                found = True
    return found


def _watch(folder: str, session: int) -> None:
    sys.stdin.read()  # until the driver's end of the pipe closes, however that happens
    while _kill_processes_in(folder, session):
        time.sleep(0.05)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(sys.argv[1], int(sys.argv[2]))
