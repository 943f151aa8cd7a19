"""Messages and progress: live bars on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column

from orchestrator.terminal.text import inert, inert_lines, make_console

LINE_SECONDS = 10.0


class Meter:
    """How far one stage has come."""

    def __init__(self, reporter: "Reporter", label: str, total: int, unit: str) -> None:
        self.label, self.total, self.done = inert(label), total, 0
        self._reporter, self._unit = reporter, unit
        self._started: float | None = None
        self._before = 0
        self.shown = time.monotonic()

    def start(self) -> None:
        """Start the clock, unless it is running. Time spent waiting for another stage would distort the rate."""
        self._started = self._started or time.monotonic()

    def advance(self, count: int = 1) -> None:
        """Count finished work."""
        self.done += count
        self._reporter.show(self)

    def set(self, done: int, total: int) -> None:
        """Say how far the stage is. Work that was done before the first call does not count for the rate."""
        self._before = self._before if self.total else done - 1
        self.total = total
        self.advance(done - self.done)

    def status(self) -> str:
        """The count, the rate and the time left."""
        count = f"{self.done:,}/{self.total:,} {self._unit}"
        if not self.done or not self._started or (seconds := time.monotonic() - self._started) <= 0:
            return count
        rate = max(self.done - self._before, 1) / seconds
        speed = f"{rate:,.1f}/s" if rate >= 1 else f"{1 / rate:,.1f} s each"
        if self.done >= self.total:
            return f"{count}, {speed}, took {timedelta(seconds=round(seconds))}"
        return f"{count}, {speed}, {timedelta(seconds=round((self.total - self.done) / rate))} left"


class Reporter:
    """Notes and progress go to standard output, warnings to standard error. A `quiet` one only warns."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._out, self._errors = make_console(), make_console(stderr=True)
        self._out.quiet = quiet
        label = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=28))
        status = TextColumn("{task.fields[status]}", markup=False, table_column=Column(no_wrap=True))
        self._bars = Progress(label, BarColumn(), status, console=self._out, transient=True)
        self._live = self._out.is_terminal and not self._out.is_dumb_terminal and not quiet
        self._tasks: dict[Meter, TaskID] = {}

    def note(self, message: str) -> None:
        """Say what is happening."""
        self._out.print(inert_lines(message), soft_wrap=True)

    def warn(self, message: str, *, kind: str = "warning") -> None:
        """Say what went wrong, or may have."""
        self._errors.print(f"{kind}: {inert_lines(message)}", soft_wrap=True)

    @contextmanager
    def meter(
        self, label: str, total: int, unit: str, *, fleeting: bool = False, started: bool = True
    ) -> Iterator[Meter]:
        """Show a stage's progress. A `fleeting` one leaves no line behind."""
        meter = Meter(self, label, total, unit)
        if started:
            meter.start()
        try:
            with self.showing(meter):
                yield meter
        finally:
            if not fleeting:
                self.note(f"{meter.label}: {meter.status()}")

    @contextmanager
    def showing(self, meter: Meter) -> Iterator[None]:
        """Give a meter a bar, if this is a terminal."""
        if self._live:
            self._bars.start()
            self._tasks[meter] = self._bars.add_task(meter.label, total=meter.total, status=meter.status())
        try:
            yield
        finally:
            if meter in self._tasks:
                self._bars.remove_task(self._tasks.pop(meter))
                if not self._tasks:
                    self._bars.stop()

    def show(self, meter: Meter) -> None:
        """Bring a meter's bar up to date, or print its line if one is due."""
        if meter in self._tasks:
            self._bars.update(self._tasks[meter], total=meter.total, completed=meter.done, status=meter.status())
        elif time.monotonic() - meter.shown >= LINE_SECONDS and meter.done < meter.total:
            meter.shown = time.monotonic()
            self._out.print(f"{meter.label}: {meter.status()}", soft_wrap=True)
