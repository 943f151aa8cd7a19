"""The source for a `scores` model, which has no vectors: its file holds each image's scores."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.base import FileSource
from orchestrator.sources.dataset import Dataset
from tasks.account import Item, Use, unused_rows
from tasks.datasets.labels import Split
from tasks.encoders.scores import TRAITS, ScoreFile
from tasks.errors import InputError
from tasks.metrics import Result
from tasks.metrics.observations import Scored
from tasks.model.score_columns import ScoreColumns
from tasks.study.settings import Evaluation

_UNUSED = -1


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
        from tasks.model.given_scores import GivenScores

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
