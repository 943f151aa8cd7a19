"""The numbers of a table that no cell computed: those quoted from other papers, and means over datasets."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from orchestrator.report.document import Quoted
from orchestrator.report.pivot import Number
from orchestrator.report.titles import value_title
from orchestrator.runs.group_labels import GROUP_LABELS
from orchestrator.runs.scores import Estimate, Score, metrics_of
from tasks.account import Item, Use, unused_lines, unused_rows
from tasks.datasets.labels import tidy_label
from tasks.datasets.sheet import SheetReader, plain_heading
from tasks.errors import InputError, suggest
from tasks.study.axes import AXES
from tasks.study.tasks import WORLDS
from tasks.textfile import require_file

_COLUMNS = {"method": (), "dataset": (), "metric": (), "value": (), "cite": ("citation",), "world": ()}
_BLANK = ("", "-", "\N{EN DASH}", "\N{EM DASH}", "n/a")


@dataclass(eq=False)
class Added(Score):
    """A score that stands only in a table. `titles` name its values of some axes, and it is a rival of `like`."""

    titles: Mapping[str, str] = field(default_factory=dict)
    like: Score | None = None

    @property
    def test_images(self) -> frozenset[str]:
        return self.like.test_images if self.like else frozenset()


def title_of(score: Score, axis: str, axes: Sequence[str], *, headed: bool) -> str:
    """Return `value_title`, for any score in a row or a column that has these `axes`."""
    if isinstance(score, Added) and score.like:
        return score.titles.get(axis) or title_of(score.like, axis, axes, headed=headed)
    return value_title(score, axis, headed=headed, beside=axes)


def quoted_numbers(path: Path, ours: Sequence[Number]) -> tuple[list[Number], list[str]]:
    """Return the numbers of a user's file that belong beside `ours`, and notes on how the file was read.

    Raises:
        InputError: If the file is malformed, contradicts itself, or has no number for the table.
    """
    require_file(path, "the published figures")
    sheet = SheetReader(path, _COLUMNS, optional=["world"]).read()
    known = metrics_of(number.score for number in ours)
    hosts: dict[tuple[str, str], dict[str | None, Score]] = {}
    for score, metric in ours:
        for name in (score["dataset"], value_title(score, "dataset", headed=True)):
            hosts.setdefault((plain_heading(name), metric), {}).setdefault(score["world"], score)
    figures: dict[tuple[str, ...], tuple[Score, dict[str, Estimate | None]]] = {}
    cites, are_fractions = dict[str, dict[str, None]](), list[bool]()
    account, assumed, spellings = list[Item](), set[str](), dict[str, str]()
    skipped: dict[str, int] = {}
    for place, values in sheet.rows:
        row, where = {name: values[column] for name, column in sheet.places.items()}, f"{path}, {place}"
        metric, world = row["metric"].lower(), row.get("world", "").lower()
        if world and world not in WORLDS:
            raise InputError(f"{where}: unknown world {row['world']!r}. {suggest(world, WORLDS)}")
        if not row["method"]:
            raise InputError(f"{where}: the method has no name.")
        worlds = hosts.get((plain_heading(row["dataset"]), metric), {})
        if not world and len(worlds) > 1:
            raise InputError(f"{where}: the table has both worlds. Say which this figure is of, in a column `world`.")
        host = (worlds.get(world) or worlds.get(None)) if world else next(iter(worlds.values()), None)
        if host is None or (value := _percent(row["value"], where)) is None:
            why = "no value" if host else f"the table has no {row['metric']} of {row['dataset']}"
            why += f" in the {world} world" if world and not host else ""
            skipped[why] = skipped.get(why, 0) + 1
            continue
        if not world and host["world"]:
            assumed.add(host["world"])
        row["method"] = spellings.setdefault(tidy_label(row["method"]).casefold(), row["method"])
        cites.setdefault(row["method"], {}).update(dict.fromkeys(filter(None, [row["cite"]])))
        _, values_of = figures.setdefault((row["method"], *host.key(("dataset", "task", "world"))), (host, {}))
        if values_of.setdefault(metric, Estimate(value)) != Estimate(value):
            raise InputError(f"{where}: an earlier row gives {row['method']} another {metric} on {row['dataset']}.")
        if not metric.startswith(("auc", "gap")):
            are_fractions.append(0 < value <= 1 and not row["value"].endswith("%"))
    if are_fractions and all(are_fractions):
        raise InputError(
            f"{path}: its accuracies seem to be fractions. Give percentages; if they are, write % after them."
        )
    scores = [_quoted_score(Quoted(name, ", ".join(cites[name])), *found) for (name, *_), found in figures.items()]
    account += [item for why, count in skipped.items() for item in unused_rows(count, why)]
    account += [
        Item("column", name, Use.UNUSED) for n, name in enumerate(sheet.header) if n not in sheet.places.values()
    ]
    if not scores:
        datasets = ", ".join(dict.fromkeys(number.score["dataset"] for number in ours))
        hint = " The literature's HM and AUC are `hm_field` and `auc_field`." if "hm_field" in known else ""
        raise InputError(
            f"{path}: none of its figures belongs in this table, which has "
            f"{', '.join(dict.fromkeys(number.metric for number in ours))} of {datasets}. "
            f"Change --metric, or the file.{hint}"
        )
    notes = [*sheet.warnings, *(f"Not used of {path}: {line}" for line in unused_lines(account))]
    notes += [f"The quoted figures are taken to be of the {world} world. A column `world` says so" for world in assumed]
    if {"hm", "auc"} & {*metrics_of(scores)}:
        notes.append("`hm` and `auc` are in one paper's own calibration. Most papers' are `hm_field` and `auc_field`")
    return [Number(score, metric) for score in scores for metric in score.metrics], notes


def _percent(text: str, where: str) -> float | None:
    """Return the number in a cell, or None if it is blank."""
    if text.lower() in _BLANK:
        return None
    try:
        value = float(text.removesuffix("%").replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value <= 100:
        raise InputError(f"{where}: the value must be a percentage from 0 to 100, not {text!r}.")
    return value


def _quoted_score(name: Quoted, host: Score, metrics: dict[str, Estimate | None]) -> Added:
    unknown = ("run", "experiment", "model", GROUP_LABELS, *AXES)
    about = {**host.about, **dict.fromkeys(unknown), "method": name, "cell": "quoted", "tuned": {}}
    return Added(host.run, about, metrics, titles={**dict.fromkeys(unknown, "-"), "method": name}, like=host)


def dataset_means(numbers: Sequence[Number], axes: Sequence[str]) -> Iterator[Number]:
    """Yield the plain mean of each set of numbers that differ only in their dataset, if it has every dataset.

    Raises:
        InputError: If the table does not have several datasets.
    """
    if len(datasets := {number.word("dataset") for number in numbers}) < 2:
        raise InputError("--mean needs a table of several datasets.")
    groups: dict[tuple[str, ...], list[Number]] = {}
    for number in numbers:
        groups.setdefault(number.words([axis for axis in axes if axis != "dataset"]), []).append(number)
    for (first, metric), *others in groups.values():
        values = [
            found.value for score in (first, *(each.score for each in others)) if (found := score.metrics.get(metric))
        ]
        if len(values) == len(datasets):
            about = {**first.about, "dataset": "\0mean"}  # no sweep file can give a dataset this name
            mean = Added(first.run, about, {metric: Estimate(fmean(values))}, titles={"dataset": "Mean"}, like=first)
            yield Number(mean, metric)
