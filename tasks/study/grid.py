"""Walking an experiment's grid: every combination of the values that it lists, for the axes that apply."""

from collections.abc import Iterator, Sequence
from typing import Any

from tasks.study.axes import AXES
from tasks.study.axis import Asked, Axis, Values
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
