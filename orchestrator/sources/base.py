"""The interface through which cells get one model's embeddings of one dataset."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache as memoised
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache
from orchestrator.planning.images_read import needs_patches
from orchestrator.planning.plan import Cell, PlanEntry, WorkUnit
from orchestrator.sources.dataset import Dataset
from tasks.account import Item, unused_lines
from tasks.atomic import StorageError
from tasks.datasets.checks import describe_vectors, find_copies
from tasks.datasets.labels import PromptKind, Split
from tasks.embeddings import Embeddings, Texts, TextTable, ensemble_mean, prompts_needed
from tasks.encoders.base import Traits
from tasks.encoders.embedding_file import EmbeddingFile
from tasks.encoders.precomputed import ScoreFile
from tasks.errors import InputError
from tasks.likeness import equal_vectors, is_collapsed
from tasks.model.estimator import needs_folds
from tasks.plugins import Code
from tasks.study.choices import layer_name, layers_read
from tasks.study.settings import SHARED_FORMULA_VERSION, Evaluation, changed_formulas

# For each kind of prompt, the indices of the pairs or concepts that are needed, and the prompts that name them. With
# several templates, all prompts of the first are followed by all those of the second, and so on.
Wording = dict[PromptKind, tuple[NDArray[np.int64], list[str]]]

File = TypeVar("File", EmbeddingFile, ScoreFile)

_PROMPTS_AT_ONCE = 100_000


class Source(ABC):
    """The supplier of image and prompt vectors for the cells of one model on one dataset.

    Attributes:
        noun: What messages call one of its vectors.
        code: The method and weighting plug-ins, by `module:Class`.
        model_account: What was used and what was left of the model's file or folder, under its name for messages.
    """

    noun = "embedding"

    def __init__(self, dataset: Dataset, traits: Traits, cache: Cache) -> None:
        self.dataset, self.traits, self.cache = dataset, traits, cache
        self.code: Mapping[str, Code] = {}
        self.model_account: dict[str, Sequence[Item]] = {}

    @property
    def key(self) -> str:
        """The hash of everything that determines the vectors and their labels."""
        return self.key_with(self.dataset.labels_key)

    @abstractmethod
    def key_with(self, labels_key: str) -> str:
        """Return the hash of everything that determines the vectors, and of the labels that have this hash."""

    @abstractmethod
    def embeddings(self, layers: Sequence[int] = (), rows: Sequence[int] | None = None) -> Embeddings:
        """Return the images' vectors, and those of some `layers`, with their labels and geometry.

        If `rows` is given, the vectors of the other images may be NaN.
        """

    @abstractmethod
    def texts(self, prompts: Sequence[str]) -> NDArray[np.float32]:
        """Return the `(len(prompts), d)` vectors of the prompts."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return the vectors' origin, such as the model's revision, as JSON values for the run's record."""

    def model_key(self) -> str | None:
        """Return the hash of the model's kind, weights and preprocessing, if they are known."""
        return None

    def embeddings_for(self, units: Sequence[WorkUnit]) -> Embeddings:
        """Return the vectors that the work units read."""
        return self.embeddings(self.layers_of(units), self.rows_of(units))

    def rows_of(self, units: Iterable[WorkUnit]) -> Sequence[int]:
        """Return the rows of the images that `embeddings_for` gives vectors for."""
        return range(len(self.dataset.labels.pairs))

    def layers_of(self, units: Iterable[WorkUnit]) -> list[int]:
        """Return the numbers of the layers that any of the work units reads."""
        return sorted({n for unit in units for n in layers_read(unit.cell.settings["features"], self.traits.layers)})

    def needs_patches(self, unit: WorkUnit) -> bool:
        """Return whether a work unit needs image patch embeddings, which only the loaded model can supply."""
        return needs_patches(unit, self.traits)

    def warnings(self) -> list[str]:
        """Return the warnings that the user should read before trusting this source's results."""
        return [*self.dataset.warnings, *self.dataset.leaks]

    def account(self) -> Sequence[Item]:
        """Return what was used and what was left of the files of the dataset and of the model."""
        return [*self.dataset.manifest.account, *chain(*self.model_account.values())]

    def unused(self) -> list[str]:
        """Return lines that name what was left of those files."""
        left = {f"dataset {self.dataset.name!r}": self.dataset.manifest.account} | self.model_account
        return [f"Not used of {what}: {'; '.join(lines)}" for what in left if (lines := unused_lines(left[what]))]

    def result_key(self, cell: Cell, evaluation: Evaluation, split: Split = "test") -> str:
        """Return the cache key of an evaluation's result on a split: a hash of everything that determines it."""
        others = self.dependencies(WorkUnit(cell, (evaluation,)))
        # The split itself is hashed in place of its seed, so `seed: 0` and `seed: [0, 1]` share results.
        data = self.key_with(self.dataset.at(cell.split_seed).labels_key)
        settings = {name: value for name, value in cell.definition.items() if name != "split_seed"}
        return digest_of([SHARED_FORMULA_VERSION, data, settings, evaluation.definition, split, others])

    def has_results(self, unit: WorkUnit | PlanEntry) -> bool:
        """Return whether all the results of a work unit are cached."""
        return all(self.cache.has_result(self.result_key(unit.cell, each)) for each in unit.evaluations)

    def dependencies(self, unit: WorkUnit) -> list[str]:
        """List what a work unit's results depend on besides its settings and `key`, such as plug-in code."""
        formulas = (name for each in unit.evaluations for name in changed_formulas(unit.cell.definition, each))
        layers = map(layer_name, self.layers_of([unit]))
        labels, settings = self.dataset.at(unit.cell.split_seed).labels, unit.cell.settings
        has_folds = any(each.task_entry.predicts and needs_folds(labels, settings, each) for each in unit.evaluations)
        folds = ["folds"] if has_folds else []
        options = dict.fromkeys(repr(each.own_method) for each in unit.evaluations if each.own_method)
        return [*(code.digest for code in self.code_of(unit)), *dict.fromkeys(formulas), *layers, *folds, *options]

    def code_of(self, unit: WorkUnit) -> list[Code]:
        """Return the code of the method and weighting plug-ins that a work unit names."""
        return [self.code[name] for name in dict.fromkeys(unit.names) if name in self.code]

    def wording(self, unit: WorkUnit) -> Wording:
        """Return the prompts that a work unit needs, by kind, with the indices of their pairs or concepts."""
        if (prompts := unit.cell.prompts) is None:
            return {}
        labels = self.dataset.at(unit.cell.split_seed).labels
        needed = prompts_needed(labels, [(unit.cell.settings, evaluation) for evaluation in unit.evaluations])
        return {kind: (numbers, prompts.fill(kind, labels, numbers.tolist())) for kind, numbers in needed.items()}

    def tables(self, unit: WorkUnit) -> Texts:
        """Return the vectors of the prompts that a work unit needs, as one table per kind of prompt."""
        return {kind: self.table(numbers, prompts) for kind, (numbers, prompts) in self.wording(unit).items()}

    def table(self, numbers: NDArray[np.int64], prompts: Sequence[str]) -> TextTable:
        """Return the vectors for one entry of a `Wording`. Those of several templates are averaged."""
        if len(prompts) == len(numbers):
            return TextTable(numbers, self.texts(prompts))
        step = len(numbers) * max(_PROMPTS_AT_ONCE // len(numbers), 1)
        blocks = (self.texts(prompts[start : start + step]) for start in range(0, len(prompts), step))
        templates = (each for block in blocks for each in block.reshape(-1, len(numbers), block.shape[1]))
        return TextTable(numbers, ensemble_mean(templates))

    def prompts(self, units: Iterable[WorkUnit]) -> list[str]:
        """Return the distinct prompts that the work units need, in sorted order."""
        return sorted({prompt for unit in units for _, prompts in self.wording(unit).values() for prompt in prompts})


class FileSource(Source, Generic[File]):
    """The source for a model whose output is in a user's files.

    Attributes:
        parts: Each file, with the dataset whose images are looked up in it.
        digest: The hash of the files.
    """

    def __init__(self, dataset: Dataset, traits: Traits, cache: Cache, parts: Sequence[tuple[File, Dataset]]) -> None:
        super().__init__(dataset, traits, cache)
        self.parts: Sequence[tuple[File, Dataset]] = parts
        self.digest = self._current_digest()
        self.key_with = memoised(self.key_with)  # type: ignore[method-assign]  # it hashes every image's name

    @abstractmethod
    def check(self, units: Sequence[WorkUnit]) -> Embeddings | None:
        """Raise an `InputError` if something that the work units need is missing or unusable. Return any vectors."""

    def describe(self) -> dict[str, Any]:
        return {"revision": f"sha256:{self.digest}"}

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise an `InputError` after the block if a file has changed since it was hashed, whatever else went wrong."""
        try:
            yield
        finally:
            if self._current_digest() != self.digest:
                names = " or ".join(str(file.path) for file, _ in self.parts)
                raise InputError(f"{names} changed during the run. Run again.")

    def _current_digest(self) -> str:
        return "+".join(self.cache.file_digest(file.path) for file, _ in self.parts)


def diagnose(
    source: Source, units: Sequence[WorkUnit], embeddings: Embeddings | None = None, *, noted_only: bool = False
) -> list[str]:
    """Return warnings about the vectors that some work units of one subject read.

    What is found in them is noted in the cache, so no vector is read on a rerun, nor after a call that was given the
    `embeddings`. With `noted_only`, no vector is read in any case, and a leak is only a warning.

    Raises:
        InputError: If a test image has the vector of a training or validation image, and the dataset accepts no leaks.
    """
    if not units or not len(rows := np.array(source.rows_of(units))):
        return []
    manifest, key = source.dataset.manifest, digest_of(["equal directions", source.key, rows.tolist()])
    if (note := source.cache.read_note(key)) is None:
        if noted_only:
            return []
        try:
            vectors = (embeddings or source.embeddings(rows=rows.tolist())).vectors
        except (StorageError, InputError):  # they are not embedded yet, or were pruned
            return []
        vectors = vectors[rows] if len(rows) < len(vectors) else vectors
        copies = rows[np.array([*find_copies(equal_vectors(vectors)).items()], int)].tolist()
        source.cache.write_note(key, note := {"is_collapsed": is_collapsed(vectors), "copies": copies})
    leak, others = describe_vectors(
        source.dataset.name, manifest, source.noun, dict(note["copies"]), note["is_collapsed"]
    )
    start = "/".join(units[0].cell.subject)
    if leak and not manifest.accepts_leaks and not noted_only:
        raise InputError(f"{start}: {leak}")
    return [f"{start}: {message}" for message in (leak, others) if message]
