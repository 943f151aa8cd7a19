"""Reads a run as a list of scores, and groups, ranks and subtracts them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from orchestrator.planning.selection import Selection
from orchestrator.runs.files import KEY, NUMBERS
from orchestrator.runs.folder import Run
from orchestrator.runs.group_labels import GROUP_LABELS, group_labels
from orchestrator.runs.record import SplitRecord
from tasks.errors import InputError, suggest
from tasks.metrics.bootstrap import LEAST_DRAWN_PAIRS, Floats, interval
from tasks.metrics.outcomes import DRAWS_PREFIX
from tasks.metrics.repeated_splits import interval_over_splits
from tasks.study.axes import REPEATS
from tasks.study.methods import OPTION
from tasks.study.tasks import TASKS, TaskEntry

LOWER_IS_BETTER = {metric for task in TASKS.values() for metric in task.lower_is_better}
ROWS = ("experiment", "cell", "world", "method")  # the columns that identify a score's rows in the run's tables

_BY_SEED = (*REPEATS, "cell", "status", "seconds")  # the keys in which the seeds of one setting may differ


class Estimate(NamedTuple):
    """A number, and its 95% interval if it has one."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def sign(self) -> int:
        """1 if the interval lies above 0, -1 if it lies below 0, and 0 if it contains 0 or is missing."""
        if self.low is None or self.high is None:
            return 0
        if self.low > 0:
            return 1
        return -1 if self.high < 0 else 0


@dataclass(eq=False)
class Score:
    """The metrics of one method in one cell and world, as one experiment asked for them.

    Attributes:
        run: The run that the score belongs to.
        about: The cell's description from `run.json`, plus `method`, `world`, `run` and `group_labels`.
            `score[name]` reads from it.
        metrics: The estimate of each metric, or None for an undefined metric. Empty if there is no result.
        used: The numeric settings that were used, including any that were chosen on validation data.
        outcomes: The name of the file that holds the per-image outcomes and the bootstrap draws.
        seeds: If this score is a mean over few-shot seeds or over splits, every score that went into it.
        splits: If it is a mean over repeated splits, each split's score by its seed.
        spread: Each metric's standard deviation over `splits`, or else over `seeds`.
    """

    run: Run
    about: Mapping[str, Any]
    metrics: dict[str, Estimate | None] = field(default_factory=dict)
    used: dict[str, float] = field(default_factory=dict)
    outcomes: str | None = None
    seeds: Sequence["Score"] = ()
    splits: Mapping[int, "Score"] = field(default_factory=dict)
    spread: dict[str, float] = field(default_factory=dict)
    _draws: dict[str, Floats | None] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.about[name]

    @property
    def task(self) -> TaskEntry:
        """The entry of the score's task in the table of tasks."""
        return TASKS[self["task"]]

    @property
    def is_statistic(self) -> bool:
        """Whether the metrics describe the embeddings, rather than being accuracies in percent."""
        return not self.task.predicts

    @property
    def state(self) -> str:
        """The state of the result: `done`, `failed` or `pending`."""
        return "done" if self.metrics else "failed" if self["status"] == "failed" else "pending"

    @property
    def headline(self) -> str | None:
        """The name of the metric by which the score is ranked, or None if it has no such metric."""
        return next((metric for metric in self.task.headlines if self.metrics.get(metric)), None)

    @property
    def chosen(self) -> dict[str, float]:
        """The numeric settings that were chosen on validation data, rather than given in the sweep file."""
        return {name: value for name, value in self.used.items() if self.about.get(name) is None}

    @property
    def identity(self) -> tuple[Any, ...]:
        """The cell, task, method and world. These identify a result, whichever experiment asked for it."""
        return self.key(KEY)

    @property
    def spec(self) -> Mapping[str, Any]:
        """The model's entry in the sweep file."""
        return self.run.record["sweep"]["models"][self["model"]]

    @property
    def data(self) -> SplitRecord:
        """The description of the score's dataset in `run.json`."""
        return self.run.data(self["model"], self["dataset"], self["split_seed"])

    @property
    def test_images(self) -> frozenset[str]:
        """The hash of the test images of each of the score's splits."""
        return frozenset(split.data["test_images"] for split in self.splits.values() or [self])

    @property
    def drawn_pairs(self) -> int:
        """How many unseen pairs were drawn at random for the score's one split. It is 0 for any other kind of split."""
        return self.data["drawn_pairs"] if len(self.test_images) == 1 else 0

    @property
    def has_too_few_pairs(self) -> bool:
        """Whether so few unseen pairs were drawn that no difference from another score can be told from luck."""
        return 0 < self.drawn_pairs < LEAST_DRAWN_PAIRS

    @property
    def test_ratio(self) -> float:
        """The mean ratio of test to training images in the score's splits."""
        counts = [split.data["images"] or {"test": 1, "train": 1} for split in self.splits.values() or [self]]
        return float(np.mean([images["test"] / images["train"] for images in counts]))

    def key(self, names: Iterable[str]) -> tuple[Any, ...]:
        """Return the named values of `about` as a hashable tuple."""
        return tuple(str(value) if isinstance(value := self.about[name], dict | list) else value for name in names)

    def draws(self, metric: str) -> Floats | None:
        """Return a metric's bootstrap draws, of shape (draws,), or None if the run's folder lacks them."""
        if metric not in self._draws and self.seeds:
            parts = [draws for seed in self.seeds if (draws := seed.draws(metric)) is not None]
            self._draws[metric] = np.mean(parts, axis=0) if len(parts) == len(self.seeds) else None
        elif metric not in self._draws:
            found = self.run.outcome(self.outcomes, DRAWS_PREFIX + metric)
            self._draws[metric] = None if found is None else found.astype(np.float64)
        return self._draws[metric]

    def minus(self, other: "Score", metric: str) -> Estimate | None:
        """Return this score's metric minus `other`'s, or None if either lacks the metric.

        The difference has a paired interval if both scores are of the same test images: over the splits if those test
        on different images, and otherwise from the bootstrap draws, unless the split `has_too_few_pairs`.
        """
        if not (ours := self.metrics.get(metric)) or not (theirs := other.metrics.get(metric)):
            return None
        value = ours.value - theirs.value
        # The draws of a split that orch made are not those of the same split when it is read from a table.
        if self.test_images != other.test_images or self.drawn_pairs != other.drawn_pairs or self.has_too_few_pairs:
            return Estimate(value)
        if len(self.test_images) > 1:
            leads = self.leads_by_split(other, metric)
            return Estimate(value, *interval_over_splits(leads, self.test_ratio)) if leads else Estimate(value)
        if (first := self.draws(metric)) is None or (second := other.draws(metric)) is None:
            return Estimate(value)
        return Estimate(value, *interval(value, first - second) or ())

    def leads_by_split(self, other: "Score", metric: str) -> list[float]:
        """Return this score's metric minus `other`'s on each split, or nothing unless both have it on the same ones."""
        if self.splits.keys() != other.splits.keys():
            return []
        found = [
            (split.metrics.get(metric), other.splits[seed].metrics.get(metric)) for seed, split in self.splits.items()
        ]
        leads = [ours.value - theirs.value for ours, theirs in found if ours and theirs]
        return leads if len(leads) == len(found) else []


