"""Reads the figures that a user quotes from other papers, and checks that they are comparable with a table's own."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from orchestrator.report.pivot import Number
from tasks.account import Item, Use, unused_lines, unused_rows
from tasks.datasets.labels import tidy_label
from tasks.datasets.sheet import SheetReader, plain_heading
from tasks.errors import InputError, suggest
from tasks.study.tasks import WORLDS
from tasks.textfile import require_file

_COLUMNS = {"method": (), "dataset": (), "metric": (), "value": (), "cite": ("citation",), "world": (), "evaluator": ()}
_BLANK = ("", "-", "\N{EN DASH}", "\N{EM DASH}", "n/a")
# The field's evaluator defines these otherwise than orch and its paper do. Its own are `seen_field` and so on.
_TWO_DEFINITIONS = ("seen", "unseen", "hm", "auc")
_EVALUATORS = {"field": "_field", "orch": ""}


def quoted_numbers(path: Path, ours: Sequence[Number]) -> tuple[list[Number], list[str]]:
    """Return the figures of a user's file that belong in a table, and notes on how the file was read.

    Each is a copy of the one of `ours` that it stands beside, with its own `value` and `method`. Its `source` has
    the name and the citation behind that label.

    Raises:
        InputError: If the file is malformed, contradicts itself, has no figure for the table, or leaves it open how
            a figure is defined.
    """
    require_file(path, "the published figures")
    sheet = SheetReader(path, _COLUMNS, optional=["world", "evaluator"]).read()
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
