"""One model's view of one dataset."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.cache.keys import digest_of
from orchestrator.planning.plan import Cell, Job
from orchestrator.sources.dataset import Dataset
from tasks.catalog import FORMULA_VERSION, PromptKind
from tasks.cell_data.inputs import Embeddings, Evaluation, Texts, TextTable, prompts_needed
from tasks.datasets.labels import Split
from tasks.encoders.base import Traits
from tasks.plugins import Code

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

    def needs_patches(self, job: Job) -> bool:
        """Whether only the loaded model can compute a job."""
        return self.traits.zero_shot == "patches" and job.cell.settings.weighting is None

    def warnings(self) -> list[str]:
        """What the user should know before trusting the numbers."""
        return self.dataset.warnings

    def result_key(self, cell: Cell, evaluation: Evaluation, split: Split = "test") -> str:
        """The hash of everything that determines an evaluation's result on a split."""
        others = self.dependencies(Job(cell, (evaluation,)))
        return digest_of([FORMULA_VERSION, self.key, cell.definition, evaluation.definition, split, others])

    def dependencies(self, job: Job) -> list[str]:
        """List what a job's results depend on besides its settings and this source's key, such as users' code."""
        return [own.digest for own in self.code_of(job)]

    def code_of(self, job: Job) -> list[Code]:
        """The users' own classes that a job names."""
        return [self.code[name] for name in dict.fromkeys(job.names) if name and name in self.code]

    def wording(self, job: Job) -> Wording:
        """The prompts that a job reads."""
        if (prompts := job.cell.prompts) is None:
            return {}
        labels = self.dataset.labels
        needed = prompts_needed(labels, [(job.cell.settings, evaluation) for evaluation in job.evaluations])
        return {kind: (numbers, prompts.fill(kind, labels, numbers.tolist())) for kind, numbers in needed.items()}

    def tables(self, job: Job) -> Texts:
        """The vectors of those prompts."""
        return {kind: TextTable(numbers, self.texts(prompts)) for kind, (numbers, prompts) in self.wording(job).items()}

    def prompts(self, jobs: Iterable[Job]) -> list[str]:
        """Every prompt that any of the jobs reads, once, in sorted order."""
        return sorted({prompt for job in jobs for _, prompts in self.wording(job).values() for prompt in prompts})
