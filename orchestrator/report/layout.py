"""Arranges the results of some runs along the axes that a user names, for `orch table`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.report.added_numbers import quoted_numbers
from orchestrator.report.pivot import METRIC, Number
from orchestrator.runs.folder import Run
from orchestrator.runs.group_labels import GROUP_LABELS
from orchestrator.runs.scores import Score, grouped, metrics_of, require_metrics, scores_of
from tasks.errors import InputError, first_few, suggest
from tasks.study.axes import CATEGORIES, REPEATS, TUNABLE

# The axes in which results can differ. An earlier one is preferred for telling results apart.
_TELLING = ("model", "dataset", "task", "world", *CATEGORIES, "method", *TUNABLE, "run", "experiment")
# A table always shows these where its numbers differ in them. It shows lone group labels too, and a lone method
# unless a filter named it.
_NAMED = ("model", "dataset", "task", "world", "method", GROUP_LABELS)
_AXES = (*_TELLING, GROUP_LABELS, *REPEATS, METRIC)


@dataclass(frozen=True)
class Layout:
    """What a table is to show, as `orchestrator.make_table` describes. An empty list leaves the choice to `arrange`."""

    rows: Sequence[str] = ()
    columns: Sequence[str] = ()
    metrics: Sequence[str] = ()
    only: Sequence[str] = ()
    intervals: bool = False
    sd: bool = False
    decimals: int = 1
    best: str | None = None
    published: Path | None = None
    mean: bool = False


def arrange(runs: Sequence[Run], layout: Layout) -> tuple[list[str], list[str], list[Number], list[str]]:
    """Return the axes of a table's rows and of its columns, its numbers, and notes on any that are quoted.

    No two numbers fall in one place.

    Raises:
        InputError: If the layout names something that the runs lack, or if several results fall in one place.
    """
    rows, columns = _axes("--rows", layout.rows), _axes("--columns", layout.columns)
    if twice := [axis for axis in {*rows, *columns} if [*rows, *columns].count(axis) > 1]:
        raise InputError(f"{twice[0]} is named twice in --rows and --columns. Give it one place.")
    numbers = _numbers(runs, layout, [*rows, *columns])
    if not columns and "dataset" not in rows:
        columns = ["dataset"]
    if METRIC not in (*rows, *columns) and (len({number.metric for number in numbers}) > 1 or not columns):
        columns.append(METRIC)
    if not rows:
        rows = _axes_needed(numbers, columns) or [next(a for a in ("method", *_TELLING) if a not in columns)]
    places: dict[tuple[str, ...], list[Number]] = {}
    for number in numbers:
        occupants = places.setdefault(number.words([*rows, *columns]), [])
        if not any(_is_same(number, other) for other in occupants):
            occupants.append(number)
    if crowded := [occupants for occupants in places.values() if len(occupants) > 1]:
        raise InputError(
            _crowding([number for occupants in crowded for number in occupants], max(map(len, crowded)), rows, columns)
        )
    numbers = [only for (only,) in places.values()]
    filtered = {option.partition("=")[0].strip() for option in layout.only}
    for axis in (axis for axis in _NAMED if axis not in (*rows, *columns)):
        words = set(filter(None, (number.word(axis) for number in numbers)))
        is_always_shown = axis == GROUP_LABELS or (axis == "method" and not filtered & {"method", "methods"})
        if len(words) > 1 or (words and is_always_shown):
            before, after = (len({n.words([*columns, *more]) for n in numbers}) for more in ([], [axis]))
            if before == after and len(words) > 1:
                columns.insert(len(columns) - (columns[-1] == METRIC and axis == GROUP_LABELS), axis)
            else:
                rows.append(axis)
    quoted, notes = quoted_numbers(layout.published, numbers) if layout.published else ([], [])
    if quoted and "method" not in (*rows, *columns):
        rows.append("method")
    return rows, columns, [*numbers, *quoted], notes


def _axes(option: str, names: Sequence[str]) -> list[str]:
    """Return the axes that an option names. A plural, as in a sweep file's `models`, is accepted."""
    axes = [name if name in _AXES else name.removesuffix("s") for name in names]
    for name, axis in zip(names, axes, strict=True):
        if axis not in _AXES:
            raise InputError(f"{option} {name}: unknown axis. {suggest(name, _AXES)}")
    return axes


def _numbers(runs: Sequence[Run], layout: Layout, axes: Sequence[str]) -> list[Number]:
    """Return each metric of each score that passes the filters. Seeds that are none of the `axes` are averaged."""
    scores = scores_of(*runs, only=layout.only, apart=axes)
    by_task = {task: metrics_of(members) for (task,), members in grouped(scores, ["task"]).items()}
    metrics = _metrics(layout.metrics, scores)
    return [Number(score, metric) for score in scores for metric in metrics if metric in by_task[score["task"]]]


def _metrics(asked: Sequence[str], scores: Sequence[Score]) -> list[str]:
    """Return the metrics that were asked for or, if there are none, the one by which the scores are ranked."""
    if not (known := metrics_of(scores)):
        raise InputError("none of these results has been computed. Run the sweep again.")
    require_metrics(asked, known)
    if asked:
        return known if "all" in asked else list(dict.fromkeys(asked))
    headlines = list(dict.fromkeys(filter(None, (score.headline for score in scores))))
    if len(headlines) != 1:
        raise InputError(f"say which numbers to show, as in --metric {' or --metric '.join(headlines or known[:1])}")
    return headlines


def _is_same(first: Number, second: Number) -> bool:
    """Return whether two numbers are one result, which several experiments or runs have."""
    ours, theirs = (number.score.metrics.get(number.metric) for number in (first, second))
    return first.score.identity == second.score.identity and ours == theirs


def _axes_needed(numbers: Sequence[Number], given: Sequence[str]) -> list[str]:
    """Return the further axes that tell the numbers apart. One whose value follows from the others is left out."""
    distinct = {(n.words(given), n.score.identity, n.score.metrics.get(n.metric)): n for n in reversed(numbers)}

    def places(axes: Sequence[str]) -> int:
        return len({number.words([*given, *axes]) for number in distinct.values()})

    needed = [axis for axis in _TELLING if axis not in given]
    most = places(needed)
    for axis in reversed(needed.copy()):
        if places(others := [other for other in needed if other != axis]) == most:
            needed = others
    return needed


def _crowding(numbers: Sequence[Number], most: int, rows: Sequence[str], columns: Sequence[str]) -> str:
    """Return the message that says how to separate numbers that fall in the same places."""
    needed = _axes_needed(numbers, [*rows, *columns]) or ["cell"]
    values = {axis: list(filter(None, dict.fromkeys(number.word(axis) for number in numbers))) for axis in needed}
    filters = [f"--only {axis}={' or '.join(words[:12])}" for axis, words in values.items()]
    return (
        f"up to {most:,} results fall in one place of the table. They differ in {', '.join(needed)}. Add that, as "
        f"in --rows {','.join([*needed, *rows])}, or narrow it with:{first_few(filters)}"
    )
