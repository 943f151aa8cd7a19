"""Scores in the paper's arrangement: models down, methods across."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from orchestrator.planning.wording import setting_words, shown_settings, telling_apart
from orchestrator.runs.scores import Score, grouped
from tasks.study.axes import AXES
from tasks.study.settings import is_zero_shot


@dataclass(frozen=True)
class Row:
    """One model under one choice of settings. In `analysis`, the only method is None."""

    settings: Mapping[str, Any]
    scores: Mapping[str | None, Score]

    def labels(self, axes: Sequence[str]) -> list[str]:
        """The model, and the words of some settings."""
        words = [self.settings["model"]]
        for name in axes:
            value, no_limit = self.settings[name], AXES[name].no_limit
            words.append(f"{no_limit} {name}" if value is None and no_limit else setting_words(name, value))
        return words


@dataclass(frozen=True)
class Grid:
    """Scores of one task, on one dataset and in one world."""

    name: str
    task: str
    dataset: str
    world: str | None
    rows: Sequence[Row]

    @classmethod
    def of(cls, name: str, scores: Iterable[Score]) -> list[Self]:
        """Arrange scores, in as many grids as that takes."""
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
        """The settings that tell the rows apart."""
        return telling_apart([row.settings for row in self.rows])

    def about(self) -> str:
        """The world, and the settings that all rows share."""
        first = self.rows[0].settings
        shared = [name for name in AXES if all(row.settings[name] == first[name] for row in self.rows)]
        words = filter(None, (setting_words(name, first[name]) for name in shared))
        return ", ".join([f"{self.world} world" if self.world else self.task, *words])


def grids(scores: Iterable[Score]) -> list[Grid]:
    """Those of each experiment."""
    return [grid for (name,), members in grouped(scores, ("experiment",)).items() for grid in Grid.of(name, members)]


def _rows(scores: Sequence[Score]) -> list[Row]:
    """Zero-shot scores stand beside the fitted ones of the same points, whatever their weights."""

    def points(row: Row) -> tuple[Any, ...]:
        return tuple(row.settings[name] for name in ("model", "geometry", "whitening", "feasibility"))

    models = list(dict.fromkeys(score["model"] for score in scores))
    cells = sorted(grouped(scores, ("cell",)).values(), key=lambda cell: models.index(cell[0]["model"]))
    rows = [Row(shown_settings(cell[0].about), {score["method"]: score for score in cell}) for cell in cells]
    zero_shot = {points(row): row.scores for row in rows if is_zero_shot(row.settings)}
    fitted = {points(row) for row in rows if not is_zero_shot(row.settings)}
    return [
        Row(row.settings, {**zero_shot.get(points(row), {}), **row.scores})
        for row in rows
        if not is_zero_shot(row.settings) or points(row) not in fitted
    ]
