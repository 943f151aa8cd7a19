"""Running a user's code in a process of its own, from where nothing that it does can reach other work.

Importing torch takes seconds. So a server imports it once, and computes nothing itself. For each such process, it forks
a watcher. That forks the process, reports how it ended, and kills it when the caller no longer wants it.
"""

import faulthandler
import io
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
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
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
_servers: dict[str, tuple[subprocess.Popen[bytes], socket.socket]] = {}  # by their import path
_starting = threading.Lock()


class Isolated:
    """The object `make(*arguments)`, in a new process that ends on `close` or with this one.

    Args:
        make: A class or function that the new process can import.
        arguments: What to pass to it.
        threads: How many CPU threads it computes on.
        limit: The seconds that each call may take, and the command's option that sets them.
        echo: Whether to pass on what it prints to standard error, after each call.

    Attributes:
        printed: What the process has printed during the latest call.
    """

    def __init__(
        self,
        make: Callable[..., Any],
        arguments: Sequence[Any],
        *,
        threads: int = 1,
        limit: tuple[float, str] | None = None,
        echo: bool = False,
    ) -> None:
        (self._calls, calls), (self._watcher, watcher), self._lock = Pipe(), Pipe(), threading.Lock()
        self._output, self._bytes_read, self.printed = tempfile.TemporaryFile(), 0, ""  # noqa: SIM115
        self._echo = echo
        weakref.finalize(self, self._output.close)  # a call may still read it after `close`
        with calls, watcher:
            socket.send_fds(_server(), [b"."], [calls.fileno(), watcher.fileno(), self._output.fileno()])
        try:
            folder = Path.cwd()
        except FileNotFoundError:  # it has been deleted
            folder = Path("/")
        self._calls.send((folder, dict(os.environ), threads, limit, make, arguments))

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the object, and return its result. Calls from several threads take turns.

        Raises:
            WeightsError: If the method raises one.
            PluginError: If it fails otherwise, or its process dies. A note on either error has what was printed.
        """
        with self._lock:
            try:
                self._calls.send((method, arguments))
                answer, trace = self._calls.recv()
            except (EOFError, OSError):
                answer, trace = PluginError(f"its process ended with status {self._status}, {_LIKELY_CAUSES}."), "\n"
            output = self._output.fileno()
            content = os.pread(output, max(os.fstat(output).st_size - self._bytes_read, 0), self._bytes_read)
            self._bytes_read, self.printed = self._bytes_read + len(content), content.decode(errors="replace")
            if self._echo:
                print(self.printed, end="", file=sys.stderr)
            if trace:
                answer.add_note(self.printed + trace)
                raise answer
        return answer

    def close(self) -> None:
        """End the process, and any that it has started, even in the middle of a call."""
        with suppress(OSError):
            self._watcher.send(None)

    @cached_property
    def _status(self) -> int | str:
        with suppress(EOFError, OSError):
            return int(self._watcher.recv())
        return "?"


def _server() -> socket.socket:
    """Return the connection to this process's server, which the first call starts."""
    # It gets no more of this process's import path, on which another module may have the plug-in's name.
    places = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parents[1])]))
    with _starting:
        if places not in _servers or _servers[places][0].poll() is not None:
            variables = os.environ | {"PYTHONPATH": places, "PYTHONHASHSEED": "0"}  # that decides the order of a set
            command = [sys.executable, "-P", "-u", "-c", f"from {__name__} import _serve; _serve()"]
            ours, theirs = socket.socketpair()
            with theirs:
                streams: dict[str, Any] = {"stdin": theirs, "stdout": subprocess.DEVNULL}
                _servers[places] = subprocess.Popen(command, env=variables, start_new_session=True, **streams), ours
        return _servers[places][1]


@contextmanager
def capturing() -> Iterator[io.StringIO]:
    """Yield what this process prints in the block. An error gets it as a note, as one of an `Isolated` does."""
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        try:
            yield output
        except Exception as error:
            error.add_note(output.getvalue())
            raise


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
            with time_limit(*limit) if limit else nullcontext():
                answer = getattr(target, method)(*arguments), None
        except BaseException as error:  # a plug-in may raise anything, or exit
            kind = WeightsError if isinstance(error, WeightsError) else PluginError
            answer = kind(describe_error(error)), traceback.format_exc()
        calls.send(answer)
