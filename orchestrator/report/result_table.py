"""The table that `orch table` writes: results along the axes that a user names, and figures quoted from papers."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from orchestrator.escaping import csv_text
from orchestrator.events import Display
from orchestrator.planning.selection import as_options
from orchestrator.report.document import Digits, Number, Table, frame_of, number_of, pivot
from orchestrator.report.names import axis_title, metric_title, value_title, varying_axes
from orchestrator.report.rendering import markdown_table, table_text, tabular
from orchestrator.runs.files import KEY, Run, load_run
from orchestrator.runs.record import GROUP_LABELS
from orchestrator.runs.scores import LOWER_IS_BETTER, PLACE, Score, grouped, metrics_of, scores_of
from tasks.account import Item, Use, unused_lines, unused_rows
from tasks.datasets.labels import tidy_label
from tasks.datasets.sheet import SheetReader, plain_heading
from tasks.errors import InputError, counted, first_few, suggest
from tasks.study.axes import AXES, CATEGORIES, REPEATS, TUNABLE
from tasks.study.methods import GIVEN, options_of
from tasks.study.tasks import TASKS, WORLDS
from tasks.textfile import require_file

_BEST = ("column", "row", "none")
# A table always shows these where its numbers differ in them. It shows lone group labels too, and a lone method
# unless a filter named it.
_NAMED = ("model", *PLACE, "method", GROUP_LABELS)
# The axes that choose a cell's images. Numbers that differ in them answer different questions.
_SAMPLE = tuple(name for name, axis in AXES.items() if axis.selects or axis.repeats)
_SAME_NUMBER = ("result", "value", "low", "high")  # several experiments or runs may have one number
_MEAN = "\0mean"  # stands in place of a dataset's name, which it cannot be
_QUOTED = {"method": (), "dataset": (), "metric": (), "value": (), "cite": ("citation",), "world": (), "evaluator": ()}
_BLANK = ("", "-", "\N{EN DASH}", "\N{EM DASH}", "n/a")
# The field's evaluator defines these otherwise than orch and its paper do. Its own are `seen_field` and so on.
_TWO_DEFINITIONS = ("seen", "unseen", "hm", "auc")
_EVALUATORS = {"field": "_field", "orch": ""}


@dataclass(frozen=True, repr=False)
class ResultTable:
    """A table with one number in each place. Printing it gives plain text.

    Its `notes` say what a reader must know that it does not show, such as that its numbers are means.
    """

    notes: list[str]
    _table: Table
    _digits: Digits
    _intervals: bool
    _sd: bool

    def latex(self) -> str:
        """Return a `tabular` environment, for a document that loads the package booktabs."""
        return tabular(self._table, intervals=self._intervals)

    def markdown(self) -> str:
        """Return the table as GitHub-flavoured Markdown."""
        return markdown_table(self._table, intervals=self._intervals) + "\n"

    def text(self, *, styled: bool = False) -> str:
        """Return the table as plain text, with `^` after the best. With `styled`, a terminal shows those in bold."""
        return table_text(self._table, intervals=self._intervals, styled=styled)

    def csv(self) -> str:
        """Return the table as CSV. An interval or a standard deviation has columns of its own."""
        records = self._records(self._digits.rounded)
        return csv_text(list(records[0]), records)

    def frame(self) -> pl.DataFrame:
        """Return the table as a Polars frame with the columns of `csv`, and numbers that are not rounded."""
        return pl.DataFrame(self._records(dict), infer_schema_length=None)

    def __repr__(self) -> str:
        return self.text()

    def _repr_markdown_(self) -> str:
        return self.markdown()

    def _records(self, written: Callable[[Mapping[str, Any]], Number]) -> list[dict[str, Any]]:
        """Return a mapping from heading to value for each row, with the numbers `written` by this function."""
        parts = {"value": ""} | ({"low": " low", "high": " high"} if self._intervals else {})
        parts |= {"spread": " sd"} if self._sd else {}
        records = []
        for row in self._table.rows:
            record: dict[str, Any] = {}
            for column, cell in zip(self._table.columns, row, strict=True):
                number = {"value": cell} if isinstance(cell, str) else written(cell.number)
                for part in ["value"] if isinstance(cell, str) else parts:
                    heading = " ".join((*column.outer, column.name)) + parts[part]
                    record[f"{heading} ({len(record) + 1})" if heading in record else heading] = number.get(part)
            records.append(record)
        return records


def make_table(
    *runs: Run | str | Path,
    rows: str | Sequence[str] = (),
    columns: str | Sequence[str] = (),
    metric: str | Sequence[str] = (),
    only: Mapping[str, Any] | Sequence[str] | None = None,
    intervals: bool = False,
    sd: bool = False,
    decimals: int = 1,
    best: str | None = None,
    published: str | Path | None = None,
    mean: bool = False,
    results: str | Path = "results",
) -> ResultTable:
    """Return one table of results, as `orch table` writes it. Its `notes` are also printed.

    Args:
        *runs: The runs, or their folders or names. By default, the latest run under `results` is used.
        rows: The axis of the rows, or several. By default, the rows have whichever axes vary.
        columns: The axis of the columns, or several. The default is `dataset`.
        metric: The metric to show, or several. The default is the metric by which the results are ranked.
        only: For each key, the value or the list of values to keep; or filters as `--only` takes them.
        intervals: Whether to show each number's 95% interval.
        sd: Whether to show the standard deviation of each mean over splits or seeds.
        decimals: How many decimals to show.
        best: Whether the best of each `column` or `row` is in bold, or `none`. By default, methods are compared.
        published: A table of figures to quote, with the columns method, dataset, world, metric, value and cite.
        mean: Whether to add the mean over the datasets.
        results: The folder that holds a folder for each run.

    Raises:
        InputError: If an argument does not fit the runs, or if several results fall in one place.
    """
    if not isinstance(decimals, int) or not 0 <= decimals <= 15:
        raise InputError(f"decimals must be a whole number from 0 to 15, not {decimals!r}.")
    if best not in (None, *_BEST):
        raise InputError(f"--best {best}: unknown value. {suggest(str(best), _BEST)}")
    found = [run if isinstance(run, Run) else load_run(run, results=results) for run in runs or [None]]
    options = dict.fromkeys(name for run in found for name in options_of(run.metrics.columns))
    # The axes in which results can differ. An earlier one is preferred for telling results apart.
    telling = ["model", *PLACE, *CATEGORIES, "method", *options, *TUNABLE, "run", "experiment"]
    axes, digits = [*telling, GROUP_LABELS, *REPEATS], Digits(decimals)
    rows, columns = _axes("--rows", rows, axes), _axes("--columns", columns, axes)
    filters = as_options(only) if isinstance(only, Mapping | None) else only
    scores = scores_of(*found, only=filters, apart=[*rows, *columns])
    metrics = _metrics(_names(metric), scores)
    if sd and not any(score.repeats for score in scores):
        raise InputError("--sd needs repeated splits or seeds, and these results have none. Try --intervals.")

    numbers, rows, columns = _arranged(_frame(scores, metrics, axes), rows, columns, telling, filters)
    scores = [scores[number] for number in numbers["score"].unique(maintain_order=True)]
    notes = [] if metric else [f"The numbers are {metrics[0]}. --metric shows others"]
    notes += dict.fromkeys(_notes(scores, [*rows, *columns]))
    if published:
        figures, remarks = _quoted_numbers(Path(published).expanduser(), numbers.to_dicts())
        unknown: Number = dict.fromkeys((axis for axis in axes if axis not in (*PLACE, "method")), "-")
        unknown["sample"] = str((None,) * len(_SAMPLE))
        numbers = pl.concat([numbers, frame_of(figure | unknown for figure in figures)], how="diagonal_relaxed")
        notes += remarks
        rows += [] if "method" in (*rows, *columns) else ["method"]
    if mean:
        numbers = _with_means(numbers, [*rows, *columns])
    if best != "none":
        has_rivals_above = "method" not in columns and any(axis not in ("metric", *PLACE, *_SAMPLE) for axis in rows)
        is_by_column = best == "column" if best else has_rivals_above
        numbers = _with_highest_marked(numbers, columns if is_by_column else rows, digits)
    sd = sd or any(score["method_seed"] != score.parts[0]["method_seed"] for score in scores)

    titles = _titles(scores, rows, headed=True) | _titles(scores, columns, headed=False)
    titles["metric"] = {name: metric_title(name) for name in metrics}
    shown, headings = numbers if sd else numbers.with_columns(spread=None), {axis: axis_title(axis) for axis in rows}
    table = pivot(shown.to_dicts(), headings, columns, digits, titles=titles, empty="-")
    if published:
        table = replace(table, quoted={figure["method"]: figure["source"] for figure in figures})
    for note in notes:
        Display().message(note, "note")  # on standard error, so that the output holds the table alone
    return ResultTable(notes, table, digits, intervals, sd)


def _names(given: str | Sequence[str]) -> Sequence[str]:
    return given.replace(",", " ").split() if isinstance(given, str) else given


def _axes(option: str, given: str | Sequence[str], known: Sequence[str]) -> list[str]:
    """Return the axes that an option names. A plural, as in a sweep file's `models`, is accepted."""
    axes = [name if name in known else name.removesuffix("s") for name in _names(given)]
    for name, axis in zip(_names(given), axes, strict=True):
        if axis not in (*known, "metric"):
            raise InputError(f"{option} {name}: unknown axis. {suggest(name, [*known, 'metric'])}")
    return axes


