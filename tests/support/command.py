"""Running `orch` as a user does."""

import json
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import polars as pl
import pytest

ROOT = Path(__file__).parents[2]
ORCH = str(Path(sys.executable).with_name("orch"))


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def succeeded(self):
        """Assert that the exit status is 0."""
        assert self.status == 0, self.out + self.err
        return self

    def refused(self):
        """Assert that the exit status is 2, for bad input."""
        assert self.status == 2, self.out + self.err
        return self


def orch_here(*arguments):
    """In this process. Returns the exit status."""
    from orchestrator.cli import main

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    with mock.patch.object(sys, "argv", ["orch", *map(str, arguments)]), pytest.raises(SystemExit) as stop:
        main()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return stop.value.code or 0


def orch_process(*arguments, cwd, env=None):
    """In a process of its own, which starts its own Ray."""
    done = subprocess.run([ORCH, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True, check=False)
    return Outcome(done.returncode, done.stdout, done.stderr)


def heavy_imports(*arguments, cwd):
    """Which of torch and Ray a successful command imports."""
    script = (
        "import sys\nfrom orchestrator.cli import main\ntry: main()\n"
        "finally: print(*(name for name in ('ray', 'torch') if name in sys.modules), file=sys.stderr)"
    )
    command = [sys.executable, "-P", "-c", script, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr.split("\n")[-2].split()


def metrics_of(folder, name="test"):
    return pl.read_parquet(folder / "results" / name / "metrics.parquet")


def record_of(folder, name="test"):
    return json.loads((folder / "results" / name / "run.json").read_text())


def statuses(folder):
    return [cell["status"] for cell in record_of(folder)["cells"]]


def embedded_counts(folder, what="images"):
    return [entry[what] for entry in record_of(folder)["timings"]["embedding"]]
