"""How the lower layers tell the user something: they emit events, and the top layer decides who listens.

The listeners belong to the current context, so two sweeps in two threads do not hear each other. With no listener,
events are dropped.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from orchestrator.escaping import inert


class Listener:
    """Receives events. A subclass overrides the methods for those that it cares about."""

    def message(self, text: str, kind: str | None) -> None:
        """Take a message. Its `kind`, such as `warning` or `error`, is None if it only says what is happening."""

    def stage_started(self, stage: "Progress") -> None:
        """Take note of a stage of work that has begun."""

    def stage_advanced(self, stage: "Progress") -> None:
        """Take note that a stage's counts have changed."""

    def stage_ended(self, stage: "Progress") -> None:
        """Take note that a stage is over, whether or not it was completed."""


_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


@contextmanager
def listening(*listeners: Listener) -> Iterator[None]:
    """Send the events within the context to these listeners, and to no others."""
    token = _listeners.set(listeners)
    try:
        yield
    finally:
        _listeners.reset(token)


def note(text: str) -> None:
    """Say what is happening."""
    for listener in _listeners.get():
        listener.message(text, None)


def warn(text: str, *, kind: str = "warning") -> None:
    """Say what went wrong, or may have."""
    for listener in _listeners.get():
        listener.message(text, kind)


class Progress:
    """How far one stage of work has come. Listeners follow it while it is entered as a context."""

    def __init__(self, label: str, total: int, unit: str) -> None:
        self.label, self.total, self.done, self._unit = label, total, 0, unit
        self._listeners = _listeners.get()
        self._started: float | None = None
        self._done_before = 0

    def __enter__(self) -> "Progress":
        for listener in self._listeners:
            listener.stage_started(self)
        return self

    def __exit__(self, *error: object) -> None:
        for listener in self._listeners:
            listener.stage_ended(self)

    def start(self) -> None:
        """Start the clock, unless it is running. Time spent waiting for another stage would distort the rate."""
        self._started = self._started or time.monotonic()

    def advance(self, count: int = 1) -> None:
        """Count finished work."""
        self.done += count
        for listener in self._listeners:
            listener.stage_advanced(self)

    def set(self, done: int, total: int) -> None:
        """Say how far the stage is. Work that was done before the first call does not count for the rate."""
        if not self.total:
            self._done_before = done - 1
        self.total = total
        self.advance(done - self.done)

    def status(self) -> str:
        """Return the count, the rate and the time left, in words."""
        count = f"{self.done:,}/{self.total:,} {self._unit}"
        if not self.done or not self._started or (seconds := time.monotonic() - self._started) <= 0:
            return count
        rate = max(self.done - self._done_before, 1) / seconds
        speed = f"{rate:,.1f}/s" if rate >= 1 else f"{1 / rate:,.1f} s each"
        if self.done >= self.total:
            return f"{count}, {speed}, took {timedelta(seconds=round(seconds))}"
        return f"{count}, {speed}, {timedelta(seconds=round((self.total - self.done) / rate))} left"


@contextmanager
def progress(label: str, total: int, unit: str, *, fleeting: bool = False, started: bool = True) -> Iterator[Progress]:
    """Report a stage's progress. Its final status is also sent as a note, unless it is `fleeting`."""
    stage = Progress(label, total, unit)
    if started:
        stage.start()
    try:
        with stage:
            yield stage
    finally:
        if not fleeting:
            note(f"{inert(label)}: {stage.status()}")
