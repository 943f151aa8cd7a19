"""Walking an experiment's grid: every combination of the values that it lists, for the axes that apply."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tasks.study.axes import AXES
from tasks.study.axis import Asked, Axis, Choice, Tuned, Values
from tasks.study.geometries import GEOMETRIES, NATIVE
from tasks.study.settings import Evaluation


def fit_combinations(asked: Asked, evaluations: Sequence[Evaluation]) -> Iterator[tuple[Values, list[Evaluation]]]:
    """Yield each combination of the axes that all evaluations of a fitted cell share, with those evaluations.

    If no weighting is asked for, each evaluation has its method's usual one.
    """
    shared = sorted((axis for axis in AXES.values() if not axis.per_evaluation), key=lambda axis: not axis.implies)
    by_weightings: dict[tuple[str, ...], list[Evaluation]] = {}
    for evaluation in evaluations:
        usual = (evaluation.method_entry.usual_weighting,)
        by_weightings.setdefault(usual if asked["weighting"] is None else asked["weighting"], []).append(evaluation)
    for weightings, members in by_weightings.items():
        for values in _combinations(shared, {**asked, "weighting": weightings}, {}):
            yield values, members


def evaluation_combinations(asked: Asked, cell: Values, evaluation: Evaluation) -> Iterator[Values]:
    """Yield a cell's values with each combination of the axes that depend on the method or the world."""
    axes = [axis for axis in AXES.values() if axis.per_evaluation]
    for values in _combinations(axes, asked, {**cell, "method": evaluation.method, "world": evaluation.world}):
        yield {name: value for name, value in values.items() if name in AXES}


def count_fits(
    asked: Asked,
    evaluations: Sequence[Evaluation],
    by_method: Mapping[str | None, Asked] = {},
    trials: int | None = None,
) -> int:
    """Return about how many cells and trials a grid has for one model on one dataset, without walking all of it.

    `by_method` has the further settings that a method varies. A search has so many `trials`, whatever it tunes.
    """
    sample, sizes = _sample(asked, counts_trials=not trials)

    def size(cell: Values) -> int:
        return math.prod(sizes[name].get(value, 1) for name, value in cell.items() if value is not None)

    def variants(method: str | None) -> int:
        listed = by_method.get(method, {}).values()
        return math.prod(sum(_size(value, counts_trials=not trials) for value in values or ()) for values in listed)

    return (trials or 1) * sum(
        max(variants(each.method) * sum(map(size, evaluation_combinations(sample, cell, each))) for each in members)
        for cell, members in fit_combinations(sample, evaluations)
    )


def used_axes(asked: Asked, evaluations: Sequence[Evaluation]) -> set[str]:
    """Return the names of the axes that have an effect on at least one cell of a grid."""
    sample, _ = _sample(asked)
    return {
        name
        for cell, members in fit_combinations(sample, evaluations)
        for evaluation in members
        for values in evaluation_combinations(sample, cell, evaluation)
        for name, value in values.items()
        if AXES[name].is_used(value)
    }


def _combinations(axes: Sequence[Axis], asked: Asked, cell: Values) -> Iterator[Values]:
    if not axes:
        yield cell
        return
    axis, *rest = axes
    for value in _values_of(axis, asked, cell):
        yield from _combinations(rest, asked, {**cell, axis.name: value, **axis.implies.get(value, {})})


def _values_of(axis: Axis, asked: Asked, cell: Values) -> Sequence[Any]:
    if axis.name in cell:  # another axis implies it
        return [cell[axis.name]]
    if not axis.applies(cell):
        return [axis.neutral]
    if (listed := asked[axis.name]) is None:
        return [axis.usual(cell)]
    return [None if value == axis.off else value for value in listed]


def _size(value: Any, *, counts_trials: bool) -> int:
    return len(value.tune) if counts_trials and isinstance(value, Tuned) else 1


def _sample(asked: Asked, *, counts_trials: bool = True) -> tuple[Asked, dict[str, Counter[Any]]]:
    """Return a small grid of the same shape, and how many values and trials each of its values stands for.

    Which axes apply never depends on which number, or which plug-in, a cell has. So one of those stands for all.
    """
    sizes: dict[str, Counter[Any]] = {name: Counter() for name in asked}
    for name, listed in asked.items():
        domain, stand_ins = AXES[name].values, dict[Any, Any]()
        names = domain.names if isinstance(domain, Choice) else ()
        for value in listed or ():
            group = value if value is None or value in names else "any other"
            stand_in = stand_ins.setdefault(group, next(iter(GEOMETRIES)) if value == NATIVE else value)
            sizes[name][stand_in] += _size(value, counts_trials=counts_trials)
    return {name: None if listed is None else tuple(sizes[name]) for name, listed in asked.items()}, sizes