def _metrics(asked: Sequence[str], scores: Sequence[Score]) -> list[str]:
    """Return the metrics that were asked for or, if there are none, the one by which the scores are ranked."""
    if not (known := metrics_of(scores, asked)):
        raise InputError("none of these results has been computed. Run the sweep again.")
    if asked:
        return known if "all" in asked else list(dict.fromkeys(asked))
    headlines = list(dict.fromkeys(filter(None, (score.headline for score in scores))))
    if len(headlines) != 1:
        raise InputError(f"say which numbers to show, as in --metric {' or --metric '.join(headlines or known[:1])}")
    return headlines


def _frame(scores: Sequence[Score], metrics: Sequence[str], axes: Sequence[str]) -> pl.DataFrame:
    """Return the frame of those `metrics` that each score's task has, with the words of `--only` for the `axes`."""
    by_task = {task: metrics_of(members) for (task,), members in grouped(scores, ["task"]).items()}
    numbers = []
    for place, score in enumerate(scores):
        about = {axis: score.word(axis) for axis in axes} | {"score": place, "result": str(score.key(KEY))}
        about |= {"sample": str(score.key(_SAMPLE)), "test_images": str(sorted(score.test_images))}
        about["dataset_title"] = score.titles["dataset"]
        numbers += [number_of(score, metric) | about for metric in metrics if metric in by_task[score["task"]]]
    return frame_of(numbers)


