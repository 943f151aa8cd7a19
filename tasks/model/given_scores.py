"""Measuring scores that were computed elsewhere, such as a trained model's. They arrive a block of images at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.datasets.labels import Labels, PromptKind, Split
from tasks.errors import InputError, first_line
from tasks.metrics.observations import Observation, Scored
from tasks.model.score_columns import NO_COLUMN, ScoreColumns
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.scorer import DirectScorer, Scorer, guess_objects, pair_numbers
from tasks.study.settings import Evaluation

_ROUNDING = 0.02  # of a sum of probabilities in half precision

# Some images' rows in the labels, and their scores of the pairs, or else of the attributes and of the objects.
Block = tuple[NDArray[np.intp], Mapping[PromptKind, Any]]


class GivenScores:
    """Reduces blocks of scores to what metrics need.

    Args:
        labels: The images' labels.
        columns: What the columns of the scores stand for.
        name_of: A function that names the image of a row, for messages.
        cosines: Whether the scores are cosines, which the paper's calibration assumes.
    """

    def __init__(self, labels: Labels, columns: ScoreColumns, name_of: Callable[[int], str], *, cosines: bool) -> None:
        self._labels, self._columns, self._name_of, self._cosines = labels, columns, name_of, cosines
        self._seen = torch.from_numpy(labels.mask("train"))

    def scored(self, blocks: Iterable[Block], asked: Sequence[tuple[Evaluation, Split]]) -> list[Scored[Any]]:
        """Return what each evaluation makes of its split. The blocks must have each of its images once, in any order.

        Raises:
            InputError: If a score that is needed is missing, NaN or plus infinity.
        """
        masks = [torch.from_numpy(self._columns.competing(*each)) for each in asked]
        members = {split: self._labels.rows(split) for _, split in asked}
        found: dict[int, Observation] = {}
        for rows, arrays in blocks:
            tensors = {kind: self._checked(kind, array, len(rows)) for kind, array in arrays.items()}
            for index, (evaluation, split) in enumerate(asked):
                kept = np.isin(rows, members[split])
                if not kept.any():
                    continue
                scores = tensors if kept.all() else {kind: each[kept.tolist()] for kind, each in tensors.items()}
                part = self._observe(scores, rows[kept], evaluation, masks[index])
                # A part is copied into arrays for all the images. Keeping small parts between the large, freed blocks
                # would fragment the heap, which would then grow with every block.
                for_all = (np.empty((len(members[split]), *a.shape[1:]), a.dtype) for a in vars(part).values())
                found[index] = found.get(index) or type(part)(*for_all)
                for name, array in vars(part).items():
                    getattr(found[index], name)[members[split].searchsorted(rows[kept])] = array
        return [
            Scored(evaluation, self._labels, split, found[index], cosines=self._cosines)
            for index, (evaluation, split) in enumerate(asked)
        ]

    @torch.inference_mode()
    def _observe(
        self, scores: Mapping[PromptKind, Tensor], rows: NDArray[np.intp], evaluation: Evaluation, mask: Tensor
    ) -> Observation:
        def select(kind: PromptKind, numbers: Tensor, images: slice) -> Tensor:
            """Return a copy of some images' scores of these pairs or concepts."""
            block = scores[kind][images].index_select(1, torch.from_numpy(self._columns.places[kind])[numbers])
            if not block.amax() < torch.inf:
                row, column = (~(block < torch.inf)).nonzero()[0].tolist()
                raise InputError(
                    f"{self._columns.where}: the score of {self._columns.name(kind, int(numbers[column]))} for "
                    f"{self._name_of(rows[images][row])} is {block[row, column]}. Give a number, or -inf for what is "
                    "never to be predicted."
                )
            return block

        def concepts(kind: PromptKind) -> Tensor:
            """Return the scores of all pairs or concepts. Those that have no column get minus infinity."""
            has_column = torch.from_numpy(self._columns.places[kind] != NO_COLUMN)
            known, whole = pair_numbers(has_column), scores[kind].new_full((len(rows), len(has_column)), -torch.inf)
            return whole.index_copy_(1, known, select(kind, known, slice(None)))

        true_pairs, grid = torch.from_numpy(self._labels.pairs[rows]), self._labels.shape
        if not evaluation.task_entry.predicts_pairs:  # an object has its own score, or else that of its best pair
            objects = concepts("obj") if "obj" in scores else concepts("pair").view(-1, *grid).amax(dim=1)
            return guess_objects(objects, true_pairs)
        scorer: Scorer = DirectScorer(partial(select, "pair"))
        if "pair" not in scores:
            scorer = AdditiveScorer(self._additive(concepts("attr")), self._additive(concepts("obj")))
        return scorer.summarise(true_pairs, self._seen, mask, k=evaluation.k, softmax=self._cosines)

    def _additive(self, scores: Tensor) -> Tensor:
        """Return some images' scores of all attributes or all objects, unless they are probabilities."""
        if scores.shape[1] > 1 and scores.min() >= 0 and ((scores.sum(dim=1) - 1).abs() < _ROUNDING).all():
            raise InputError(
                f"{self._columns.where}: each image's scores of the concepts add up to 1, so they seem to be "
                "probabilities. A pair gets the sum of its two scores: give their logarithms."
            )
        return scores

    def _checked(self, kind: PromptKind, array: Any, count: int) -> Tensor:
        """Return a block of `count` images as a tensor, after checking its shape."""
        scores, wanted = as_scores(array, self._columns.where), (count, self._columns.widths[kind])
        if scores.shape != wanted:
            raise InputError(
                f"{self._columns.where}: expected scores of shape {wanted}, with a row for each image and a column for "
                f"each of the `{kind}s`, but found {tuple(scores.shape)}."
            )
        return scores


def as_scores(given: Any, where: str) -> Tensor:
    """Return numbers as a tensor on the CPU, in float32 if that loses nothing and otherwise in float64."""
    try:
        if isinstance(given, list | tuple) and given and isinstance(given[0], Tensor):
            given = torch.stack([row.detach() for row in given])
        elif not isinstance(given, Tensor):
            array = np.asarray(given)
            if array.dtype.kind not in "fiu":
                raise InputError(f"{where}: scores must be numbers, not {array.dtype}.")
            given = torch.from_numpy(np.require(array, np.float32 if array.dtype.char in "ef" else float, ["C", "W"]))
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{where}: the scores do not form a matrix ({first_line(error)}).") from None
    is_short = given.is_floating_point() and given.dtype != torch.float64
    return given.detach().to("cpu", torch.float32 if is_short else torch.float64)
