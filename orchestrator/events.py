"""Carries messages and progress to the user: lower layers emit events, and the top layer decides who listens.

The listeners belong to the current context, so two sweeps in two threads do not hear each other. With no listener,
events are dropped.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta
from typing import NamedTuple, Protocol

import rich.progress
from rich.progress import BarColumn, TaskID, TextColumn
from rich.table import Column

from orchestrator.escaping import inert, inert_lines, plain_console

# A long stage's rate is that of its last ten minutes or so, because a machine may have been busy or asleep earlier.
_CHECKPOINTS, _SECONDS_BETWEEN_CHECKPOINTS = 10, 60
LINE_SECONDS = 30.0  # the least time between two lines of progress, when bars cannot be shown
_STAGES_IN_LINE = 3


class Stage(NamedTuple):
    """The state of one stage of work: its counts, and a `status` that adds the rate and the time left."""

    label: str
    done: int
    total: int
    status: str


class Listener(Protocol):
    """A receiver of events."""

    def message(self, text: str, kind: str | None) -> None:
        """Handle a message. Its `kind` is a word such as `warning` or `error`, or None for a plain note."""

    def stage(self, key: str, state: Stage | None) -> None:
        """Handle the new state of the stage that `key` identifies. It is None once the stage has ended."""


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
    """Tell the user what is happening."""
    warn(text, kind=None)


def warn(text: str, *, kind: str | None = "warning") -> None:
    """Tell the user about a problem or a possible problem. `kind` is the word that is printed before the text."""
    for listener in _listeners.get():
        listener.message(text, kind)


def show_stage(key: str, state: Stage | None) -> None:
    """Tell the user the state of a stage of work, or with None that it has ended."""
    for listener in _listeners.get():
        listener.stage(key, state)


class Progress:
    """The progress of one stage of work. Any thread may advance it."""

    def __init__(self, label: str, total: int, unit: str) -> None:
        self.label, self.total, self.done, self._unit = label, total, 0, unit
        self._listeners = _listeners.get()
        self._worked, self._since, self._workers = 0.0, 0.0, 0  # `_worked` counts the seconds up to `_since`
        self._done_before = 0
        self._checkpoints = deque[tuple[float, int]](maxlen=_CHECKPOINTS)  # each is the seconds and the count by then

    @contextmanager
    def working(self) -> Iterator[None]:
        """Run the clock while any such block is open. Time spent waiting for another stage would distort the rate."""
        self._worked, self._since, self._workers = self._seconds(), time.monotonic(), self._workers + 1
        try:
            yield
        finally:
            self._worked, self._since, self._workers = self._seconds(), time.monotonic(), self._workers - 1

    def _seconds(self) -> float:
        return self._worked + (time.monotonic() - self._since if self._workers else 0)

    def advance(self, count: int = 1) -> None:
        """Add `count` items to the finished work, and notify the listeners."""
        self.done += count
        now, latest = self._seconds(), self._checkpoints[-1][0] if self._checkpoints else 0
        if now - latest >= _SECONDS_BETWEEN_CHECKPOINTS:
            self._checkpoints.append((now, self.done))
        for listener in self._listeners:
            listener.stage(str(id(self)), Stage(self.label, self.done, self.total, self.status()))

    def set(self, done: int, total: int) -> None:
        """Set the finished and total counts. Work that was done before the first call does not count for the rate."""
        if not self.total:
            self._done_before = done - 1
        self.total = total
        self.advance(done - self.done)

    def status(self) -> str:
        """Return the count, the rate and the time left, in words."""
        count = f"{self.done:,}/{self.total:,} {self._unit}"
        since, done_then = 0.0, self._done_before
        if len(self._checkpoints) == _CHECKPOINTS and self.done < self.total:
            since, done_then = self._checkpoints[0]
        if not self.done or (seconds := self._seconds() - since) <= 0:
            return count
        rate = max(self.done - done_then, 1) / seconds
        speed = f"{rate:,.1f}/s" if rate >= 1 else f"{1 / rate:,.1f} s each"
        if self.done >= self.total:
            return f"{count}, {speed}, took {timedelta(seconds=round(seconds))}"
        return f"{count}, {speed}, {timedelta(seconds=round((self.total - self.done) / rate))} left"


@contextmanager
def progress(label: str, total: int, unit: str, *, fleeting: bool = False, waits: bool = False) -> Iterator[Progress]:
    """Report a stage's progress. Its final status is also sent as a note, unless it is `fleeting`.

    If the stage `waits` for another one, the caller marks the times of work with `Progress.working`.
    """
    stage = Progress(label, total, unit)
    try:
        stage.advance(0)
        with nullcontext() if waits else stage.working():
            yield stage
    finally:
        show_stage(str(id(stage)), None)
        if not fleeting:
            note(f"{inert(label)}: {stage.status()}")


class Display:
    """Prints notes and progress to standard output, and warnings to standard error. With `quiet`, only warnings."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._out, self._errors = plain_console(), plain_console(stderr=True)
        self._out.quiet = quiet
        label = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=28))
        status = TextColumn("{task.fields[status]}", markup=False, table_column=Column(no_wrap=True))
        self._bars = rich.progress.Progress(label, BarColumn(), status, console=self._out, transient=True)
        self._has_bars = self._out.is_terminal and not self._out.is_dumb_terminal and not quiet
        self._bar_ids, self._stages = dict[str, TaskID](), dict[str, Stage]()
        self._last_line = time.monotonic()

    def message(self, text: str, kind: str | None) -> None:
        if kind is None:
            self._out.print(inert_lines(text), soft_wrap=True)
        else:
            self._errors.print(f"{kind}: {inert_lines(text)}", soft_wrap=True)

    def stage(self, key: str, state: Stage | None) -> None:
        if state is None:
            self._stages.pop(key, None)
            if key in self._bar_ids:
                self._bars.remove_task(self._bar_ids.pop(key))
                if not self._bar_ids:
                    self._bars.stop()
        elif self._has_bars:
            if key not in self._bar_ids:
                self._bars.start()
                self._bar_ids[key] = self._bars.add_task(inert(state.label), status="")
            self._bars.update(self._bar_ids[key], total=state.total, completed=state.done, status=state.status)
        else:
            self._stages[key] = state
            begun = [each for each in list(self._stages.values()) if 0 < each.done < each.total][:_STAGES_IN_LINE]
            if begun and time.monotonic() - self._last_line >= LINE_SECONDS:
                self._last_line = time.monotonic()
                self.message("; ".join(f"{inert(each.label)}: {each.status}" for each in begun), None)