def _arranged(
    numbers: pl.DataFrame, rows: list[str], columns: list[str], telling: Sequence[str], only: Sequence[str]
) -> tuple[pl.DataFrame, list[str], list[str]]:
    """Complete the axes of the rows and the columns. Return them after the numbers, with one left in each place.

    Raises:
        InputError: If an axis is named twice, or if different results fall in one place.
    """
    if twice := [axis for axis, count in Counter([*rows, *columns]).items() if count > 1]:
        raise InputError(f"{twice[0]} is named twice in --rows and --columns. Give it one place.")
    if not columns and "dataset" not in rows:
        columns = ["dataset"]
    if "metric" not in (*rows, *columns) and (numbers["metric"].n_unique() > 1 or not columns):
        columns.append("metric")
    unused = [axis for axis in ("method", *telling) if axis not in columns]
    rows = rows or _axes_needed(numbers, columns, telling) or unused[:1]
    numbers = numbers.unique([*rows, *columns, *_SAME_NUMBER], keep="first", maintain_order=True)
    crowded = numbers.with_columns(count=pl.len().over(*rows, *columns)).filter(pl.col("count") > 1)
    if len(crowded):
        needed = _axes_needed(crowded, [*rows, *columns], telling) or ["cell"]
        filters = [f"--only {axis}={' or '.join(_words(crowded, axis)[:12])}" for axis in needed]
        raise InputError(
            f"up to {max(crowded['count']):,} results fall in one place of the table. They differ in "
            f"{', '.join(needed)}. Add that, as in --rows {','.join([*needed, *rows])}, or narrow it with:"
            f"{first_few(filters)}"
        )
    is_method_filtered = any(option.partition("=")[0].strip() in ("method", "methods") for option in only)
    for axis in (axis for axis in _NAMED if axis not in (*rows, *columns)):
        count = len(_words(numbers, axis))
        if count > 1 and numbers.n_unique(columns) == numbers.n_unique([*columns, axis]):
            columns.insert(len(columns) - (columns[-1] == "metric" and axis == GROUP_LABELS), axis)
        elif count > 1 or (count and (axis == GROUP_LABELS or (axis == "method" and not is_method_filtered))):
            rows.append(axis)
    return numbers, rows, columns


