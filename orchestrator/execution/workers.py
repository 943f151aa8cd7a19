"""The code that a cell's Ray task runs. torch is imported in the worker's process, and never in the driver."""

import faulthandler
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, cast

import ray
from threadpoolctl import ThreadpoolController

from tasks.datasets.labels import PromptKind
from tasks.embeddings import Embeddings, TextTable
from tasks.errors import LimitError
from tasks.memory import collector_paused, reuse_freed_memory
from tasks.metrics import Result
from tasks.plugins import Code, installed
from tasks.study.settings import Evaluation, Settings

if TYPE_CHECKING:
    import torch

GRACE_SECONDS = 10.0


@dataclass(frozen=True)
class Assignment:
    """The description of a work unit that a worker is to compute.

    Attributes:
        is_trial: Whether this is a trial of a tuned cell, which is scored on `val` instead of `test`.
        threads: How many threads the worker may use.
        seconds: The time limit.
        code: The code of the plug-ins that the work unit names.
    """

    settings: Settings
    evaluations: Sequence[Evaluation]
    is_trial: bool
    threads: int
    seconds: float
    code: Sequence[Code]


class Computed(NamedTuple):
    """A cell's results, the seconds that they took, and any warning about the device that computed them."""

    results: list[Result]
    seconds: float
    notice: str | None = None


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


def run_cell(work: Assignment, embeddings: Embeddings, **texts: TextTable) -> Computed:
    """Compute a work unit's results.

    Ray resolves object references only if they are top-level arguments, so each table of prompt vectors is a keyword
    argument of its own, named after its kind of prompt.
    """
    with collector_paused():
        from tasks.hardware.fallback import MemoryFallback, release_gpu_memory
        from tasks.model.evaluate import evaluate_cell, evaluate_trial

    def evaluate(device: "torch.device") -> list[Result]:
        compute = evaluate_trial if work.is_trial else evaluate_cell
        return compute(work.settings, work.evaluations, embeddings, tables, device=str(device))

    claim_threads(work.threads)
    tables = {cast(PromptKind, kind): table for kind, table in texts.items()}
    device, problem = claim_device()
    fallback, began = MemoryFallback(device), time.perf_counter()
    with _time_limit(work.seconds), installed(work.code):
        try:
            results = fallback.run(evaluate)
        finally:
            if device.type == "cuda":  # a worker of Ray Tune goes on to its next trial
                release_gpu_memory()
    return Computed(results, time.perf_counter() - began, f"ran on a CPU, as {problem}" if problem else fallback.notice)


def run_cells(
    works: Sequence[tuple[Assignment, Sequence[PromptKind]]], embeddings: Embeddings, *tables: TextTable
) -> Iterator[Computed]:
    """Compute work units that have the same points on a CPU, and yield each one's results as soon as they exist.

    Each work unit comes with the kinds of prompt that it reads. `tables` has their vectors, in the same order.
    """
    with collector_paused():
        import torch

        from tasks.fitting.cell_points import CellPoints
        from tasks.model.evaluate import evaluate_cell

    points, remaining = None, iter(tables)
    for work, kinds in works:
        claim_threads(work.threads)
        began, texts = time.perf_counter(), {kind: next(remaining) for kind in kinds}
        with _time_limit(work.seconds):
            points = points or CellPoints(work.settings, embeddings, torch.device("cpu"))
            results = evaluate_cell(work.settings, work.evaluations, points, texts)
        yield Computed(results, time.perf_counter() - began)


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
