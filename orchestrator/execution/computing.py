"""Computing one cell from its vectors. Both a Ray task and a thread of the driver do it through `compute_cell`."""

import faulthandler
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from tasks.datasets.labels import PromptKind
from tasks.embeddings import Embeddings, Texts, TextTable
from tasks.errors import LimitError
from tasks.memory import collector_paused
from tasks.metrics import Result
from tasks.plugins import Code, installed
from tasks.study.settings import Evaluation, Settings

if TYPE_CHECKING:
    import torch

    from tasks.fitting.cell_points import CellPoints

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
    with collector_paused():
        from tasks.hardware.fallback import MemoryFallback
        from tasks.model.evaluate import evaluate_cell, evaluate_trial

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
