"""What a cell's task runs. torch is imported in its process, and never in the driver."""

import faulthandler
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import cast

import ray
from threadpoolctl import ThreadpoolController

from tasks.catalog import PromptKind
from tasks.cells.inputs import Embeddings, Evaluation, Settings, TextTable
from tasks.datasets.labels import Split
from tasks.errors import LimitError
from tasks.memory import importing, reuse_freed_memory
from tasks.metrics import Result
from tasks.plugins import Code

GRACE_SECONDS = 10.0


@dataclass(frozen=True)
class Assignment:
    """A fit, what to score on which split, the threads and seconds that it may take, and the user's classes."""

    settings: Settings
    evaluations: Sequence[Evaluation]
    split: Split
    threads: int
    seconds: float
    code: Sequence[Code]


def claim_device(threads: int) -> str:
    """Use what Ray gave this worker, and no more."""
    import torch

    from tasks.encoders.running.threads import use_threads

    reuse_freed_memory()
    use_threads(max(threads, 1))
    _libraries().limit(limits=max(threads, 1), user_api="blas")
    # Ray's GPUs are only numbers, so torch has the last word.
    return "cuda" if ray.get_gpu_ids() and torch.cuda.is_available() else "cpu"


@cache
def _libraries() -> ThreadpoolController:
    """NumPy's BLAS has threads of its own."""
    return ThreadpoolController()


def run_cell(work: Assignment, embeddings: Embeddings, **texts: TextTable) -> tuple[list[Result], float]:
    """A cell's results, and the seconds that they took. Ray fetches only arguments, so each table of texts is one."""
    with importing():
        from tasks.cells.evaluate import evaluate_cell

    device, began = claim_device(work.threads), time.perf_counter()
    tables = {cast(PromptKind, kind): table for kind, table in texts.items()}
    with _time_limit(work.seconds):
        for code in work.code:
            code.install()
        results = evaluate_cell(work.settings, work.evaluations, embeddings, tables, split=work.split, device=device)
    return results, time.perf_counter() - began


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise an error after `seconds`. Code that is stuck beyond Python's reach ends with its process a little later."""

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
