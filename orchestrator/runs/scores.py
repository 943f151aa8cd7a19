"""Reads a run as a list of scores, averages them over splits and seeds, and subtracts one from another."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from orchestrator.planning.selection import Selection
from orchestrator.planning.wording import option_word
from orchestrator.runs.files import KEY, NUMBERS, Run
from orchestrator.runs.record import GROUP_LABELS, SplitRecord, group_labels
from tasks.datasets.published import BENCHMARKS
from tasks.errors import InputError, suggest
from tasks.metrics.bootstrap import LEAST_DRAWN_PAIRS, Floats, interval, margin_of_mean
from tasks.metrics.observations import DRAWS_PREFIX
from tasks.study.axes import AXES, CATEGORIES, REPEATS, TUNABLE
from tasks.study.methods import GIVEN, METHODS, OPTION
from tasks.study.tasks import TASKS, TaskEntry

LOWER_IS_BETTER = {metric for task in TASKS.values() for metric in task.lower_is_better}
ROWS = ("experiment", "cell", "world", "method")  # the columns that identify a score's rows in the run's tables
PLACE = ("dataset", "task", "world")  # scores are ranked against each other only if they agree on these


class Estimate(NamedTuple):
    """A number, and its 95% interval if it has one."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def sign(self) -> int:
        """1 if the number is significantly above 0, -1 if significantly below, and otherwise 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 0) - (self.high < 0)


@dataclass(eq=False)
class Score:
    """The metrics of one method in one cell and world, or their means over splits and seeds.

    Attributes:
        run: The run that the score belongs to.
        about: The cell's description from `run.json`, plus `method`, `world`, `run` and `group_labels`.
            `score[name]` reads from it, and gives None for a setting that the run does not have.
        titles: The display names of its `model`, `dataset` and `method`.
        values: The value of each metric, or None for an undefined metric. It is empty if there is no result.
        intervals: The ends of each metric's stored interval. A mean has none.
        row: One of its rows of `metrics.parquet`, which has the settings that were chosen on validation data.
        outcomes: The name of the file that holds the per-image outcomes and the bootstrap draws.
        repeats: If it is a mean, the score of each split and seed.
    """

    run: Run
    about: dict[str, Any]
    titles: dict[str, str] = field(default_factory=dict)
    values: dict[str, float | None] = field(default_factory=dict)
    intervals: dict[str, list[float | None]] = field(default_factory=dict)
    row: dict[str, Any] = field(default_factory=dict)
    outcomes: str | None = None
    repeats: Sequence["Score"] = ()
    _draws: dict[str, Floats | None] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.about.get(name)

    def key(self, names: Iterable[str]) -> tuple[Any, ...]:
        """Return the named values of `about` as a hashable tuple."""
        return tuple(str(value) if isinstance(value, dict) else value for value in map(self.about.get, names))

    def word(self, axis: str) -> str:
        """Return its value of an axis as `--only` takes it. Given scores are a method, and have no settings."""
        if self["method"] == GIVEN and axis in ("method", *AXES):
            return f"{GIVEN} of {self['model']}" if axis == "method" else ""
        return option_word(self.about, axis) if axis in self.about else ""

    @property
    def parts(self) -> Sequence["Score"]:
        """The scores that it is the mean of, or else itself alone. The first stands for all where only one fits."""
        return self.repeats or [self]

    @property
    def task(self) -> TaskEntry:
        """The entry of its task in the table of tasks."""
        return TASKS[self["task"]]

    @property
    def state(self) -> str:
        """`done`, `failed` or `pending`."""
        has_failed = any(part["status"] == "failed" and not part.values for part in self.parts)
        return "done" if self.values else "failed" if has_failed else "pending"

    @property
    def headline(self) -> str:
        """The metric by which it is ranked, or nothing if it has no such metric."""
        return next((metric for metric in self.task.headlines if self.values.get(metric) is not None), "")

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings that were chosen on validation data, rather than given in the sweep file."""
        names = (name for name in self.row if name in NUMBERS or name.startswith(OPTION))
        return {name: self.row[name] for name in names if self.row[name] is not None and self[name] is None}

    @property
    def data(self) -> SplitRecord:
        """The description in `run.json` of its split, or of the first of its splits."""
        return self.run.data(*self.parts[0].key(("model", "dataset", "split_seed")))

    @property
    def weights(self) -> Mapping[str, Any]:
        """The description in `run.json` of where its vectors came from. It is empty if they were never read."""
        subject = self.key(("model", "dataset"))
        return next((each for each in self.run.record["weights"] if (each["model"], each["dataset"]) == subject), {})

    def images(self) -> pl.DataFrame:
        """Return the test images of its split, or of the first of its splits. There are none if the run lacks them."""
        found = self.run.test_images(*self.parts[0].key(("model", "dataset", "split_seed")))
        return found[0] if found else pl.DataFrame(schema=["image", "attr", "obj", "seen"])

    @cached_property
    def test_images(self) -> frozenset[str]:
        """The hash of the test images of each of its splits."""
        return frozenset(part.data["test_images"] for part in self.parts)

    @property
    def drawn_pairs(self) -> int:
        """How many unseen pairs were drawn at random for its one split. It is 0 for any other kind of split."""
        return self.data["drawn_pairs"] if len(self.test_images) == 1 else 0

    def entry(self, kind: str) -> Mapping[str, Any]:
        """Return the sweep file's entry for its `model`, `dataset` or `method`. A built-in method's is empty."""
        return self.run.record["sweep"][f"{kind}s"].get(self[kind], {})

    def means(self, metric: str, axes: Sequence[str] = ("split_seed",)) -> dict[tuple[Any, ...], float]:
        """Return the mean of a defined metric on each split, or for each value of other `axes`."""
        groups = grouped(self.parts, axes)
        return {key: fmean(part.values[metric] or 0.0 for part in parts) for key, parts in groups.items()}

    def spread(self, metric: str) -> float | None:
        """Return a metric's standard deviation over the splits or, with one split, over the seeds."""
        if not self.repeats or self.values.get(metric) is None:
            return None
        by_split = self.means(metric)
        values = by_split if len(by_split) > 1 else self.means(metric, REPEATS)
        return float(np.std(list(values.values()), ddof=1))

    def estimate(self, metric: str) -> Estimate | None:
        """Return a metric with its interval, or None if it has no value."""
        value = self.values.get(metric)
        if value is None:
            return None
        if not self.repeats or not self.task.predicts:
            return Estimate(value, *self.intervals.get(metric, ()))
        if len(self.test_images) > 1:
            margin = margin_of_mean(self.means(metric).values(), self._test_ratio())
            return Estimate(value, max(value - margin, 0.0), min(value + margin, 100.0))
        draws = self._bootstrap(metric)
        return Estimate(value) if draws is None else Estimate(value, *interval(value, draws.clip(0, 100)) or ())

    def minus(self, other: "Score", metric: str) -> Estimate | None:
        """Return this score's metric minus `other`'s, or None if either lacks it. Every verdict rests on this.

        The difference has a paired interval if both are of the same test images. With repeated splits, that comes from
        the spread over the splits. Otherwise it comes from the bootstrap draws, and from the spread over any seeds.
        """
        ours, theirs = self.values.get(metric), other.values.get(metric)
        if ours is None or theirs is None:
            return None
        value = ours - theirs
        # The draws of a split that orch made are not those of the same split when it is read from a table.
        is_paired = (self.test_images, self.drawn_pairs) == (other.test_images, other.drawn_pairs)
        if not is_paired or 0 < self.drawn_pairs < LEAST_DRAWN_PAIRS:
            return Estimate(value)
        if len(self.test_images) > 1:
            leads = self.leads(other, metric)
            margin = margin_of_mean(leads, self._test_ratio())
            return Estimate(value, value - margin, value + margin) if leads else Estimate(value)
        first, second = self._bootstrap(metric), other._bootstrap(metric)
        ends = None if first is None or second is None else interval(value, first - second)
        if ends is None:
            return Estimate(value)
        leads = self.leads(other, metric, REPEATS)
        samples = [leads] if leads else [list(score.means(metric, REPEATS).values()) for score in (self, other)]
        below, above = (math.hypot(end - value, *map(margin_of_mean, samples)) for end in ends)
        return Estimate(value, value - below, value + above)

    def leads(self, other: "Score", metric: str, axes: Sequence[str] = ("split_seed",)) -> list[float]:
        """Return this score's `means` minus `other`'s, or nothing unless both have the same values of the `axes`."""
        ours, theirs = self.means(metric, axes), other.means(metric, axes)
        return [ours[key] - theirs[key] for key in ours] if ours.keys() == theirs.keys() else []

    def _test_ratio(self) -> float:
        counts = (part.data["images"] or {"test": 1, "train": 1} for part in self.parts)
        return fmean(images["test"] / images["train"] for images in counts)

    def _bootstrap(self, metric: str) -> Floats | None:
        """Return a metric's `(draws,)` bootstrap draws, averaged over any seeds, or None if the run lacks them."""
        if metric not in self._draws:
            found = [self.run.outcome(part.outcomes, DRAWS_PREFIX + metric) for part in self.parts]
            draws = [each for each in found if each is not None]
            self._draws[metric] = np.mean(draws, axis=0, dtype=np.float64) if len(draws) == len(found) else None
        return self._draws[metric]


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
        scores = [score for score in scores if selection.admits(score.about)]
        if not scores:
            raise InputError("no result passes every filter.")
    _give_titles(scores)
    keys = ["run", "experiment", "model", *PLACE, "method", "tuned", "prompts", *settings_of(scores), *apart]
    return [mean_of(parts) for parts in grouped(scores, keys).values()]


