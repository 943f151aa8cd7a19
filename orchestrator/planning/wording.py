"""Turns a cell's settings into short phrases for labels, tables and `--only`."""

from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

from tasks.study.axes import AXES
from tasks.study.axis import Values
from tasks.study.methods import method_entry, options_of
from tasks.study.settings import has_given_scores, is_zero_shot

TUNED = "tuned"


def cell_words(cell: Values, name: str) -> str:
    """Return `setting_words` for a cell's value of an axis. Given scores have none, as orch did not fit them."""
    return "" if has_given_scores(cell) else setting_words(name, cell.get(name))


def setting_words(name: str, value: Any) -> str:
    """Return a phrase for the value of an axis, or for another number that was chosen on validation data.

    The phrase is empty if the value is the usual one or has no effect.
    """
    if name == "weighting" and value is None:
        return "zero-shot"
    if name in AXES:
        return AXES[name].spoken(value)
    return "" if value is None else f"{name} {format(value, 'g') if isinstance(value, float) else _word(value)}"


def label_parts(settings: Values) -> list[str]:
    """Return the parts of a cell's label that name its settings. Tunable numbers are not among them."""
    parts = []
    for name, axis in AXES.items():
        if not axis.tunable and (words := cell_words(settings, name)):
            parts.append(words if axis.label is None else axis.label.format_map(settings))
    return parts + [f"{name}={_word(settings[name])}" for name in options_of(settings) if settings[name] is not None]


def option_word(values: Values, key: str) -> str:
    """Return a cell's or a result's value of a key as `--only` takes it, or nothing if the key does not apply."""
    value = values[key]
    if key in values.get("tuned", ()):
        return TUNED
    if value is not None:
        return _word(value)
    if key not in AXES:
        return ""
    if any(axis.name == key for axis in method_entry(values.get("method")).hyperparameters):
        return TUNED
    return "" if "weighting" in values and is_zero_shot(values) else AXES[key].no_limit or ""


def _word(value: Any) -> str:
    """Return a value as a sweep file would have it."""
    if isinstance(value, bool):
        return str(value).lower()
    return format(value, ".12g") if isinstance(value, float) else str(value)


def aligned_settings(cells: Sequence[Values], names: Sequence[str]) -> list[str]:
    """Return a line of settings for each cell's description, in columns. A column without words takes no room."""
    shown = ({**cell, **dict.fromkeys(cell["tuned"], TUNED)} for cell in cells)
    rows = [[cell_words(cell, name) for name in names] for cell in shown]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = ([set_cell_size(word, width) for word, width in zip(row, widths, strict=True) if width] for row in rows)
    return [" ".join(words).rstrip() for words in lines]
