"""The metrics of a user's own scores in one call, with no sweep file and no Ray."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tasks.datasets.labels import Labels, PromptKind, Split
from tasks.errors import InputError, suggest
from tasks.metrics.observations import Scored
from tasks.model.given_scores import Block, GivenScores
from tasks.model.score_columns import ScoreColumns
from tasks.study.methods import GIVEN
from tasks.study.settings import Evaluation
from tasks.study.tasks import WORLDS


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
        scores: An array or a tensor with a row for each image and a column for each of `pairs`; or any iterable of such
            batches, in the order of `labels`. With `attrs` and `objs`, each is a tuple of the two kinds' scores.
        labels: Each image's attribute and object, or else the number of its column in `pairs`, or of those in
            `attrs` and `objs`.
        seen: The attribute and object of each pair that has a training image.
        pairs: The attribute and object of each column.
        attrs: In place of `pairs`, the attribute of each column of the first scores. A pair gets the sum of its two.
        objs: The object of each column of the second scores.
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
    if (pairs is None) == (attrs is None) or (attrs is None) != (objs is None):
        raise InputError("say what the columns of the scores stand for: give `pairs`, or else `attrs` and `objs`.")
    if not all(isinstance(k, int) and k >= 1 for k in np.ravel(top_k).tolist()):
        raise InputError(f"`top_k` must be whole numbers from 1, not {top_k!r}.")
    for name, given in {"pairs": pairs, "attrs": attrs, "objs": objs, "labels": labels}.items():
        if isinstance(given, Set | Mapping):
            raise InputError(f"`{name}` must be a list or an array in the scores' order, not a {type(given).__name__}.")
    if val is not None and not (isinstance(val, tuple | list) and len(val) == 2):
        raise InputError("`val` must be a tuple of the validation images' scores and their labels.")
    names: dict[PromptKind, NDArray[Any]] = (
        {"pair": _pairs(pairs, "pairs")} if attrs is None else {"attr": _array(attrs, str), "obj": _array(objs, str)}
    )
    evaluation = Evaluation("czsl", GIVEN, world, tuple(sorted(set(np.ravel(top_k).tolist()) - {1})))
    seen_pairs = _pairs(seen, "seen")

    def scored(scores: Any, labels: Any, split: Split, where: str) -> Scored[Any]:
        true = _true_pairs(labels, names)
        all_attrs, all_objs = np.vstack([true, seen_pairs]).T.tolist()
        splits: list[Split | None] = [split] * len(true)
        splits += ["train"] * len(seen_pairs)
        if attrs is None:
            listed = names["pair"].tolist()
        else:  # these pairs bring every concept into the vocabulary
            listed = [*product(names["attr"], all_objs[:1]), *product(all_attrs[:1], names["obj"])]
        known = Labels.from_names(all_attrs, all_objs, splits, listed)
        given = GivenScores(known, ScoreColumns(known, names, where), lambda row: f"row {row}", cosines=cosines)
        return given.scored(_blocks(scores, list(names), len(true), where), [(evaluation, split)])[0]

    # Only the split `test` is resampled for intervals.
    tested = scored(scores, labels, "test" if intervals else "val", "scores")
    result = replace(tested, validation=[scored(*val, "val", "val")] if val else ()).measure()
    measured = Measured(result.metrics)
    measured.intervals = result.intervals
    return measured


def _blocks(scores: Any, kinds: Sequence[PromptKind], count: int, where: str) -> Iterator[Block]:
    """Yield each batch of scores with its rows, and raise an `InputError` unless there are `count` in all."""
    depth, part = 0, scores  # a whole matrix is two deep, and each of a tuple and a list of batches adds one
    while isinstance(part, list | tuple) and part:
        depth, part = depth + 1, part[0]
    depth += len(getattr(part, "shape", ()))
    is_stream = isinstance(part, Iterable) and not hasattr(part, "shape")
    if not is_stream and depth < 2:
        raise InputError(f"{where}: expected an array or a tensor with a row for each image, or batches of those.")
    is_whole = not is_stream and depth <= 1 + len(kinds)
    start = 0
    batches: Iterable[Any] = [scores] if is_whole else scores
    for batch in batches:
        if len(arrays := [batch] if len(kinds) == 1 else batch) != len(kinds):
            raise InputError(
                f"{where}: with `attrs` and `objs`, give a tuple of the attributes' and the objects' scores."
            )
        rows = np.arange(start, start := start + len(arrays[0]))
        if start > count:
            raise InputError(f"{where}: there are more rows of scores than the {count:,} labels.")
        yield rows, dict(zip(kinds, arrays, strict=True))
    if start < count:
        raise InputError(f"{where}: there are {start:,} rows of scores for {count:,} labels.")


def _true_pairs(labels: Any, names: Mapping[PromptKind, NDArray[Any]]) -> NDArray[Any]:
    """Return each image's `(n, 2)` names, given those or the numbers of its columns."""
    if (given := _array(labels)).dtype.kind not in "iu" or given.shape[1:] != (() if "pair" in names else (2,)):
        return _pairs(given, "labels")
    parts = list(zip(given.reshape(len(given), len(names)).T, names.values(), strict=True))
    for numbers, known in parts:
        if not len(numbers) or numbers.min() < 0 or numbers.max() >= len(known):
            raise InputError(f"`labels` that are numbers must count the columns, from 0 to {len(known) - 1:,}.")
    return np.column_stack([known[numbers] for numbers, known in parts])


def _pairs(given: Any, name: str) -> NDArray[Any]:
    if (array := _array(given, str)).ndim != 2 or array.shape[1] != 2 or not len(array):
        raise InputError(f"`{name}` must have an attribute and an object in each row, but has shape {array.shape}.")
    return array


def _array(given: Any, dtype: type | None = None) -> NDArray[Any]:
    """Return a tensor, an array, a frame or any collection as an array."""
    try:
        return np.asarray(
            given.cpu() if hasattr(given, "cpu") else given if hasattr(given, "shape") else list(given), dtype
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"names and labels must be lists or arrays with rows of one length ({error}).") from None