def _single_scores(run: Run, name: str) -> Iterator[Score]:
    """Yield every score of the plan of a run with this name, with one for each seed and split."""
    numbers = run.metrics.select(*ROWS, "metric", *Estimate._fields).rows_by_key(ROWS)
    rows = run.metrics.unique(ROWS).rows_by_key(ROWS, named=True, unique=True)
    outcomes = {tuple(key): file for *key, file in run.table("outcomes").select(*ROWS, "file").rows()}
    options = run.table("options").select(*ROWS, OPTION + pl.col("option"), "value").rows_by_key(ROWS)
    for cell in run.record["cells"]:
        for world, method in product(cell["worlds"] or (None,), cell["methods"] or (None,)):
            about: dict[str, Any] = {**cell, "method": method, "world": world, "run": name}
            about[GROUP_LABELS] = group_labels(run.record, about)
            key = tuple(about[column] for column in ROWS)
            score = Score(run, about, row=dict(options.get(key, ())) | rows.get(key, {}), outcomes=outcomes.get(key))
            for metric, value, *ends in numbers.get(key, ()):
                score.values[metric], score.intervals[metric] = value, ends
            yield score


def _give_titles(scores: Sequence[Score]) -> None:
    """Set each score's display names. Where two things have the same one, their names in the sweep are added."""
    for kind, known in (("model", {}), ("dataset", BENCHMARKS), ("method", METHODS)):
        titles = {}
        for (name,), (first, *_) in grouped(scores, [kind]).items():
            titles[name] = first.entry(kind).get("display_name") or (known[name].title if name in known else name)
        counts = Counter(titles.values())
        for score in scores:
            title = titles[score[kind]] or ""
            score.titles[kind] = f"{title} ({score[kind]})" if counts[title] > 1 else title


