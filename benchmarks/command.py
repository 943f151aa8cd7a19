"""Timing `orch` from the command line, with the memory of all its processes."""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 4  # reading the memory of large processes takes time from them


@dataclass(frozen=True)
class Measured:
    """Seconds from start to exit; and in GiB the peaks of all processes' proportional sets, and of the driver's own."""

    seconds: float
    total: float
    driver: float


def measure(*arguments: str, folder: Path) -> Measured:
    """Run a command in `folder`, with a cache there. Its output goes to `log.txt`."""
    command = [str(Path(sys.executable).with_name("orch")), *arguments, "--local", "--cpu", "--cache", "cache"]
    began, total, driver = time.perf_counter(), 0, 0
    with (folder / "log.txt").open("w") as log:
        process = psutil.Popen(command, cwd=folder, stdout=log, stderr=log)
        while True:
            try:
                status = process.wait(timeout=_SAMPLE_SECONDS)
                break
            except psutil.TimeoutExpired:
                with suppress(psutil.Error):
                    total = max(
                        total, sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)])
                    )
                    driver = max(driver, process.memory_info().rss - process.memory_info().shared)
    if status:
        raise subprocess.CalledProcessError(status, command, (folder / "log.txt").read_text())
    return Measured(time.perf_counter() - began, total / 2**30, driver / 2**30)
