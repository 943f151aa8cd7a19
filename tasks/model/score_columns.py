"""Matching the columns of given scores with a dataset's pairs, or with its attributes and its objects."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tasks.datasets.labels import Labels, PromptKind, Split, label_finder
from tasks.errors import InputError, counted, first_few, nearest
from tasks.study.settings import Evaluation

NO_COLUMN = -1
_NOUNS = {"pair": "pair", "attr": "attribute", "obj": "object"}


class ScoreColumns:
    """What each column of some scores stands for.

    Args:
        labels: The dataset's labels.
        names: The `(P, 2)` attribute and object of each column under `pair`; or else the names under `attr` and `obj`.
        where: What messages call the scores, such as their file.

    Attributes:
        places: For each kind, the column of every pair or concept by its number, or `NO_COLUMN`.
        widths: How many columns each kind has.

    Raises:
        InputError: If a name is no label of the dataset, or two columns stand for the same thing.
    """

    def __init__(self, labels: Labels, names: Mapping[PromptKind, NDArray[Any]], where: str) -> None:
        self._labels, self.where, grid = labels, where, labels.shape
        self.places, self.widths = dict[PromptKind, NDArray[np.int64]](), dict[PromptKind, int]()
        sizes = {"attr": grid.attrs, "obj": grid.objs, "pair": grid.attrs * grid.objs}
        for kind, array in names.items():
            if array.shape[1:] != ((2,) if kind == "pair" else ()) or not array.ndim:
                what = "an attribute and an object" if kind == "pair" else "one name"
                raise InputError(f"{where}: `{kind}s` must have {what} for each column, but has shape {array.shape}.")
            if kind == "pair":
                numbers = grid.number(self._numbers("attr", array[:, 0]), self._numbers("obj", array[:, 1]))
            else:
                numbers = self._numbers(kind, array)
            counts = np.bincount(numbers, minlength=sizes[kind])
            if counts.max() > 1:
                raise InputError(f"{where}: `{kind}s` has {self.name(kind, int(counts.argmax()))} twice. Keep one.")
            self.places[kind], self.widths[kind] = np.full(len(counts), NO_COLUMN), len(numbers)
            self.places[kind][numbers] = np.arange(len(numbers))

    def name(self, kind: PromptKind, number: int) -> str:
        """Return the name of a pair or a concept in quotes."""
        if kind == "pair":
            return repr(" ".join(self._labels.names_of(number)))
        return repr((self._labels.attrs if kind == "attr" else self._labels.objs)[number])

    def competing(self, evaluation: Evaluation, split: Split) -> NDArray[np.bool_]:
        """Return an `(A, O)` mask of the pairs that compete for a split's images.

        Raises:
            InputError: If there is no column for one of them.
        """
        mask, grid = self._labels.candidates(evaluation.world or "closed", split), self._labels.shape
        needed = {"pair": mask.ravel(), "attr": mask.any(axis=1) & bool(evaluation.world), "obj": mask.any(axis=0)}
        for kind, places in self.places.items():
            if len(lacking := np.flatnonzero(needed[kind] & (places == NO_COLUMN))):
                names = [self.name(kind, number) for number in lacking.tolist()]
                problem = f"{self.where}: no scores of {counted(len(names), _NOUNS[kind])}."
                if evaluation.world == "open":
                    problem += (
                        f" In the open world all {grid.attrs * grid.objs:,} combinations compete; in the `closed` one, "
                        "only the seen pairs and those of the split."
                    )
                raise InputError(f"{problem} Missing:{first_few(names)}")
        return mask

    def _numbers(self, kind: PromptKind, names: NDArray[Any]) -> NDArray[np.int64]:
        """Return the numbers of some concepts."""
        known: Sequence[str] = self._labels.attrs if kind == "attr" else self._labels.objs
        number_of, (distinct, members) = label_finder(known), np.unique(names, return_inverse=True)
        found = []
        for name in map(str, distinct.tolist()):
            if (number := number_of(name)) is None:
                raise InputError(
                    f"{self.where}: the dataset has no {_NOUNS[kind]} {name!r}. {nearest(name, known)}Write the names "
                    "as its labels do, and leave out any other columns."
                )
            found.append(number)
        return np.array(found, np.int64)[members]
