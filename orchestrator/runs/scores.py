"""A run as a list of scores, and the difference between two."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from orchestrator.runs.folder import KEY, NUMBERS, Run
from tasks.metrics.bootstrap import Floats, interval
from tasks.metrics.outcomes import DRAWS_PREFIX
from tasks.study.axes import REPEATS
from tasks.study.tasks import TASKS, TaskEntry

LOWER_IS_BETTER = {metric for task in TASKS.values() for metric in task.lower_is_better}
ROWS = ("experiment", "cell", "world", "method")  # what tells a score's rows in the run's tables

_BY_SEED = (*REPEATS, "cell", "status", "seconds")


class Estimate(NamedTuple):
    """A number, and its 95% interval if it has one."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def sign(self) -> int:
        """1 if the interval lies above 0, -1 if below, and otherwise 0."""
        return 0 if self.low is None or self.high is None else (self.low > 0) - (self.high < 0)


@dataclass(eq=False)
class Score:
    """What one experiment asks of one method, in one cell and world.

    Attributes:
        run: Whose it is.
        about: The cell as the record describes it, with the `method` and the `world`.
        metrics: Empty if it has no result; None for what is undefined.
        used: The settings' numbers, with those that were chosen on validation data.
        outcomes: The name of its file of outcomes.
        seeds: The few-shot scores whose mean it is, if any.
        spread: Each metric's standard deviation over those.
    """

    run: Run
    about: Mapping[str, Any]
    metrics: dict[str, Estimate | None] = field(default_factory=dict)
    used: dict[str, float] = field(default_factory=dict)
    outcomes: str | None = None
    seeds: Sequence["Score"] = ()
    spread: dict[str, float] = field(default_factory=dict)
    _draws: dict[str, Floats | None] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.about[name]

    @property
    def task(self) -> TaskEntry:
        """Its task's entry in the table of tasks."""
        return TASKS[self["task"]]

    @property
    def is_statistic(self) -> bool:
        """Whether its metrics describe the embeddings, rather than being accuracies in percent."""
        return not self.task.predicts

    @property
    def state(self) -> str:
        """`done`, `failed` or `pending`."""
        return "done" if self.metrics else "failed" if self["status"] == "failed" else "pending"

    @property
    def headline(self) -> str | None:
        """The metric by which it is ranked."""
        return next((metric for metric in self.task.headlines if self.metrics.get(metric)), None)

    @property
    def chosen(self) -> dict[str, float]:
        """The numbers that the sweep file left to validation data."""
        return {name: value for name, value in self.used.items() if self.about.get(name) is None}

    @property
    def identity(self) -> tuple[Any, ...]:
        """What it has in common with the same score of another experiment."""
        return self.key(KEY)

    @property
    def spec(self) -> Mapping[str, Any]:
        """Its model's entry in the sweep."""
        return self.run.record["sweep"]["models"][self["model"]]

    @property
    def data(self) -> Mapping[str, Any]:
        """What the record says of its dataset."""
        return self.run.data(self["model"], self["dataset"])

    def key(self, names: Iterable[str]) -> tuple[Any, ...]:
        """Some of what it is about."""
        return tuple(str(value) if isinstance(value := self.about[name], dict | list) else value for name in names)

    def draws(self, metric: str) -> Floats | None:
        """A metric's bootstrap draws, if the run's folder has them."""
        if metric not in self._draws and self.seeds:
            parts = [draws for seed in self.seeds if (draws := seed.draws(metric)) is not None]
            self._draws[metric] = np.mean(parts, axis=0) if len(parts) == len(self.seeds) else None
        elif metric not in self._draws:
            found = self.run.outcome(self.outcomes, DRAWS_PREFIX + metric)
            self._draws[metric] = None if found is None else found.astype(np.float64)
        return self._draws[metric]

    def minus(self, other: "Score", metric: str) -> Estimate | None:
        """The difference, with a paired interval if both are of the same test images."""
        if not (ours := self.metrics.get(metric)) or not (theirs := other.metrics.get(metric)):
            return None
        images = {score.data.get("test_images") for score in (self, other)}
        first, second, value = self.draws(metric), other.draws(metric), ours.value - theirs.value
        if len(images) > 1 or first is None or second is None:
            return Estimate(value)
        return Estimate(value, *interval(value, first - second) or ())


def scores_of(run: Run) -> list[Score]:
    """Every score of a run's plan, in the sweep file's order."""
    scores = {
        (cell["experiment"], cell["cell"], world, method): Score(run, cell | {"method": method, "world": world})
        for cell in run.record["cells"]
        for world in cell["worlds"] or [None]
        for method in cell["methods"] or [None]
    }
    for row in run.metrics.iter_rows(named=True):
        if score := scores.get(tuple(row[name] for name in ROWS)):
            score.metrics[row["metric"]] = (
                None if row["value"] is None else Estimate(row["value"], row["low"], row["high"])
            )
            score.used = {name: row[name] for name in NUMBERS if row[name] is not None}
    for *place, file in run.table("outcomes").select(*ROWS, "file").rows():
        if score := scores.get(tuple(place)):
            score.outcomes = file
    groups = (
        grouped(scores.values(), [name for name in next(iter(scores.values())).about if name not in _BY_SEED])
        if scores
        else {}
    )
    return [_averaged(group) if len(group) > 1 else group[0] for group in groups.values()]


def _averaged(seeds: Sequence[Score]) -> Score:
    """The mean over seeds, once each has a result. Its draws are the means of theirs."""
    first, status = seeds[0], "failed" if any(score.state == "failed" for score in seeds) else "pending"
    about = {**first.about, **dict.fromkeys(REPEATS), "cell": f"{first['cell']}+{len(seeds) - 1}", "status": status}
    mean = Score(first.run, about, seeds=seeds)
    # Seeds that were computed under different `top_k` have only some metrics in common.
    for metric in (name for name in first.metrics if all(name in score.metrics for score in seeds)):
        mean.metrics[metric] = None
        if len(values := [found.value for score in seeds if (found := score.metrics[metric])]) == len(seeds):
            value, draws = float(np.mean(values)), mean.draws(metric)
            mean.metrics[metric] = Estimate(value, *(draws is not None and interval(value, draws)) or ())
            mean.spread[metric] = float(np.std(values, ddof=1))
    return mean


def grouped(scores: Iterable[Score], names: Sequence[str]) -> dict[tuple[Any, ...], list[Score]]:
    """The scores with each key."""
    groups: dict[tuple[Any, ...], list[Score]] = {}
    for score in scores:
        groups.setdefault(score.key(names), []).append(score)
    return groups


def distinct(scores: Iterable[Score]) -> list[Score]:
    """Once each, though several experiments ask for it."""
    return [max(same, key=lambda score: len(score.metrics)) for same in grouped(scores, KEY).values()]


def metrics_of(scores: Iterable[Score]) -> list[str]:
    """Those that any of them has."""
    return list(dict.fromkeys(metric for score in scores for metric in score.metrics))


def ranked(scores: Iterable[Score], metric: str) -> list[Score]:
    """Those that have the metric, best first."""
    values = {score: found.value for score in scores if (found := score.metrics.get(metric))}
    return sorted(values, key=values.__getitem__, reverse=metric not in LOWER_IS_BETTER)


def leaders(scores: Iterable[Score], names: Sequence[str]) -> dict[tuple[Any, ...], list[Score]]:
    """For each key, the scores in the order of their headline metric."""
    groups = grouped((score for score in distinct(scores) if score.headline), names)
    return {key: ranked(group, str(group[0].headline)) for key, group in groups.items()}
