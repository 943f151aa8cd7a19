"""Arranges scores as the paper's tables do, with models as rows and methods as columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from orchestrator.planning.wording import cell_words, shown_settings, telling_apart
from orchestrator.runs.scores import Score, grouped
from tasks.study.axes import AXES
from tasks.study.settings import has_given_scores, is_zero_shot


@dataclass(frozen=True)
class Row:
    """The scores of one model with one choice of settings, by method. In the task `analysis`, the only key is None."""

    settings: Mapping[str, Any]
    scores: Mapping[str | None, Score]

    def labels(self, axes: Sequence[str]) -> list[str]:
        """Return the model's name, followed by a phrase for the row's value of each of `axes`."""
        words, is_fitted = [self.settings["model"]], not has_given_scores(self.settings)
        for name in axes:
            value, no_limit = self.settings[name], AXES[name].no_limit
            words.append(
                f"{no_limit} {name}" if value is None and no_limit and is_fitted else cell_words(self.settings, name)
            )
        return words


@dataclass(frozen=True)
class Grid:
    """The rows of scores for one task, dataset and world."""

    name: str
    task: str
    dataset: str
    world: str | None
    rows: Sequence[Row]

    @classmethod
    def of(cls, name: str, scores: Iterable[Score]) -> list[Self]:
        """Arrange scores into one grid for each combination of task, dataset and world."""
        return [
            cls(name, task, dataset, world, _rows(members))
            for (task, dataset, world), members in grouped(scores, ("task", "dataset", "world")).items()
        ]

    @property
    def title(self) -> str:
        return f"{self.name} on {self.dataset}"

    @property
    def scores(self) -> list[Score]:
        return list(dict.fromkeys(score for row in self.rows for score in row.scores.values()))

    @property
    def methods(self) -> list[str | None]:
        return list(dict.fromkeys(method for row in self.rows for method in row.scores))

    def axes(self) -> list[str]:
        """Return the names of the axes that tell the rows apart."""
        return telling_apart(self._own_settings())

    def _own_settings(self) -> list[Mapping[str, Any]]:
        """Return the rows' settings. Given scores have none, and count only if all rows are such."""
        return [row.settings for row in self.rows if not has_given_scores(row.settings)] or [self.rows[0].settings]

    def about(self) -> str:
        """Return a subtitle that names the world (or else the task) and the settings that all rows share."""
        first, *others = self._own_settings()
        shared = [name for name in AXES if all(settings[name] == first[name] for settings in others)]
        words = filter(None, (cell_words(first, name) for name in shared))
        return ", ".join([f"{self.world} world" if self.world else self.task, *words])


def grids(scores: Iterable[Score]) -> list[Grid]:
    """Arrange scores into grids, separately for each experiment."""
    return [grid for (name,), members in grouped(scores, ("experiment",)).items() for grid in Grid.of(name, members)]


def _rows(scores: Sequence[Score]) -> list[Row]:
    """Arrange scores into one row per cell, grouped by model.

    Zero-shot scores are repeated in every fitted row with the same model, geometry, whitening and feasibility, whatever
    its weighting. They get a row of their own only if there is no such row.
    """

    def shared_key(row: Row) -> tuple[Any, ...]:
        return tuple(row.settings[name] for name in ("model", "geometry", "whitening", "feasibility"))

    models = list(dict.fromkeys(score["model"] for score in scores))
    cells = sorted(grouped(scores, ("cell",)).values(), key=lambda cell: models.index(cell[0]["model"]))
    rows = _merged(Row(shown_settings(cell[0].about), {score["method"]: score for score in cell}) for cell in cells)
    zero_shot = {shared_key(row): row.scores for row in rows if is_zero_shot(row.settings)}
    fitted = {shared_key(row) for row in rows if not is_zero_shot(row.settings)}
    return [
        Row(row.settings, {**zero_shot.get(shared_key(row), {}), **row.scores})
        for row in rows
        if not is_zero_shot(row.settings) or shared_key(row) not in fitted
    ]


def _merged(rows: Iterable[Row]) -> list[Row]:
    """Merge rows that have the same settings and different methods. A method that reads prompts has its own cell."""
    merged: dict[tuple[Any, ...], Row] = {}
    for row in rows:
        key = tuple(row.settings[name] for name in ("model", *AXES))
        if key in merged and merged[key].scores.keys().isdisjoint(row.scores):
            merged[key] = Row(merged[key].settings, {**merged[key].scores, **row.scores})
        else:
            merged[(*key, row.settings["cell"]) if key in merged else key] = row
    return list(merged.values())
