"""Stops work cleanly at Ctrl-C, however often it is pressed."""

import asyncio
import os
import signal
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from itertools import count
from typing import Any, TypeVar

T = TypeVar("T")

INTERRUPTED = 130

_cancellers: list[Callable[[], object]] = []  # holds a cancel function for each active `run_cancellable`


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
    """Run a coroutine. An interruption cancels it at its next `await`, and then raises `KeyboardInterrupt` here."""

    async def run() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        _cancellers.append(cancel := lambda: loop.call_soon_threadsafe(task.cancel))
        try:
            return await work
        finally:
            _cancellers.remove(cancel)

    try:
        return _run_in_thread(run()) if _has_running_loop() else asyncio.run(run())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


def _has_running_loop() -> bool:
    """Return whether this thread already runs an event loop, as a notebook's kernel does."""
    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False


def _run_in_thread(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on an event loop of its own, and wait for it. An interruption of the wait cancels it."""
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(copy_context().run, asyncio.run, work)
        try:
            return running.result()
        except KeyboardInterrupt:
            while not (cancel_work() or wait([running], timeout=0.1).done):  # it may not have started yet
                continue
            raise
