"""A run's numbers in the paper's arrangement: models down, methods across."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.runs.folder import AXES, Run
from orchestrator.terminal.settings import marking_tuned
from tasks.metrics import Metrics

_NUMBERS = ("temperature", "shrinkage", "strength")
_LOWER_IS_BETTER = ("gap",)

# A method's metrics, or the reason why it has none: `failed` or `pending`.
Outcome = Metrics | str


@dataclass(frozen=True)
class Row:
    """One model under one choice of settings. In `analysis`, the only method is None."""

    settings: Mapping[str, Any]
    outcomes: dict[str | None, Outcome] = field(default_factory=dict)

    def value(self, method: str | None, metric: str) -> float | None:
        outcome = self.outcomes.get(method)
        return outcome.get(metric) if isinstance(outcome, dict) else None


@dataclass(frozen=True)
class Grid:
    """One experiment on one dataset, in one world."""

    experiment: str
    task: str
    dataset: str
    world: str | None
    rows: Sequence[Row]

    @property
    def methods(self) -> list[str | None]:
        return list(dict.fromkeys(method for row in self.rows for method in row.outcomes))

    @property
    def metrics(self) -> list[str]:
        """Those that any cell has."""
        outcomes = (outcome for row in self.rows for outcome in row.outcomes.values() if isinstance(outcome, dict))
        return list(dict.fromkeys(metric for outcome in outcomes for metric in outcome))

    def axes(self) -> list[str]:
        """The settings that tell the rows apart, leaving out a number that follows from the others."""
        axes = [axis for axis in AXES if len(self._values([axis])) > 1]
        count = len(self._values(["model", *axes]))
        return axes + [number for number in _NUMBERS if len(self._values(["model", *axes, number])) > count]

    def constants(self) -> dict[str, Any]:
        """The settings that all rows share."""
        values = {axis: self._values([axis]) for axis in (*AXES, *_NUMBERS)}
        return {axis: next(iter(found))[0] for axis, found in values.items() if len(found) == 1}

    def best(self, metric: str, rows: Sequence[Row] | None = None) -> float | None:
        """The best value of `rows`, or of all, to the two decimals that are shown; None if it has no rival."""
        values = [row.value(method, metric) for row in rows or self.rows for method in row.outcomes]
        shown = [round(value, 2) for value in values if value is not None]
        return (min if metric in _LOWER_IS_BETTER else max)(shown) if len(shown) > 1 else None

    def _values(self, axes: Sequence[str]) -> set[tuple[Any, ...]]:
        return {tuple(row.settings[axis] for axis in axes) for row in self.rows}


def grids(run: Run) -> Iterator[Grid]:
    """The grids of a run, in the sweep file's order."""
    values: dict[tuple[Any, ...], Metrics] = {}
    for *place, metric, value in run.metrics.select("experiment", "cell", "world", "method", "metric", "value").rows():
        values.setdefault(tuple(place), {})[metric] = value
    groups: dict[tuple[str, str, str, str | None], list[Row]] = {}
    for cell in run.record["cells"]:
        absent = "failed" if cell["status"] == "failed" else "pending"
        for world in cell["worlds"] or [None]:
            places = {method: (cell["experiment"], cell["cell"], world, method) for method in cell["methods"] or [None]}
            row = Row(marking_tuned(cell), {method: values.get(place, absent) for method, place in places.items()})
            groups.setdefault((cell["experiment"], cell["task"], cell["dataset"], world), []).append(row)
    for key, rows in groups.items():
        yield Grid(*key, _with_zero_shot(rows))


def _with_zero_shot(rows: Sequence[Row]) -> list[Row]:
    """Show zero-shot results beside the fitted ones of the same points, whatever their weights."""

    def points(row: Row) -> tuple[Any, ...]:
        return row.settings["model"], row.settings["geometry"], row.settings["whitening"]

    zero_shot = {points(row): row.outcomes for row in rows if row.settings["weighting"] is None}
    fitted = {points(row) for row in rows if row.settings["weighting"] is not None}
    return [
        Row(row.settings, zero_shot.get(points(row), {}) | row.outcomes)
        for row in rows
        if row.settings["weighting"] is not None or points(row) not in fitted
    ]