def _words(numbers: pl.DataFrame, axis: str) -> list[str]:
    return list(filter(None, numbers[axis].unique(maintain_order=True)))


def _axes_needed(numbers: pl.DataFrame, given: Sequence[str], telling: Sequence[str]) -> list[str]:
    """Return the further axes that tell the numbers apart. One whose value follows from the others is left out."""
    different = numbers.unique([*given, *_SAME_NUMBER], keep="first")
    needed = [axis for axis in telling if axis not in given]
    most = different.n_unique([*given, *needed])
    for axis in reversed(needed.copy()):
        if different.n_unique([*given, *(other for other in needed if other != axis)]) == most:
            needed.remove(axis)
    return needed


def _with_means(numbers: pl.DataFrame, axes: Sequence[str]) -> pl.DataFrame:
    """Add the plain mean of each set of numbers that differ only in their dataset, if it has every dataset."""
    datasets, others = numbers["dataset"].n_unique(), [axis for axis in axes if axis != "dataset"]
    if datasets < 2:
        raise InputError("--mean needs a table of several datasets.")
    means = numbers.filter(pl.count("value").over(others) == datasets).with_columns(
        pl.mean("value").over(others), dataset=pl.lit(_MEAN), low=None, high=None, spread=None
    )
    return pl.concat([numbers, means.unique(others, keep="first", maintain_order=True)], how="vertical_relaxed")


def _with_highest_marked(numbers: pl.DataFrame, within: Sequence[str], digits: Digits) -> pl.DataFrame:
    """Mark the best accuracy among those that answer one question. Those written alike tie; if all do, none is."""
    written = pl.col("value").map_elements(lambda value: float(digits.number(value)), pl.Float64)
    sign = pl.when(pl.col("metric").is_in(LOWER_IS_BETTER)).then(-1).otherwise(1)
    numbers = numbers.with_columns(merit=written * sign)
    merit, rivals = pl.col("merit"), {*within, *PLACE, "metric", "sample", "test_images"}
    is_highest = (merit == merit.max().over(rivals)) & (merit > merit.min().over(rivals))
    is_accuracy = pl.col("task").is_in([name for name, task in TASKS.items() if task.predicts])
    return numbers.with_columns(mark=pl.when(is_highest, is_accuracy).then(pl.lit("highest")).otherwise("mark"))


def _titles(scores: Sequence[Score], axes: Sequence[str], *, headed: bool) -> dict[str, dict[str, str]]:
    """Return the title of each word of the axes of the rows, which are `headed`, or of the columns."""
    titles = {}
    for axis in axes:
        sharing: dict[str, list[Score]] = {}
        for score in scores:
            sharing.setdefault(score.word(axis), []).append(score)
        titles[axis] = {word: value_title(members, axis, headed=headed) for word, members in sharing.items()}
        titles[axis][_MEAN] = "Mean"
    if {"model", "method"} <= titles.keys():  # given scores have one name, which then stands as their method's
        titles["model"] |= {score["model"]: "-" for score in scores if score["method"] == GIVEN}
    return titles


