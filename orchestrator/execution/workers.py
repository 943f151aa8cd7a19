"""The code that a cell's Ray task runs. torch is imported in the worker's process, and never in the driver."""

import faulthandler
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import ray
from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError, WorkerCrashedError
from threadpoolctl import ThreadpoolController

from orchestrator.execution.computing import Assignment, Computed, compute_cells
from tasks.datasets.labels import PromptKind
from tasks.embeddings import Embeddings, TextTable
from tasks.errors import LimitError
from tasks.memory import collector_paused, reuse_freed_memory

if TYPE_CHECKING:
    import torch

GRACE_SECONDS = 10.0
# The errors that mean that a process or a node was lost.
CRASHES = (WorkerCrashedError, RayActorError, NodeDiedError, ObjectLostError, OutOfMemoryError)


class Limits(NamedTuple):
    """How many `threads` a worker may use, and for how many `seconds` one cell may run."""

    threads: int
    seconds: float


def claim_threads(threads: int) -> None:
    """Limit torch and BLAS to `threads` threads, the number that Ray gave this worker."""
    from tasks.encoders.running.threads import use_threads

    reuse_freed_memory()
    use_threads(max(threads, 1))
    _libraries().limit(limits=max(threads, 1), user_api="blas")


def claim_device() -> tuple["torch.device", str | None]:
    """Return the device to compute on, and the reason if that is the CPU although Ray gave this worker a GPU."""
    import torch

    from tasks.hardware.devices import gpu_problem

    if not ray.get_gpu_ids():
        return torch.device("cpu"), None
    if problem := gpu_problem():  # Ray only counts GPUs, so check that torch can use this one
        return torch.device("cpu"), f"torch cannot use a GPU of {socket.gethostname()}: {problem}"
    return torch.device("cuda"), None


@cache
def _libraries() -> ThreadpoolController:
    """Return the controller of native thread pools. NumPy's BLAS has threads that torch's setting does not limit."""
    return ThreadpoolController()


def run_cells(
    works: Sequence[tuple[Assignment, Sequence[PromptKind]]], limits: Limits, embeddings: Embeddings, *tables: TextTable
) -> Iterator[Computed]:
    """Compute work units as `compute_cells` does, within a worker's limits.

    Each work unit comes with the kinds of prompt that it reads. `tables` has their vectors in the same order, as Ray
    resolves object references only if they are top-level arguments.
    """
    with collector_paused():
        claim_threads(limits.threads)
    (device, problem), remaining = claim_device(), iter(tables)
    outcomes = compute_cells(
        [(work, dict(zip(kinds, remaining, strict=False))) for work, kinds in works], embeddings, device
    )
    for _ in works:
        with _time_limit(limits.seconds):
            computed = next(outcomes)
        yield computed._replace(notice=f"ran on a CPU, as {problem}") if problem else computed


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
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
