"""Computing one cell from its vectors. Both a Ray task and a thread of the driver do it through `compute_cell`."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tasks.datasets.labels import PromptKind
from tasks.embeddings import Embeddings, Texts, TextTable
from tasks.memory import collector_paused
from tasks.metrics import Result
from tasks.plugins import Code, installed
from tasks.study.settings import Evaluation, Settings

if TYPE_CHECKING:
    import torch

    from tasks.fitting.cell_points import CellPoints


class SubjectVectors(NamedTuple):
    """The `embeddings` of a subject's images, and the distinct `tables` of prompts that some of its cells read."""

    embeddings: Embeddings
    tables: list[TextTable]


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
    """A work unit's results, the seconds that they took, and any warning about the device that computed them."""

    results: list[Result]
    seconds: float
    notice: str | None = None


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
