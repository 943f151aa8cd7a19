"""Watching an `orch` that is under way."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from tests.support.command import ORCH

# A `prefix` for tests that do not look at Ray's dashboard, which takes more time to start than all the rest.
NO_DASHBOARD = (
    sys.executable,
    "-Pc",
    """
import functools, sys
from orchestrator.execution import startup
startup.embedded_ray = functools.partial(startup.embedded_ray, include_dashboard=False)
from orchestrator.cli import main
del sys.argv[0]
main()
""",
)


def wait_for(condition, seconds=180):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


class Running:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def output(self):
        return self._log.read_text()

    def until(self, condition):
        """Wait for a condition, or for a text in the output."""

        def met():
            ended = self.process.poll() is not None
            value = condition in self.output if isinstance(condition, str) else condition()
            assert value or not ended, self.output
            return value

        return wait_for(met)

    def status(self):
        return self.process.wait(timeout=300)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextmanager
def running(*arguments, cwd, env=None, prefix=()):
    """In a session of its own, like a terminal's."""
    log = cwd / f"output-{time.time_ns()}.txt"
    with log.open("w") as file:
        command = [*prefix, ORCH, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=cwd, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        yield Running(process, log)
    finally:
        process.kill()
        process.wait()
        print(log.read_text())


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process.cmdline()[:3])
    return found
