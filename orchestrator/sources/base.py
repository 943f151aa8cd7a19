"""One model's view of one dataset."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.cache.keys import digest_of
from orchestrator.planning.plan import Cell, WorkUnit
from orchestrator.sources.dataset import Dataset
from tasks.datasets.labels import PromptKind, Split
from tasks.embeddings import Embeddings, Texts, TextTable, prompts_needed
from tasks.encoders.base import Traits
from tasks.plugins import Code
from tasks.study.settings import Evaluation, is_zero_shot
from tasks.study.versions import SHARED_FORMULA_VERSION, changed_formulas

# For each kind of prompt, the numbers of the pairs or concepts that are needed, and their prompts.
Wording = dict[PromptKind, tuple[NDArray[np.int64], list[str]]]


class Source(ABC):
    """Where the cells of one model on one dataset get their vectors."""

    def __init__(self, dataset: Dataset, traits: Traits) -> None:
        self.dataset, self.traits = dataset, traits
        self.code: Mapping[str, Code] = {}  # of the users' own methods and weightings

    @property
    @abstractmethod
    def key(self) -> str:
        """The hash of everything that determines the vectors and their labels."""

    @abstractmethod
    def embeddings(self) -> Embeddings:
        """The images' vectors."""

    @abstractmethod
    def texts(self, prompts: Sequence[str]) -> NDArray[np.float32]:
        """The prompts' vectors."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What the run's record says of the vectors' origin."""

    def image_identities(self) -> Sequence[str]:
        """Return a text for each image, which is the same for two only if they are known to be the same picture."""
        return self.dataset.manifest.images

    def needs_patches(self, unit: WorkUnit) -> bool:
        """Whether only the loaded model can compute a unit."""
        return self.traits.zero_shot == "patches" and is_zero_shot(unit.cell.settings)

    def warnings(self) -> list[str]:
        """What the user should know before trusting the numbers."""
        return self.dataset.warnings

    def result_key(self, cell: Cell, evaluation: Evaluation, split: Split = "test") -> str:
        """The hash of everything that determines an evaluation's result on a split."""
        others = self.dependencies(WorkUnit(cell, (evaluation,)))
        return digest_of([SHARED_FORMULA_VERSION, self.key, cell.definition, evaluation.definition, split, others])

    def dependencies(self, unit: WorkUnit) -> list[str]:
        """List what a unit's results depend on besides its settings and this source's key, such as users' code."""
        formulas = (name for each in unit.evaluations for name in changed_formulas(unit.cell.definition, each))
        return [*(code.digest for code in self.code_of(unit)), *dict.fromkeys(formulas)]

    def code_of(self, unit: WorkUnit) -> list[Code]:
        """The users' own classes that a unit names."""
        return [self.code[name] for name in dict.fromkeys(unit.names) if name in self.code]

    def wording(self, unit: WorkUnit) -> Wording:
        """The prompts that a unit reads."""
        if (prompts := unit.cell.prompts) is None:
            return {}
        labels = self.dataset.labels
        needed = prompts_needed(labels, [(unit.cell.settings, evaluation) for evaluation in unit.evaluations])
        return {kind: (numbers, prompts.fill(kind, labels, numbers.tolist())) for kind, numbers in needed.items()}

    def tables(self, unit: WorkUnit) -> Texts:
        """The vectors of those prompts."""
        return {
            kind: TextTable(numbers, self.texts(prompts)) for kind, (numbers, prompts) in self.wording(unit).items()
        }

    def prompts(self, units: Iterable[WorkUnit]) -> list[str]:
        """Every prompt that any of the units reads, once, in sorted order."""
        return sorted({prompt for unit in units for _, prompts in self.wording(unit).values() for prompt in prompts})
