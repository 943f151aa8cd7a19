"""Starts or joins Ray when a command first needs it, and releases it when the command ends."""

import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from orchestrator import events
from orchestrator.execution.in_process import Work, in_process, is_small
from orchestrator.execution.notices import Notices
from orchestrator.execution.startup import embedded_ray, joined_ray
from orchestrator.execution.workplace import Workplace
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

    @contextmanager
    def workplace(self, work: Work, warnings: list[str], *, needs_encoders: bool) -> Iterator[Workplace]:
        """Yield this process if the work `is_small`, and otherwise Ray. Warnings of devices are added to `warnings`."""
        if is_small(work, self.options, needs_encoders=needs_encoders):
            events.note(
                "These cells are too quick to repay starting Ray, so they run in this process. --ray would use Ray"
            )
            with in_process(work, Notices(warnings)) as here:
                yield here
        else:
            self.start()
            from orchestrator.execution.on_ray import OnRay

            yield OnRay(self.options, Notices(warnings))


def dashboard_line(url: str) -> str:
    """Return a line with the dashboard's URL, and the command that gets its token with this installation's `ray`."""
    beside = Path(sys.executable).with_name("ray")
    command = shlex.quote(str(beside)) if beside.exists() and shutil.which("ray") != str(beside) else "ray"
    return f"Dashboard: {url}  (for its token: {command} get-auth-token)"
