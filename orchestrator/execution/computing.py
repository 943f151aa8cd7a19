"""Computing one cell from its vectors, in this process or, if it runs a plug-in, in a process of its own.

Importing torch takes seconds. So a server imports it once, computes nothing itself, and forks a child for each cell.
"""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tasks.datasets.labels import PromptKind
from tasks.embeddings import Embeddings, Texts, TextTable
from tasks.errors import LimitError, PluginError, describe_error
from tasks.metrics import Result
from tasks.plugins import Code, installed
from tasks.study.settings import Evaluation, Settings

if TYPE_CHECKING:
    import torch

    from tasks.fitting.points import CellPoints

GRACE_SECONDS = 10.0


class SubjectVectors(NamedTuple):
    """The `embeddings` of a subject's images, and the distinct `tables` of prompts that some of its cells read."""

    embeddings: Embeddings
    tables: list[TextTable]

    def texts_of(self, task: "CellTask") -> Texts:
        return {kind: self.tables[place] for kind, place in task.tables.items()}


class CellTask(NamedTuple):
    """What a worker needs to know of an untuned work unit.

    Attributes:
        is_trial: Whether this is a trial of a tuned cell, which is scored on `val` instead of `test`.
        code: The code of the plug-ins that the work unit names.
        tables: For each kind of prompt that it reads, the index of its table in the `SubjectVectors`.
    """

    label: str
    settings: Settings
    evaluations: Sequence[Evaluation]
    is_trial: bool
    code: Sequence[Code]
    tables: Mapping[PromptKind, int]


class Computed(NamedTuple):
    """A work unit's results, their seconds, any warning about their device, and what its plug-ins `printed`."""

    results: list[Result]
    seconds: float
    notice: str | None = None
    printed: str = ""


def compute_cell(task: CellTask, images: "Embeddings | CellPoints", texts: Texts, device: "torch.device") -> Computed:
    """Fit and score a cell, or a trial. If a GPU's memory runs out, it goes on in smaller blocks or on the CPU."""
    from tasks.hardware.devices import MemoryFallback
    from tasks.model.vector_scoring import evaluate_cell, evaluate_trial

    evaluate, fallback = evaluate_trial if task.is_trial else evaluate_cell, MemoryFallback(device)
    began = time.perf_counter()
    with installed(task.code):
        results = fallback.run(lambda on: evaluate(task.settings, task.evaluations, images, texts, device=str(on)))
    return Computed(results, time.perf_counter() - began, fallback.notice)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise a `LimitError` after `seconds`. If native code is stuck, the process exits `GRACE_SECONDS` later."""

    def stop(*_: object) -> None:
        raise LimitError(f"it ran for over {seconds:g} s. If it needs longer, raise --cell-timeout.")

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


class Servers:
    """As many servers as there are cells at once. `count` of them start now, so that they import torch meanwhile."""

    def __init__(self, count: int = 0) -> None:
        self._all, self._lock = list[subprocess.Popen[bytes]](), threading.Lock()
        self._idle = [self._start() for _ in range(count)]

    def compute(self, task: CellTask, images: Embeddings, texts: Texts, threads: int, seconds: float) -> Computed:
        """Return `compute_cell` on so many CPU `threads`, from a new process that may run for so many `seconds`.

        Raises:
            PluginError: If the cell fails or its process dies. Its note has the traceback, and all that was printed.
        """
        with self._lock:
            server = self._idle.pop() if self._idle else self._start()
        assert server.stdin is not None and server.stdout is not None
        with tempfile.TemporaryDirectory(prefix="orch-") as name:
            folder = Path(name)
            with (folder / "task").open("wb") as file:
                pickle.dump((task, images, texts, threads, seconds), file, pickle.HIGHEST_PROTOCOL)
            (folder / "printed").touch()
            server.stdin.write(os.fsencode(name) + b"\n")
            status = server.stdout.readline().decode().strip()
            if status:
                self._idle.append(server)
            printed = (folder / "printed").read_text(errors="replace")
            outcome: Computed | str = (
                f"its process ended with status {status or '?'}, as after a lack of memory or a hang."
            )
            if status == "0" and (folder / "outcome").exists():
                outcome = pickle.loads((folder / "outcome").read_bytes())  # only the child can have written it
        if isinstance(outcome, Computed):
            return outcome._replace(printed=printed)
        error = PluginError(outcome)
        error.add_note(printed)
        raise error

    def close(self) -> None:
        """End every server, and any cell that it is computing. They also end by themselves with this process."""
        for server in self._all:
            with server:
                server.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        # It gets no more of this process's import path, on which another module may have the plug-in's name.
        places = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parents[2])]))
        variables = os.environ | {"PYTHONPATH": places, "PYTHONHASHSEED": "0"}  # that decides the order of a set
        command, pipe = [sys.executable, "-P", "-u", "-c", f"from {__name__} import _serve; _serve()"], subprocess.PIPE
        self._all.append(subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, env=variables, start_new_session=True))
        return self._all[-1]


def _serve() -> None:
    import tasks.methods.plugin
    import tasks.model.vector_scoring  # noqa: F401

    for line in sys.stdin.buffer:
        child = os.fork()
        if child == 0:
            try:
                _compute_in(Path(os.fsdecode(line.removesuffix(b"\n"))))
            finally:
                os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _compute_in(folder: Path) -> None:
    """Compute the cell in `folder`, and leave there its outcome and all that was printed."""
    import torch
    from threadpoolctl import threadpool_limits

    def end_with_caller(requests: int) -> None:
        os.read(requests, 1)  # nothing arrives until this cell is done, so this returns only if the pipe is closed
        os._exit(1)

    threading.Thread(target=end_with_caller, args=[os.dup(0)], daemon=True).start()
    printed = os.open(folder / "printed", os.O_WRONLY)
    for descriptor, file in enumerate((os.open(os.devnull, os.O_RDONLY), printed, printed)):
        os.dup2(file, descriptor)
    with (folder / "task").open("rb") as stored:
        task, embeddings, texts, threads, seconds = pickle.load(stored)
    torch.set_num_threads(threads)
    try:
        with threadpool_limits(threads, "blas"), time_limit(seconds):
            outcome: Computed | str = compute_cell(task, embeddings, texts, torch.device("cpu"))
    except BaseException as error:  # a plug-in may raise anything, or exit
        traceback.print_exc()
        outcome = describe_error(error)
    (folder / "outcome").write_bytes(pickle.dumps(outcome))
