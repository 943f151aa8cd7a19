"""Starts or joins Ray when a command first needs it, and releases it when the command ends."""

import shlex
import shutil
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from orchestrator import events
from orchestrator.execution.startup import embedded_ray, joined_ray
from orchestrator.ray_options import RayOptions
from orchestrator.streams import has_lost_terminal


class Session:
    """A context in which `start` starts or joins Ray. Leaving the context stops Ray or disconnects from it."""

    def __init__(self, options: RayOptions) -> None:
        self.options, self._stack = options, ExitStack()
        self._started = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: Any) -> None:
        if error is not None:
            self._stack.__exit__(kind, error, trace)  # if Ray has died, this raises that failure instead of `error`
            return
        with self._stack:
            if self.options.keep_alive and self.options.address is None:
                self.start()
                with suppress(KeyboardInterrupt):
                    events.note("The dashboard stays open. Press Ctrl-C to close it")
                    while not has_lost_terminal():
                        time.sleep(1)

    def start(self) -> None:
        """Start or join Ray, unless that is already done, and tell the user where its dashboard is."""
        if not self._started:
            address, self._started = self.options.address, True
            if dashboard := self._stack.enter_context(joined_ray(address) if address else embedded_ray()):
                events.note(dashboard_line(dashboard))


def dashboard_line(url: str) -> str:
    """Return a line with the dashboard's URL, and the command that gets its token with this installation's `ray`."""
    beside = Path(sys.executable).with_name("ray")
    command = shlex.quote(str(beside)) if beside.exists() and shutil.which("ray") != str(beside) else "ray"
    return f"Dashboard: {url}  (for its token: {command} get-auth-token)"
