"""Marks a run as interrupted if its driver is killed. This file is also the script of the process that watches for it.

The driver cannot do so itself: it is killed without warning when Ray dies, or when the machine runs out of memory.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_ALL_IS_WELL = b"done"


@contextmanager
def status_corrected(record: Path, lock: Path) -> Iterator[None]:
    """If this process dies within the context, change the status in the file `record` from running to interrupted."""
    command = [sys.executable, "-P", __file__, str(record.absolute()), str(lock.absolute())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as watcher:
        try:
            yield
        finally:
            watcher.communicate(_ALL_IS_WELL)


def _correct(path: Path, lock: Path) -> None:
    from tasks.atomic import StorageError, write_file

    # If the lock cannot be acquired, another sweep has taken over the folder, and the status belongs to that sweep.
    with suppress(OSError, ValueError, StorageError), FileLock(lock, timeout=1):
        if (record := json.loads(path.read_bytes()))["status"] == "running":
            write_file(path, json.dumps(record | {"status": "interrupted"}, indent=1).encode())
            print(
                "error: the sweep was killed, or its Ray died. What was finished is cached; run again to go on.",
                file=sys.stderr,
            )


if __name__ == "__main__" and sys.stdin.buffer.read() != _ALL_IS_WELL:
    _correct(Path(sys.argv[1]), Path(sys.argv[2]))
