"""The interface through which cells get a model's embeddings of a dataset, and the sources that are users' files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache as memoised
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache
from orchestrator.planning.images_read import needs_patches
from orchestrator.planning.plan import Cell, PlanEntry, WorkUnit
from orchestrator.sources.dataset import Dataset
from tasks.account import Item, Use, unused_lines, unused_rows
from tasks.atomic import StorageError
from tasks.datasets.checks import describe_vectors, find_copies
from tasks.datasets.labels import PromptKind, Split
from tasks.embeddings import Embeddings, Texts, TextTable, ensemble_mean, prompts_needed
from tasks.encoders.base import Traits
from tasks.encoders.precomputed import TRAITS, ArrayFile, EmbeddingFile, PrecomputedSpec, ScoreFile
from tasks.errors import InputError
from tasks.likeness import Typical, equal_vectors, is_collapsed
from tasks.metrics import Result
from tasks.metrics.observations import Scored
from tasks.model.estimator import needs_folds
from tasks.model.score_columns import ScoreColumns
from tasks.plugins import Code
from tasks.study.choices import layer_name, layers_read
from tasks.study.settings import SHARED_FORMULA_VERSION, Evaluation, changed_formulas

# For each kind of prompt, the indices of the pairs or concepts that are needed, and the prompts that name them. With
# several templates, all prompts of the first are followed by all those of the second, and so on.
Wording = dict[PromptKind, tuple[NDArray[np.int64], list[str]]]

_PROMPTS_AT_ONCE = 100_000
_UNUSED = -1


class Source(ABC):
    """The supplier of image and prompt vectors for the cells of one model on one dataset.

    Attributes:
        code: The method and weighting plug-ins, by `module:Class`.
        model_account: What was used and what was left of the model's file or folder, under its name for messages.
    """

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

    def embeddings(self, layers: Sequence[int] = (), rows: Sequence[int] | None = None) -> Embeddings:
        """Return the images' vectors, and those of some `layers`, with their labels and geometry.

        If `rows` is given, the vectors of the other images may be NaN.
        """
        raise InputError("this model gives scores, and no embeddings.")

    def texts(self, prompts: Sequence[str]) -> NDArray[np.float32]:
        """Return the `(len(prompts), d)` vectors of the prompts."""
        raise InputError("this model gives scores, and no embeddings.")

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
        return range(len(self.dataset.labels.pairs)) if self.traits.has_vectors else ()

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
    name, manifest = source.dataset.name, source.dataset.manifest
    key = digest_of(["equal directions", source.key, rows.tolist()])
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
    leak, others = describe_vectors(name, manifest, dict(note["copies"]), note["is_collapsed"])
    start = "/".join(units[0].cell.subject)
    if leak and not manifest.accepts_leaks and not noted_only:
        raise InputError(f"{start}: {leak}")
    return [f"{start}: {message}" for message in (leak, others) if message]


class FileSource(Source):
    """The source for a model whose output is in a user's files.

    Attributes:
        parts: Each file, with the dataset whose images are looked up in it.
        digest: The hash of the files.
    """

    def __init__(
        self, dataset: Dataset, traits: Traits, cache: Cache, parts: Sequence[tuple[ArrayFile, Dataset]]
    ) -> None:
        super().__init__(dataset, traits, cache)
        self.parts = parts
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


class PrecomputedSource(FileSource):
    """The embeddings of one dataset in a user's file. A dataset with `train_from` may have them in two.

    `may_skip` says of a dataset's name whether its images that have no vector are left out.
    """

    def __init__(self, spec: PrecomputedSpec, dataset: Dataset, cache: Cache, may_skip: Callable[[str], bool]) -> None:
        self._spec, self.file = spec, EmbeddingFile(spec.path_for(dataset.name))
        traits, self._curvature = spec.describe(dataset.name)
        # `orch embed` writes one file for a dataset with `train_from`, under the names that its images have there.
        start = f"{dataset.manifest.trains_on}:"
        is_joined = dataset.parts and any(name.startswith(start) for name in self.file.image_names())
        parts = []
        for part in [dataset] if is_joined else dataset.originals():
            file, names = EmbeddingFile(spec.path_for(part.name)), part.manifest.images
            if may_skip(part.name):
                found = file.image_rows(names)
                part = part.without({name: f"has no embedding in {file.path}" for name in names if name not in found})
            parts.append((file, part))
        super().__init__(Dataset.join([part for _, part in parts]), traits, cache, parts)
        self._fitted_file, fitted = parts[0]
        if len(parts) > 1:
            (other, curvature), both = spec.describe(fitted.name), f"{self._fitted_file.path} and {self.file.path}"
            if (other.geometry, curvature) != (traits.geometry, self._curvature):
                raise InputError(f"{both}: their geometry or curvature differs.")
            if not spec.same_model and len({file.model_key() for file, _ in parts} - {None}) > 1:
                raise InputError(f"{both}: they were embedded with other weights or preprocessing. Use one model.")

    def key_with(self, labels_key: str) -> str:
        return digest_of([self.digest, self.traits.geometry, self._curvature, self.dataset.manifest.images, labels_key])

    def embeddings(self, layers: Sequence[int] = (), rows: Sequence[int] | None = None) -> Embeddings:
        inner = {layer: self._images(layer) for layer in layers}
        return Embeddings(self.dataset.labels, self._images(None), self.traits.geometry, self._curvature, inner)

    def texts(self, prompts: Sequence[str]) -> NDArray[np.float32]:
        with self.unchanged():
            return self.file.texts(prompts)

    def describe(self) -> dict[str, Any]:
        about = super().describe() | {"geometry": self.traits.geometry, "curvature": self._curvature}
        return about | {"layers": list(self.traits.layers)} if self.traits.layers else about

    def model_key(self) -> str | None:
        return self.file.model_key()

    def check(self, units: Sequence[WorkUnit]) -> Embeddings:
        width = (embeddings := self.embeddings_for(units)).vectors.shape[1]
        if (prompts := self.prompts(units)) and (text_width := self.texts(prompts).shape[1]) != width:
            raise InputError(
                f"{self.file.path}: `image_embeddings` is {width} wide and `text_embeddings` {text_width}. "
                "Save both from the model's shared space."
            )
        return embeddings

    def _images(self, layer: int | None) -> NDArray[np.float32]:
        """Return the images' vectors of the output, or of one layer."""
        manifest, first = self.dataset.manifest, self._fitted_file
        with self.unchanged():
            if len(self.parts) == 1:
                return self.file.images(manifest.images, layer)
            count, start = int(manifest.table["borrowed"].sum()), f"{manifest.trains_on}:"
            fitted = first.images([name.removeprefix(start) for name in manifest.images[:count]], layer)
            tested = self.file.images(manifest.images[count:], layer)
        if fitted.shape[1] != tested.shape[1]:
            raise InputError(f"{first.path} and {self.file.path}: their vectors are not equally wide.")
        is_vouched = self._spec.same_model or first.path == self.file.path or (first.model_key() and self.model_key())
        contrast = Typical.of(fitted).contrast(tested, by_length=self.traits.geometry != "spherical")
        if contrast and not is_vouched:
            raise InputError(
                f"{self.file.path}: its vectors seem to be of another model than those of {first.path}, as {contrast}. "
                "Embed both datasets alike; or, if they are of one model, set its key `same_model: true`."
            )
        return np.concatenate([fitted, tested])


