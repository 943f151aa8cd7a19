"""Computing each cell that runs a plug-in in a process of its own, so that nothing it does can reach another result.

Importing torch takes seconds. So this file is also the script of a server that has imported it, computes nothing
itself, and forks a child for each cell.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

from orchestrator.execution.computing import CellTask, Computed, compute_cell, time_limit
from tasks.embeddings import Embeddings, Texts
from tasks.errors import PluginError, describe_error
from tasks.memory import collector_paused, reuse_freed_memory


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
        # The hash seed decides the order of a set of words. The path is that on which this process finds orch.
        variables = os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        command, pipe = [sys.executable, "-P", "-u", "-m", __name__], subprocess.PIPE
        self._all.append(subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, env=variables, start_new_session=True))
        return self._all[-1]


def _serve() -> None:
    with collector_paused():
        import tasks.methods.plugin
        import tasks.model.evaluate  # noqa: F401

    reuse_freed_memory()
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


if __name__ == "__main__":
    _serve()
