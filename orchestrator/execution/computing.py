"""Computing work units from their vectors. Both a Ray task and a thread of the driver call this."""

import time
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

from tasks.embeddings import Embeddings, Texts
from tasks.memory import collector_paused
from tasks.metrics import Result
from tasks.plugins import Code, installed
from tasks.study.settings import Evaluation, Settings

if TYPE_CHECKING:
    import torch


class Assignment(NamedTuple):
    """What a worker needs to know of an untuned work unit.

    Attributes:
        is_trial: Whether this is a trial of a tuned cell, which is scored on `val` instead of `test`.
        code: The code of the plug-ins that the work unit names.
    """

    settings: Settings
    evaluations: Sequence[Evaluation]
    is_trial: bool
    code: Sequence[Code]


class Computed(NamedTuple):
    """A work unit's results, the seconds that they took, and any warning about the device that computed them."""

    results: list[Result]
    seconds: float
    notice: str | None = None


def compute_cells(
    works: Sequence[tuple[Assignment, Texts]], embeddings: Embeddings, device: "torch.device"
) -> Iterator[Computed]:
    """Return an iterator that computes one work unit at each step. Several must have the same points, to share them."""
    with collector_paused():
        from tasks.fitting.cell_points import CellPoints
        from tasks.hardware.fallback import MemoryFallback
        from tasks.model.evaluate import evaluate_cell, evaluate_trial

    shared_points = cache(partial(CellPoints, works[0][0].settings, embeddings))

    def evaluate(work: Assignment, texts: Texts, device: "torch.device") -> list[Result]:
        if work.is_trial:
            return evaluate_trial(work.settings, work.evaluations, embeddings, texts, device=str(device))
        images = shared_points(device) if len(works) > 1 else embeddings
        return evaluate_cell(work.settings, work.evaluations, images, texts, device=str(device))

    def compute(work: Assignment, texts: Texts) -> Computed:
        fallback, began = MemoryFallback(device), time.perf_counter()
        with installed(work.code):
            results = fallback.run(partial(evaluate, work, texts))
        return Computed(results, time.perf_counter() - began, fallback.notice)

    return (compute(*work) for work in works)
