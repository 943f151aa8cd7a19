"""Measuring scores that were computed elsewhere, such as a trained model's. They arrive a block of images at a time.

`evaluate` does that in one call, with no sweep file and no Ray. A sweep uses `GivenScores` for a file of scores.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasks.datasets.labels import Labels, PromptKind, Split
from tasks.errors import InputError, first_line, nearest, suggest
from tasks.metrics.observations import Observation, Scored
from tasks.model.score_columns import NO_COLUMN, ScoreColumns
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.scorer import DirectScorer, Scorer, guess_objects, pair_numbers
from tasks.study.methods import GIVEN
from tasks.study.settings import Evaluation
from tasks.study.tasks import WORLDS

_ROUNDING = 0.02  # of a sum of probabilities in half precision

# Some images' rows in the labels, and their scores of the pairs, or else of the attributes and of the objects.
Block = tuple[NDArray[np.intp], Mapping[PromptKind, Any]]


class Measured(dict[str, float | None]):
    """Each metric in percent, or None if it is undefined. `intervals` has the 95% intervals, if they were asked for."""

    intervals: Mapping[str, Sequence[float]]


def evaluate(
    scores: Any,
    labels: Any,
    *,
    seen: Any,
    pairs: Any = None,
    attrs: Any = None,
    objs: Any = None,
    world: str = "open",
    top_k: int | Sequence[int] = 1,
    val: tuple[Any, Any] | None = None,
    intervals: bool = False,
    cosines: bool = False,
) -> Measured:
    """Return the metrics of the task `czsl` for some images' scores. A higher score is better.

    Args:
        scores: An array or a tensor with a row for each image and a column for each of `pairs`; or a dict from each
            pair to its column; or any iterable of such batches, in the order of `labels`. With no `pairs`, each is a
            tuple of the attributes' and the objects' scores, and a pair gets the sum of its two.
        labels: Each image's attribute and object, or else the number of its column in `pairs`.
        seen: The attribute and object of each pair that has a training image.
        pairs: The attribute and object of each column. For a dict of scores, the default is its keys.
        attrs: The attributes in the order of their ids, which `labels`, `seen` and `pairs` may then hold in place of
            names. With no `pairs`, that is also the order of the columns.
        objs: The same for the objects.
        world: `open`, in which all combinations compete; or `closed`, for the seen pairs and those of `labels`.
        top_k: The numbers of guesses for which to give metrics such as `hm_field@3`.
        val: The scores and the labels of validation images, on which the bias of `hm_val` is chosen.
        intervals: Whether to work out the 95% intervals too.
        cosines: Whether the scores are cosines, for which `hm` and `auc` take the paper's softmax.

    Raises:
        InputError: If a score is missing or NaN, or the arguments do not fit together.
    """
    if world not in WORLDS:
        raise InputError(f"unknown world {world!r}. {suggest(str(world), WORLDS)}")
    if pairs is None and isinstance(scores, Mapping):
        pairs = list(scores)
    if (pairs is None and attrs is None) or (attrs is None) != (objs is None):
        raise InputError("say what the columns of the scores stand for: give `pairs`, or else `attrs` and `objs`.")
    if not all(isinstance(k, int) and k >= 1 for k in np.ravel(top_k).tolist()):
        raise InputError(f"`top_k` must be whole numbers from 1, not {top_k!r}.")
    for name, given in {"pairs": pairs, "attrs": attrs, "objs": objs, "labels": labels}.items():
        if isinstance(given, Set | Mapping):
            raise InputError(f"`{name}` must be a list or an array in the scores' order, not a {type(given).__name__}.")
    if val is not None and not (isinstance(val, tuple | list) and len(val) == 2):
        raise InputError("`val` must be a tuple of the validation images' scores and their labels.")

    keys = None if pairs is None else _pair_rows(pairs, "pairs")
    has_ids = attrs is not None
    concepts = [_array(each).astype(str) for each in ((attrs, objs) if has_ids or keys is None else keys.T)]
    names: dict[PromptKind, NDArray[Any]] = {"attr": concepts[0], "obj": concepts[1]}
    if keys is not None:
        names = {"pair": _names(keys, "pairs", concepts, has_ids)}
    seen_pairs = _names(_pair_rows(seen, "seen"), "seen", concepts, has_ids)
    # These pairs bring every concept into the vocabulary, whether or not an image shows it.
    listed = np.column_stack([np.resize(each, max(map(len, concepts))) for each in concepts]).tolist()
    evaluation = Evaluation("czsl", GIVEN, world, tuple(sorted(set(np.ravel(top_k).tolist()) - {1})))

    def scored(scores: Any, labels: Any, split: Split, where: str) -> Scored[Any]:
        true = _array(labels)
        if "pair" in names and true.ndim == 1 and true.dtype.kind in "iu":
            true = _look_up(true, names["pair"], "labels")
        true = _names(_pair_rows(true, "labels"), "labels", concepts, has_ids)
        splits: list[Split | None] = [split] * len(true)
        splits += ["train"] * len(seen_pairs)
        image_attrs, image_objs = np.vstack([true, seen_pairs]).T.tolist()
        known = Labels.from_names(image_attrs, image_objs, splits, listed)
        given = GivenScores(known, ScoreColumns(known, names, where), lambda row: f"row {row}", cosines=cosines)
        return given.scored(_blocks(scores, keys, len(true), where), [(evaluation, split)])[0]

    # Only the split `test` is resampled for intervals.
    tested = scored(scores, labels, "test" if intervals else "val", "scores")
    result = replace(tested, validation=[scored(*val, "val", "val")] if val else ()).measure()
    measured = Measured(result.metrics)
    measured.intervals = result.intervals
    return measured


def _blocks(scores: Any, pairs: NDArray[Any] | None, count: int, where: str) -> Iterator[Block]:
    """Yield each batch of scores with its rows, and raise an `InputError` unless there are `count` in all."""
    kinds: list[PromptKind] = ["attr", "obj"] if pairs is None else ["pair"]
    depth, part = 0, scores  # a whole matrix is two deep, and each of a tuple and a list of batches adds one
    while isinstance(part, list | tuple) and part:
        depth, part = depth + 1, part[0]
    depth += 2 if isinstance(part, Mapping) else len(getattr(part, "shape", ()))
    is_stream = isinstance(part, Iterable) and not isinstance(part, Mapping) and not hasattr(part, "shape")
    if not is_stream and depth < 2:
        raise InputError(f"{where}: expected an array or a tensor with a row for each image, or batches of those.")
    start = 0
    for batch in scores if is_stream or depth > 1 + len(kinds) else [scores]:
        arrays = batch if pairs is None else [_stacked(batch, pairs, where) if isinstance(batch, Mapping) else batch]
        if len(arrays) != len(kinds):
            raise InputError(f"{where}: with no `pairs`, give a tuple of the attributes' and the objects' scores.")
        rows = np.arange(start, start + len(arrays[0]))
        start += len(rows)
        if start > count:
            raise InputError(f"{where}: there are more rows of scores than the {count:,} labels.")
        yield rows, dict(zip(kinds, arrays, strict=True))
    if start < count:
        raise InputError(f"{where}: there are {start:,} rows of scores for {count:,} labels.")


def _stacked(columns: Mapping[Any, Any], pairs: NDArray[Any], where: str) -> Tensor:
    """Return a dict from each pair to its column of scores as one matrix, in the order of `pairs`."""
    names = map(tuple, _pair_rows(list(columns), where).astype(str).tolist())
    by_name = dict(zip(names, columns.values(), strict=True))
    try:
        return as_scores([by_name[attr, obj] for attr, obj in pairs.astype(str).tolist()], where).T
    except KeyError as error:
        raise InputError(f"{where}: the dict has no column for {error}, which is one of `pairs`.") from None


def _names(rows: NDArray[Any], argument: str, concepts: Sequence[NDArray[Any]], has_ids: bool) -> NDArray[Any]:
    """Return the names of `(n, 2)` attributes and objects, each of which must be among the known `concepts`.

    With `has_ids`, a column of integers may be ids, which are places in `concepts`. Names can be integers too, so
    labels are refused if they make sense in both ways and the two differ.
    """
    columns = []
    for column, known, kind in zip(rows.T, concepts, ("attrs", "objs"), strict=True):
        names, is_integer = column.astype(str), column.dtype.kind in "iu"
        unknown = sorted(set(names.tolist()) - set(known.tolist()))
        could_be_ids = is_integer and has_ids
        if unknown and could_be_ids:
            names = _look_up(column, known, argument)
        elif unknown:
            advice = "For ids, give `attrs` and `objs` too." if is_integer else nearest(unknown[0], known.tolist())
            raise InputError(f"`{argument}` has {unknown[0]!r}, but no column of the scores does. {advice}".strip())
        elif could_be_ids and argument == "labels" and _means_other_names(column, known):
            raise InputError(
                f"the integers in `labels` could be names in `{kind}`, or places in it, and the two differ. Give the "
                "labels' names as text, such as with `.astype(str)`."
            )
        columns.append(names)
    return np.column_stack(columns)


def _means_other_names(numbers: NDArray[Any], known: NDArray[Any]) -> bool:
    """Return whether some integers are all places in `known`, and the names there are not those integers."""
    return 0 <= numbers.min() <= numbers.max() < len(known) and bool((known[numbers] != numbers.astype(str)).any())


def _look_up(ids: NDArray[Any], known: NDArray[Any], argument: str) -> NDArray[Any]:
    """Return the entries of `known` at some places. A negative place is refused."""
    if not len(ids) or ids.min() < 0 or ids.max() >= len(known):
        raise InputError(f"the ids in `{argument}` must be from 0 to {len(known) - 1:,}.")
    return known[ids]


def _pair_rows(given: Any, argument: str) -> NDArray[Any]:
    """Return pairs as an `(n, 2)` array. They may also be given as all the attributes, and then all the objects."""
    array = _array(given)
    if array.ndim != 2 or 2 not in array.shape or not array.size:
        raise InputError(f"`{argument}` must have an attribute and an object in each row, but has shape {array.shape}.")
    return array if array.shape[1] == 2 else array.T


def _array(given: Any) -> NDArray[Any]:
    """Return a tensor, an array, a frame or any collection of those as an array."""
    try:
        if hasattr(given, "shape"):
            return given.numpy(force=True) if isinstance(given, Tensor) else np.asarray(given)
        return np.asarray([each.tolist() if isinstance(each, Tensor) else each for each in given])
    except (TypeError, ValueError) as error:
        raise InputError(f"names and labels must be lists or arrays with rows of one length ({error}).") from None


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
