"""Computing one cell from its vectors, in this process or, if it runs a plug-in, in a process of its own."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tasks.datasets.labels import PromptKind
from tasks.embeddings import Embeddings, Texts, TextTable
from tasks.isolation import Isolated
from tasks.metrics import Result
from tasks.plugins import Code, installed
from tasks.study.settings import Evaluation, Settings

if TYPE_CHECKING:
    import torch

    from tasks.fitting.points import CellPoints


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

    def compute(self, images: "Embeddings | CellPoints", texts: Texts, device: "torch.device | str") -> "Computed":
        """Fit and score the cell. If a GPU's memory runs out, it goes on in smaller blocks or on the CPU."""
        from tasks.hardware.devices import MemoryFallback
        from tasks.model.vector_scoring import evaluate_cell, evaluate_trial

        evaluate, fallback = evaluate_trial if self.is_trial else evaluate_cell, MemoryFallback(device)
        began = time.perf_counter()
        with installed(self.code):
            results = fallback.run(lambda on: evaluate(self.settings, self.evaluations, images, texts, device=str(on)))
        return Computed(results, time.perf_counter() - began, fallback.notice)


class Computed(NamedTuple):
    """A work unit's results, their seconds, any warning about their device, and what its plug-ins `printed`."""

    results: list[Result]
    seconds: float
    notice: str | None = None
    printed: str = ""


class CellProcess(Isolated):
    """A process that computes one cell with a plug-in, on so many CPU `threads` and within so many `seconds`."""

    def __init__(self, task: CellTask, threads: int, seconds: float) -> None:
        super().__init__(CellTask, task, threads=threads, limit=(seconds, "--cell-timeout"))

    def compute(self, images: Embeddings, texts: Texts) -> Computed:
        """Return the cell's results, or raise a `PluginError`."""
        computed: Computed = self.call("compute", images, texts, "cpu")
        return computed._replace(printed=self.printed)