def _notes(scores: Sequence[Score], axes: Sequence[str]) -> Iterator[str]:
    """Yield what a table of these scores along these axes does not show."""
    which = "The" if all(score.repeats for score in scores) else "Some"
    for score in (score for score in scores if score.repeats):
        splits = len(grouped(score.parts, ["split_seed"]))
        counts = {"splits": splits, "seeds": len(score.parts) // splits}
        yield f"{which} numbers are means over {' and '.join(f'{n} {noun}' for noun, n in counts.items() if n > 1)}"
    for axis in (axis for axis in varying_axes(scores, implied=["weighting"]) if axis not in (*axes, *TUNABLE)):
        words = dict.fromkeys(filter(None, (score.word(axis) for score in scores)))
        yield f"The numbers differ in {axis} ({', '.join(words)}), which the table does not show"
    for (dataset, _), members in grouped((s for s in scores if s.values), ("dataset", "split_seed")).items():
        if len({score.test_images for score in members}) > 1:
            yield f"The numbers for {dataset} are not all of the same test images"
    if lacking := sum(not score.values for score in scores):
        yield f"The table lacks {counted(lacking, 'result')} that failed or did not run"


def _quoted_numbers(path: Path, ours: Sequence[Number]) -> tuple[list[Number], list[str]]:
    """Return the figures of a user's file that belong in a table, and notes on how the file was read.

    Each is a copy of the one of `ours` that it stands beside, with its own `value` and `method`. Its `source` has
    the name and the citation behind that label.

    Raises:
        InputError: If the file is malformed, contradicts itself, has no figure for the table, or leaves it open how
            a figure is defined.
    """
    require_file(path, "the published figures")
    sheet = SheetReader(path, _QUOTED, optional=["world", "evaluator"]).read()
    hosts: dict[tuple[str, str], dict[str, Number]] = {}
    for number in ours:
        for name in (number["dataset"], number["dataset_title"]):
            hosts.setdefault((plain_heading(name), number["metric"]), {}).setdefault(number["world"], number)
    figures: dict[tuple[str, ...], Number] = {}
    spellings, cites, skipped = dict[str, str](), dict[str, dict[str, None]](), Counter[str]()
    for place, values in sheet.rows:
        row, where = {name: values[column] for name, column in sheet.places.items()}, f"{path}, {place}"
        if not row["method"]:
            raise InputError(f"{where}: the method has no name.")
        host = "no value" if row["value"].lower() in _BLANK else _host(row, hosts, where)
        if isinstance(host, str):
            skipped[host] += 1
            continue
        method = spellings.setdefault(tidy_label(row["method"]).casefold(), row["method"])
        cites.setdefault(method, {})[row["cite"]] = None
        figure = host | {"method": method, "value": _percent(row["value"], where)}
        if figures.setdefault((method, host["dataset"], host["world"], host["metric"]), figure) != figure:
            raise InputError(f"{where}: an earlier row gives {method} another {host['metric']} on {row['dataset']}.")
    account = [item for why, count in skipped.items() for item in unused_rows(count, why)]
    if not figures:
        raise InputError(
            f"{path}: none of its figures belongs in this table. Change --metric, or the file. "
            f"Not used: {'; '.join(unused_lines(account))}"
        )
    account += [Item("column", h, Use.UNUSED) for n, h in enumerate(sheet.header) if n not in sheet.places.values()]
    numbers = []
    for (name, *_), figure in figures.items():
        cite = ", ".join(filter(None, cites[name]))
        label = f"{name} [{cite}] (quoted)" if cite else f"{name} (quoted)"
        numbers.append(figure | {"method": label, "source": (name, cite), "low": None, "high": None, "spread": None})
    return numbers, [*sheet.warnings, *(f"Not used of {path}: {line}" for line in unused_lines(account))]


def _host(row: Mapping[str, str], hosts: Mapping[tuple[str, str], Mapping[str, Number]], where: str) -> Number | str:
    """Return our number of the same dataset, world and definition as a quoted row, or else why there is none."""
    metric, world, evaluator = (row.get(name, "").lower() for name in ("metric", "world", "evaluator"))
    for name, given, known in (("world", world, WORLDS), ("evaluator", evaluator, _EVALUATORS)):
        if given and given not in known:
            raise InputError(f"{where}: unknown {name} {row[name]!r}. {suggest(given, known)}")
    dataset, (name, at, k) = plain_heading(row["dataset"]), metric.partition("@")
    if name in _TWO_DEFINITIONS:
        meanings = {each: name + suffix + at + k for each, suffix in _EVALUATORS.items()}
        if not evaluator and any((dataset, meaning) in hosts for meaning in meanings.values()):
            raise InputError(
                f"{where}: `{metric}` has two definitions. Most papers use the field's evaluator: for theirs, write "
                f"`{meanings['field']}` here and in --metric. For a figure of orch or of the paper that it follows, "
                "add a column `evaluator` that says `orch`."
            )
        metric = meanings.get(evaluator, metric)
    worlds = hosts.get((dataset, metric), {})
    if not world and any(worlds):
        raise InputError(f"{where}: say which world this figure is of. Add a column `world` with `open` or `closed`.")
    lacking = f"the table has no {metric} of {row['dataset']}" + (f" in the {world} world" if worlds else "")
    return worlds.get(world) or worlds.get("") or lacking


def _percent(text: str, where: str) -> float:
    """Return the percentage in a cell."""
    try:
        value = float(text.removesuffix("%").replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value <= 100:
        raise InputError(f"{where}: the value must be a percentage from 0 to 100, not {text!r}.")
    if 0 < value <= 1 and not text.endswith("%"):
        raise InputError(f"{where}: {text} may be a fraction. If it is, write {100 * value:g}; if not, write {text}%.")
    return value