class ScoresSource(FileSource):
    """One model's scores of a dataset's test images, and perhaps of its validation images.

    No image is ever skipped for lack of scores, as that would flatter the model.

    Raises:
        InputError: If the file lacks a test image, or has only some of the validation images.
    """

    def __init__(self, file: ScoreFile, dataset: Dataset, cache: Cache, *, cosines: bool) -> None:
        super().__init__(dataset, TRAITS, cache, [(file, dataset)])
        self._file, self._cosines, self._scored = file, cosines, dict[Evaluation, Scored[Any]]()
        self._columns = ScoreColumns(dataset.labels, file.names, str(file.path))
        self._rows, self._has_val = np.full(len(file.images), _UNUSED), False  # the dataset's row of each of the file's
        names = dataset.manifest.images
        places = file.image_rows(names)
        for split in () if dataset.labels.repeats else ("test", "val"):  # with repeated splits, it has no cell
            rows = dataset.labels.rows(split).tolist()
            if split == "val" and not any(names[row] in places for row in rows):
                break
            file.require_images([names[row] for row in rows], places, "no scores of", f"`{split}` image")
            found = [places[names[row]] for row in rows]
            if len(found) > len(set(found)):
                raise InputError(f"dataset {dataset.name!r} lists a `{split}` image twice. With scores, keep one.")
            self._rows[found], self._has_val = rows, split == "val"
        left = unused_rows(int((self._rows == _UNUSED).sum()), "of images that are in neither `test` nor `val`")
        self.model_account = {str(file.path): [*(Item("array", name, Use.UNUSED) for name in file.unused), *left]}

    def key_with(self, labels_key: str) -> str:
        return digest_of([self.digest, self._cosines, self.dataset.manifest.images, labels_key])

    def check(self, units: Sequence[WorkUnit]) -> None:
        """Read the file once for all the work units, and raise an `InputError` if a score is missing or unusable."""
        from tasks.evaluation import GivenScores

        labels, names = self.dataset.labels, self.dataset.manifest.images
        waiting = dict.fromkeys(each for unit in units for each in unit.evaluations if each not in self._scored)
        asked: list[tuple[Evaluation, Split]] = [(each, "test") for each in waiting]
        if not asked:
            return
        if self._has_val:
            asked += [(each, "val") for each in waiting if each.world and each.task_entry.can_choose(labels)]
        blocks = (
            (rows[is_used], {kind: array if is_used.all() else array[is_used] for kind, array in arrays.items()})
            for part, arrays in self._file.blocks()
            if (is_used := (rows := self._rows[part]) != _UNUSED).any()
        )
        given = GivenScores(labels, self._columns, lambda row: repr(names[row]), cosines=self._cosines)
        with self.unchanged():
            found = dict(zip(asked, given.scored(blocks, asked), strict=True))
        for each in waiting:
            validation = [found[each, "val"]] if (each, "val") in found else []
            self._scored[each] = replace(found[each, "test"], validation=validation)

    def results(self, unit: WorkUnit) -> list[Result]:
        """Return the result of each of a work unit's evaluations."""
        self.check([unit])
        return [self._scored[evaluation].measure() for evaluation in unit.evaluations]