def scores_of(*runs: Run, only: Sequence[str] = (), apart: Collection[str] = ()) -> list[Score]:
    """Return the scores of the runs' plans that pass the filters of `--only`, in the order of the sweep files.

    Seeds and splits are averaged into one score, unless their axis is named in `apart`.

    Raises:
        InputError: If a filter names something that the runs do not have, or if the filters leave no score.
    """
    names = [run.record["name"] for run in runs]
    names = [f"{name} {names[: n + 1].count(name)}" if names.count(name) > 1 else name for n, name in enumerate(names)]
    scores = [score for run, name in zip(runs, names, strict=True) for score in _single_scores(run, name)]
    if only:
        selection = Selection.of_results(only, [score.about for score in scores])
        if not (scores := [score for score in scores if selection.admits(score.about)]):
            raise InputError("no result passes every filter.")
    keys = [name for name in scores[0].about if name in apart or name not in _BY_SEED] if scores else []
    return [_over_splits(group) for group in grouped(scores, keys).values()]


def _single_scores(run: Run, name: str) -> list[Score]:
    """Return every score of the plan of a run with this name, with one for each seed and split."""
    asked = (
        {**cell, "method": method, "world": world, "run": name}
        for cell in run.record["cells"]
        for world in list[str | None](cell["worlds"]) or [None]
        for method in list[str | None](cell["methods"]) or [None]
    )
    scores = {
        tuple(about[key] for key in ROWS): Score(run, about | {GROUP_LABELS: group_labels(run.record, about)})
        for about in asked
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
    for *place, option, value in run.table("options").select(*ROWS, "option", "value").rows():
        if score := scores.get(tuple(place)):
            score.used[OPTION + option] = value
    return list(scores.values())


def first_splits(scores: Iterable[Score]) -> list[Score]:
    """Replace each mean over splits by the score of its first split, for what can show only one set of test images."""
    return [next(iter(score.splits.values()), score) for score in scores]


def _over_splits(scores: Sequence[Score]) -> Score:
    """Average the scores of one setting: over few-shot seeds within each split, and then over the splits."""
    splits = {seed: _averaged(members, "seed") for (seed,), members in grouped(scores, ["split_seed"]).items()}
    return _averaged(list(splits.values()), "split_seed")


def _averaged(parts: Sequence[Score], axis: str) -> Score:
    """Return the mean of scores that differ in the seed `axis`. It has no metrics until every part has a result.

    Parts that share their test images give it the element-wise means of their bootstrap draws.
    """
    if len(parts) == 1:
        return parts[0]
    seeds = [seed for part in parts for seed in part.seeds or [part]]
    status = "failed" if any(score.state == "failed" for score in seeds) else "pending"
    about = {**parts[0].about, axis: None, "cell": f"{seeds[0]['cell']}+{len(seeds) - 1}", "status": status}
    splits = {part[axis]: part for part in parts} if axis == "split_seed" else {}
    mean = Score(parts[0].run, about, seeds=seeds, splits=splits)
    # Seeds that were computed under different `top_k` have only some metrics in common.
    for metric in (name for name in parts[0].metrics if all(name in score.metrics for score in parts)):
        mean.metrics[metric] = None
        if len(values := [found.value for score in parts if (found := score.metrics[metric])]) == len(parts):
            mean.metrics[metric] = _mean_estimate(mean, metric, values)
            mean.spread[metric] = float(np.std(values, ddof=1))
    return mean


def _mean_estimate(mean: Score, metric: str, values: Sequence[float]) -> Estimate:
    """Return the mean of a metric's `values`, with the interval that suits the way in which they were repeated."""
    value = float(np.mean(values))
    if mean.is_statistic:
        return Estimate(value)
    if len(mean.test_images) > 1:
        low, high = interval_over_splits(values, mean.test_ratio)
        return Estimate(value, max(low, min(value, 0.0)), min(high, 100.0))
    draws = mean.draws(metric)
    return Estimate(value, *(draws is not None and interval(value, draws.clip(0, 100))) or ())


def grouped(scores: Iterable[Score], names: Sequence[str]) -> dict[tuple[Any, ...], list[Score]]:
    """Group scores by their values for `names`, keeping their order."""
    groups: dict[tuple[Any, ...], list[Score]] = {}
    for score in scores:
        groups.setdefault(score.key(names), []).append(score)
    return groups


def distinct(scores: Iterable[Score]) -> list[Score]:
    """Return each result once, even if several experiments ask for it. The copy with the most metrics is kept."""
    return [max(same, key=lambda score: len(score.metrics)) for same in grouped(scores, KEY).values()]


def metrics_of(scores: Iterable[Score]) -> list[str]:
    """Return the names of the metrics that any of the scores has."""
    return list(dict.fromkeys(metric for score in scores for metric in score.metrics))


def require_metrics(asked: Iterable[str], known: Sequence[str]) -> None:
    """Raise an `InputError` for a name given to `--metric` that is neither one of the `known` ones nor `all`."""
    for metric in asked:
        if metric not in (*known, "all"):
            raise InputError(
                f"--metric {metric}: these results have no such metric. {suggest(metric, [*known, 'all'])}"
            )


def ranked(scores: Iterable[Score], metric: str) -> list[Score]:
    """Return the scores that have a value for `metric`, best first."""
    values = {score: found.value for score in scores if (found := score.metrics.get(metric))}
    return sorted(values, key=values.__getitem__, reverse=metric not in LOWER_IS_BETTER)


def unbeaten(scores: Iterable[Score], metric: str) -> list[Score]:
    """Return the scores that no other is clearly ahead of, best first."""
    order = ranked(scores, metric)
    return [
        score
        for place, score in enumerate(order)
        if not any((lead := better.minus(score, metric)) and lead.sign for better in order[:place])
    ]


def leaders(scores: Iterable[Score], names: Sequence[str]) -> dict[tuple[Any, ...], list[Score]]:
    """Group the distinct scores by their values for `names`, and rank each group by its headline metric, best first."""
    groups = grouped((score for score in distinct(scores) if score.headline), names)
    return {key: ranked(group, str(group[0].headline)) for key, group in groups.items()}
