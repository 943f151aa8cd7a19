"""The source for a `scores` model, which has no vectors: its file holds each image's scores."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from orchestrator.cache.keys import digest_of
from orchestrator.cache.store import Cache
from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.base import Source
from orchestrator.sources.dataset import Dataset
from tasks.account import Item, Use, unused_lines, unused_rows
from tasks.datasets.image_paths import match_names
from tasks.datasets.labels import Split
from tasks.encoders.scores import TRAITS, ScoreFile, ScoresSpec
from tasks.errors import InputError, counted, first_few
from tasks.metrics import Result
from tasks.metrics.observations import Scored
from tasks.model.score_columns import ScoreColumns
from tasks.study.settings import Evaluation

_UNUSED = -1


class ScoresSource(Source):
    """One model's scores of a dataset's test images, and perhaps of its validation images.

    `without` is `DatasetLoader.without`. No image is ever skipped for lack of scores, as that would flatter the model.

    Raises:
        InputError: If the file is unusable, lacks a test image, or has only some of the validation images.
    """

    def __init__(
        self,
        spec: ScoresSpec,
        dataset: Dataset,
        cache: Cache,
        without: Callable[[Dataset, Callable[[], dict[str, str]]], Dataset],
    ) -> None:
        self._file, self._cosines = ScoreFile(spec.path_for(dataset.name)), spec.cosines
        super().__init__(without(dataset, dict), TRAITS, cache)
        self._digest, self._scored = cache.file_digest(self._file.path), dict[Evaluation, Scored[Any]]()
        self._columns = ScoreColumns(self.dataset.labels, self._file.names, str(self._file.path))
        self._rows = np.full(len(self._file.images), _UNUSED)  # the dataset's row of each of the file's
        self._has_val = False
        if not self.dataset.labels.repeats:  # otherwise it has no cell
            self._match_images()

    def _match_images(self) -> None:
        places, names = {name: row for row, name in enumerate(self._file.images)}, self.dataset.manifest.images
        matched = match_names(names, places)
        for split in ("test", "val"):
            rows = self.dataset.labels.rows(split).tolist()
            lacking = [repr(names[row]) for row in rows if names[row] not in matched]
            if split == "val" and len(lacking) == len(rows):
                return
            if lacking:
                example = f" Its first is {self._file.images[0]!r}." if places else ""
                raise InputError(
                    f"{self._file.path}: no scores of {counted(len(lacking), f'`{split}` image')}. `images` must hold "
                    f"the dataset's image names as its table writes them.{example} Missing:{first_few(lacking)}"
                )
            if len(found := [places[matched[names[row]]] for row in rows]) > len(set(found)):
                raise InputError(f"dataset {self.dataset.name!r} lists a `{split}` image twice. With scores, keep one.")
            self._rows[found], self._has_val = rows, split == "val"

    def key_with(self, labels_key: str) -> str:
        return digest_of([self._digest, self._cosines, list(self.dataset.manifest.images), labels_key])

    def describe(self) -> dict[str, Any]:
        return {"revision": f"sha256:{self._digest}"}

    def model_key(self) -> None:
        return None

    def rows_of(self, units: Iterable[WorkUnit]) -> Sequence[int]:
        return ()

    def embeddings(self, layers: Sequence[int] = (), rows: Sequence[int] | None = None) -> NoReturn:
        raise InputError(f"{self._file.path} holds scores, and no embeddings.")

    def texts(self, prompts: Sequence[str]) -> NoReturn:
        self.embeddings()

    def account(self) -> Sequence[Item]:
        return [*super().account(), *self._left()]

    def unused(self) -> list[str]:
        return [*super().unused(), *(f"Not used of {self._file.path}: {what}" for what in unused_lines(self._left()))]

    def _left(self) -> list[Item]:
        rows = unused_rows(int((self._rows == _UNUSED).sum()), "of images that are in neither `test` nor `val`")
        return [*(Item("array", name, Use.UNUSED) for name in self._file.unused), *rows]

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
        found = dict(zip(asked, given.scored(blocks, asked), strict=True))
        if self.cache.file_digest(self._file.path) != self._digest:
            raise InputError(f"{self._file.path} changed during the run. Run again.")
        for each in waiting:
            validation = [found[each, "val"]] if (each, "val") in found else []
            self._scored[each] = replace(found[each, "test"], validation=validation)

    def results(self, unit: WorkUnit) -> list[Result]:
        """Return the result of each of a work unit's evaluations."""
        self.check([unit])
        return [self._scored[evaluation].measure() for evaluation in unit.evaluations]
