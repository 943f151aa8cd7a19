"""Running a user's code in a process of its own, from where nothing that it does can reach other work.

Importing torch takes seconds. So a server imports it once, computes nothing itself, and forks each such process.
"""

import faulthandler
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from tasks.errors import LimitError, PluginError, WeightsError, describe_error

GRACE_SECONDS = 10.0
# None of these may start CUDA as it is imported, because a forked process could then use no GPU.
PRELOADED = ("tasks.methods.plugin", "tasks.model.vector_scoring", "tasks.encoders.models.plugin")
_LIKELY_CAUSES = "as after a lack of memory or a hang"
_servers: list[tuple[subprocess.Popen[bytes], socket.socket]] = []
_starting = threading.Lock()


class Isolated:
    """The object `make(*arguments)`, in a new process that ends on `close` or with this one.

    It computes on so many CPU `threads`. Each call may take the `limit`, which is the arguments of `time_limit`. What
    it prints goes to standard error or, with `capture`, is kept for `printed`.
    """

    def __init__(
        self,
        make: Callable[..., Any],
        arguments: Sequence[Any],
        *,
        threads: int,
        limit: tuple[float, str],
        capture: bool = False,
    ) -> None:
        (self._calls, calls), (self._watcher, watcher), self._lock = Pipe(), Pipe(), threading.Lock()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - a call may read it even after `close`
        weakref.finalize(self, self._output.close)
        with calls, watcher:
            output = self._output.fileno() if capture else 2
            socket.send_fds(start_server(), [b"."], [calls.fileno(), watcher.fileno(), output])
        self._calls.send((Path.cwd(), dict(os.environ), threads, limit, make, arguments))

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the object, and return its result. Calls from several threads take turns.

        Raises:
            WeightsError: If the method raises one.
            PluginError: If it fails otherwise, or its process dies. A note on either error has all that was captured.
        """
        with self._lock:
            try:
                self._calls.send((method, arguments))
                answer, trace = self._calls.recv()
            except (EOFError, OSError):
                answer, trace = PluginError(f"its process ended with status {self._status}, {_LIKELY_CAUSES}."), "\n"
        if trace:
            answer.add_note(self.printed() + trace)
            raise answer
        return answer

    def printed(self) -> str:
        """Return what has been captured of the process's output."""
        size = os.fstat(self._output.fileno()).st_size
        return os.pread(self._output.fileno(), size, 0).decode(errors="replace")

    def close(self) -> None:
        """End the process, and any that it has started, even in the middle of a call."""
        with suppress(OSError):
            self._watcher.send(None)

    @cached_property
    def _status(self) -> int | str:
        with suppress(EOFError, OSError):
            return int(self._watcher.recv())
        return "?"


def start_server() -> socket.socket:
    """Return the connection to this process's server. The first call starts it, and does not wait for its imports."""
    with _starting:
        if not _servers or _servers[-1][0].poll() is not None:
            # It gets no more of this process's import path, on which another module may have the plug-in's name.
            places = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parents[1])]))
            variables = os.environ | {"PYTHONPATH": places, "PYTHONHASHSEED": "0"}  # that decides the order of a set
            command = [sys.executable, "-P", "-u", "-c", f"from {__name__} import _serve; _serve()"]
            ours, theirs = socket.socketpair()
            with theirs:
                streams: dict[str, Any] = {"stdin": theirs, "stdout": subprocess.DEVNULL}
                _servers.append((subprocess.Popen(command, env=variables, start_new_session=True, **streams), ours))
        return _servers[-1][1]


@contextmanager
def time_limit(seconds: float, option: str) -> Iterator[None]:
    """Raise a `LimitError` after `seconds`, which the command's `option` sets.

    If native code is stuck, the process exits `GRACE_SECONDS` later.
    """

    def stop(*_: object) -> None:
        raise LimitError(f"it ran for over {seconds:g} s. If it needs longer, raise {option}.")

    if on_main := threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGALRM, stop)
        signal.setitimer(signal.ITIMER_REAL, seconds)
    faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        if on_main:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _serve() -> None:
    """Fork a watcher for each request on standard input, until that is closed."""
    for module in PRELOADED:
        import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the watchers
    requests = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if os.fork() == 0:
            try:
                _watch(*descriptors)
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)  # collecting torch's objects would only take time


def _watch(calls: int, watcher: int, output: int) -> None:
    """Fork the object's process, and report its exit status. End it if the caller asks for that, or is gone."""
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for descriptor, file in enumerate((os.open(os.devnull, os.O_RDONLY), output, output)):
        os.dup2(file, descriptor)
    child, caller = os.fork(), Connection(watcher)
    if child == 0:
        return _answer(Connection(calls))

    def end_all_after(step: Callable[[], object]) -> None:
        with suppress(OSError):
            step()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_all_after, args=[lambda: caller.poll(None)]).start()
    return end_all_after(lambda: caller.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


def _answer(calls: Connection) -> None:
    """Make the object in the caller's working folder and environment, and answer each call."""
    from tasks.hardware.devices import limit_threads

    folder, variables, threads, limit, make, arguments = calls.recv()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    limit_threads(threads)
    target = make(*arguments)
    answer: tuple[Any, str | None]  # a result and no traceback, or an error and its traceback
    while True:
        method, arguments = calls.recv()
        try:
            with time_limit(*limit):
                answer = getattr(target, method)(*arguments), None
        except BaseException as error:  # a plug-in may raise anything, or exit
            kind = WeightsError if isinstance(error, WeightsError) else PluginError
            answer = kind(describe_error(error)), traceback.format_exc()
        calls.send(answer)
