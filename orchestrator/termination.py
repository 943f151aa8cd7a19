"""How a command ends: its exit status, its last message, and what Ctrl-C or a closed terminal does to it."""

import asyncio
import errno
import io
import os
import shlex
import signal
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from orchestrator import events
from orchestrator.ray_options import RayFailedError
from tasks.atomic import StorageError
from tasks.errors import DownloadError, InputError

FAILED, BAD_INPUT = 1, 2
T = TypeVar("T")

INTERRUPTED = 130

_cancellers: list[Callable[[], object]] = []  # holds a cancel function for each active `run_cancellable`


def exit_status_of(action: Callable[[], int]) -> int:
    """Run an action and return its exit status. An error that the user can fix is printed without a traceback."""
    try:
        return action()
    except (InputError, StorageError, DownloadError, RayFailedError) as error:
        events.warn(str(error), kind="error")
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        where = f"cannot write {error.filename}" if error.filename else "cannot write"
        events.warn(f"{where}: {error.strerror}. Nothing was damaged; mend that and run again.", kind="error")
        return FAILED


def point_to_run(folder: Path, failed: bool) -> None:
    """Tell the user how to see a finished run's results and, if cells `failed`, where the tracebacks are."""
    events.note(f"See the results with: orch report {shlex.quote(str(folder))}")
    if failed:
        events.warn(f"the tracebacks are in {folder / 'run.json'}", kind="failed")


def stop_like_ctrl_c() -> None:
    """Install handlers so that Ctrl-C, or SIGTERM from Ray or a batch system, stops the work and saves what is done.

    A second signal prints a notice, and a third exits at once without waiting for the save.
    """
    presses = count(1)

    def stop(*_: object) -> None:
        if (number := next(presses)) == 1:
            if not cancel_work():
                raise KeyboardInterrupt
        elif number == 2:
            with suppress(OSError):  # the interrupted code may be inside `print`
                os.write(2, b"Stopping, and saving what is finished. Press Ctrl-C once more to quit at once.\n")
        else:
            os._exit(INTERRUPTED)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


def cancel_work() -> bool:
    """Cancel whatever `run_cancellable` is running, and return whether there was anything. Any thread may call this."""
    for cancel in (found := list(_cancellers)):
        cancel()
    return bool(found)


def run_cancellable(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine. An interruption cancels it at its next `await`, and then raises `KeyboardInterrupt` here.

    Its event loop has a thread of its own, because the caller's may already run one, as a notebook's does.
    """

    def run() -> T:
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            task = loop.create_task(work)
            _cancellers.append(cancel := lambda: loop.call_soon_threadsafe(task.cancel))
            try:
                return loop.run_until_complete(task)
            finally:
                _cancellers.remove(cancel)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(copy_context().run, run)
        try:
            while not running.done():  # a signal that another thread received is handled only when this one wakes
                wait([running], timeout=0.1)
            return running.result()
        except (KeyboardInterrupt, asyncio.CancelledError):
            while not (running.done() or cancel_work()):  # it may not have started yet
                wait([running], timeout=0.1)
            raise KeyboardInterrupt from None


class _DiscardingOutput(io.FileIO):
    """An output file that silently discards writes once its pipe or terminal has been closed."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.was_terminal = self.isatty()

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            if error.errno == errno.EPIPE or (error.errno == errno.EIO and self.was_terminal):
                return len(content)
            raise


def outlive_readers() -> None:
    """Keep this process, and the Ray that it starts, going when its output or its terminal is closed."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # it was closed before the start
            setattr(sys, name, open(os.devnull, "w", errors="backslashreplace"))  # noqa: PTH123, SIM115
        elif stream is getattr(sys, f"__{name}__"):
            buffer = io.BufferedWriter(_DiscardingOutput(stream.fileno()))
            by_line = stream.line_buffering or stream.write_through
            setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=by_line))


def has_lost_terminal() -> bool:
    """Return whether standard output went to a terminal that has since been closed."""
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return isinstance(raw, _DiscardingOutput) and raw.was_terminal and not raw.isatty()
