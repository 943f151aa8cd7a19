"""Showing messages and progress: live bars on a terminal, and plain lines anywhere else."""

import time

import rich.progress
from rich.progress import BarColumn, TaskID, TextColumn
from rich.table import Column

from orchestrator.escaping import inert, inert_lines, plain_console
from orchestrator.events import Listener, Progress

LINE_SECONDS = 30.0  # the least time between two lines of progress, when bars cannot be shown
_STAGES_IN_LINE = 3


class Display(Listener):
    """Prints notes and progress to standard output, and warnings to standard error. With `quiet`, only warnings."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._out, self._errors = plain_console(), plain_console(stderr=True)
        self._out.quiet = quiet
        label = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=28))
        status = TextColumn("{task.fields[status]}", markup=False, table_column=Column(no_wrap=True))
        self._bars = rich.progress.Progress(label, BarColumn(), status, console=self._out, transient=True)
        self._has_bars = self._out.is_terminal and not self._out.is_dumb_terminal and not quiet
        self._bar_ids: dict[Progress, TaskID] = {}
        self._stages: list[Progress] = []
        self._last_line = time.monotonic()

    def message(self, text: str, kind: str | None) -> None:
        if kind is None:
            self._out.print(inert_lines(text), soft_wrap=True)
        else:
            self._errors.print(f"{kind}: {inert_lines(text)}", soft_wrap=True)

    def stage_started(self, stage: Progress) -> None:
        if self._has_bars:
            self._bars.start()
            self._bar_ids[stage] = self._bars.add_task(inert(stage.label), total=stage.total, status=stage.status())
        else:
            self._stages.append(stage)

    def stage_advanced(self, stage: Progress) -> None:
        now = time.monotonic()
        if stage in self._bar_ids:
            self._bars.update(self._bar_ids[stage], total=stage.total, completed=stage.done, status=stage.status())
        elif now - self._last_line >= LINE_SECONDS:
            begun = [each for each in self._stages if 0 < each.done < each.total][:_STAGES_IN_LINE]
            if begun:
                self._last_line = now
                self.message("; ".join(f"{inert(each.label)}: {each.status()}" for each in begun), None)

    def stage_ended(self, stage: Progress) -> None:
        if stage in self._stages:
            self._stages.remove(stage)
        if stage in self._bar_ids:
            self._bars.remove_task(self._bar_ids.pop(stage))
            if not self._bar_ids:
                self._bars.stop()
