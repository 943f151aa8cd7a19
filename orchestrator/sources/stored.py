"""The sources for a model that is a user's file: of `precomputed` vectors, or of each image's `scores`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.base import FileSource
from orchestrator.sources.dataset import Dataset
from tasks.account import Item, Use, unused_rows
from tasks.datasets.labels import Split
from tasks.embeddings import Embeddings
from tasks.encoders.embedding_file import EmbeddingFile
from tasks.encoders.precomputed import TRAITS, PrecomputedSpec, ScoreFile
from tasks.errors import InputError
from tasks.likeness import Typical
from tasks.metrics import Result
from tasks.metrics.observations import Scored
from tasks.model.score_columns import ScoreColumns
from tasks.study.settings import Evaluation

_UNUSED = -1


class PrecomputedSource(FileSource[EmbeddingFile]):
    """The embeddings of one dataset in a user's file. A dataset with `train_from` may have them in two.

    `may_skip` says of a dataset's name whether its images that have no vector are left out.
    """

    noun = "stored vector"

    def __init__(self, spec: PrecomputedSpec, dataset: Dataset, cache: Cache, may_skip: Callable[[str], bool]) -> None:
        self._spec, self.file = spec, spec.file_for(dataset.name)
        traits, self._curvature = spec.describe(dataset.name)
        # `orch embed` writes one file for a dataset with `train_from`, under the names that its images have there.
        start = f"{dataset.manifest.trains_on}:"
        is_joined = dataset.parts and any(name.startswith(start) for name in self.file.image_names())
        parts = []
        for part in [dataset] if is_joined else dataset.originals():
            file, names = spec.file_for(part.name), part.manifest.images
            if may_skip(part.name):
                found = file.image_rows(names)
                part = part.without({name: f"has no embedding in {file.path}" for name in names if name not in found})
            parts.append((file, part))
        super().__init__(Dataset.join([part for _, part in parts]), traits, cache, parts)
        if len(parts) > 1:
            self._require_one_space(*parts[0])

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
        manifest, first = self.dataset.manifest, self.parts[0][0]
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

    def _require_one_space(self, file: EmbeddingFile, fitted: Dataset) -> None:
        """Raise an `InputError` if the `file` of the dataset that is trained on says that it is of another model."""
        (traits, curvature), both = self._spec.describe(fitted.name), f"{file.path} and {self.file.path}"
        if (traits.geometry, curvature) != (self.traits.geometry, self._curvature):
            raise InputError(f"{both}: their geometry or curvature differs.")
        if not self._spec.same_model and len({file.model_key(), self.model_key()} - {None}) > 1:
            raise InputError(f"{both}: they were embedded with other weights or preprocessing. Use one model for both.")


class ScoresSource(FileSource[ScoreFile]):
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
        if not dataset.labels.repeats:  # otherwise it has no cell
            self._match_images()
        left = unused_rows(int((self._rows == _UNUSED).sum()), "of images that are in neither `test` nor `val`")
        self.model_account = {str(file.path): [*(Item("array", name, Use.UNUSED) for name in file.unused), *left]}

    def _match_images(self) -> None:
        names = self.dataset.manifest.images
        places = self._file.image_rows(names)
        for split in ("test", "val"):
            rows = self.dataset.labels.rows(split).tolist()
            if split == "val" and not any(names[row] in places for row in rows):
                return
            self._file.require_images([names[row] for row in rows], places, "no scores of", f"`{split}` image")
            found = [places[names[row]] for row in rows]
            if len(found) > len(set(found)):
                raise InputError(f"dataset {self.dataset.name!r} lists a `{split}` image twice. With scores, keep one.")
            self._rows[found], self._has_val = rows, split == "val"

    def key_with(self, labels_key: str) -> str:
        return digest_of([self.digest, self._cosines, self.dataset.manifest.images, labels_key])

    def rows_of(self, units: Iterable[WorkUnit]) -> Sequence[int]:
        return ()

    def embeddings(self, layers: Sequence[int] = (), rows: Sequence[int] | None = None) -> NoReturn:
        raise InputError(f"{self._file.path} holds scores, and no embeddings.")

    def texts(self, prompts: Sequence[str]) -> NoReturn:
        self.embeddings()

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