def mean_of(parts: Sequence[Score]) -> Score:
    """Return the mean of scores that differ in their seeds: within each split, and then over the splits.

    It has no values until every part has a result.
    """
    first = parts[0]
    if len(parts) == 1:
        return first
    averaged = dict.fromkeys(axis for axis in REPEATS if len(grouped(parts, [axis])) > 1)
    about = {**first.about, **averaged, "cell": f"{first['cell']}+{len(parts) - 1}"}
    mean, splits = Score(first.run, about, first.titles, repeats=parts), grouped(parts, ["split_seed"]).values()
    # Seeds that were computed under different `top_k` have only some metrics in common.
    for metric in (name for name in first.values if all(name in part.values for part in parts)):
        values = [[part.values[metric] for part in split] for split in splits]
        mean.values[metric] = None if any(None in split for split in values) else fmean(map(fmean, values))  # type: ignore[arg-type]
    return mean


def settings_of(scores: Iterable[Score]) -> list[str]:
    """Return the axes in which the scores may differ, other than seeds, including the options of users' methods."""
    options = dict.fromkeys(name for score in scores for name in score.about if name.startswith(OPTION))
    return [*CATEGORIES, *TUNABLE, *options]


def grouped(scores: Iterable[Score], names: Sequence[str]) -> dict[tuple[Any, ...], list[Score]]:
    """Group scores by their values for `names`, keeping their order."""
    groups: dict[tuple[Any, ...], list[Score]] = {}
    for score in scores:
        groups.setdefault(score.key(names), []).append(score)
    return groups


def distinct(scores: Iterable[Score]) -> list[Score]:
    """Return each result once, even if several experiments ask for it. The copy with the most metrics is kept."""
    return [max(same, key=lambda score: len(score.values)) for same in grouped(scores, KEY).values()]


def metrics_of(scores: Iterable[Score], asked: Iterable[str] = ()) -> list[str]:
    """Return the names of the metrics that any of the scores has.

    Raises:
        InputError: If there are some, and a name that was `asked` for by `--metric` is neither among them nor `all`.
    """
    known = list(dict.fromkeys(metric for score in scores for metric in score.values))
    for metric in asked:
        if known and metric not in (*known, "all"):
            hint = suggest(metric, [*known, "all"])
            raise InputError(f"--metric {metric}: these results have no such metric. {hint}")
    return known


def ranked(scores: Iterable[Score], metric: str) -> list[Score]:
    """Return the scores that have a value for `metric`, best first."""
    defined = (score for score in scores if score.values.get(metric) is not None)
    return sorted(defined, key=lambda score: score.values[metric] or 0.0, reverse=metric not in LOWER_IS_BETTER)


def rankings(scores: Iterable[Score], names: Sequence[str] = PLACE) -> list[list[Score]]:
    """Group the distinct scores by their values for `names`, and rank each group by its headline metric."""
    groups = grouped((score for score in distinct(scores) if score.headline), names)
    return [ranked(group, group[0].headline) for group in groups.values()]
