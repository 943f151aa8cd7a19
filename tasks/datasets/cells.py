"""Telling what a table's cells mean: no value, several labels, a split, or the id of a patient or a product."""

import re
import unicodedata
from collections.abc import Collection

import polars as pl

from tasks.datasets.labels import tidy_label
from tasks.datasets.records import SPLIT_NAMES, mapped

# What pandas, databases and spreadsheets write into an empty cell. `NA` and `None` are real labels too often.
_NO_VALUE = re.compile(r"nan|<na>|n/a|null|\\n|#(n/a|ref!|value!|div/0!|name\?|null!|num!)", re.IGNORECASE)
_NO_GROUP = ("na", "none", "unknown", "missing", "-", "?", "-1")
_WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0)?")
_STRAY_AT_ENDS = re.compile(r"""^[\s,;:!?'"`*_“”\u2018\u2019]+|[\s.,;:!?'"`*_“”\u2018\u2019]+$""")
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[\s._\u2010-\u2014-]+(?=[^\W\d_])")

_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\(['\"].*\)", re.DOTALL)
# A quoted text, and the colon that follows it if it is the key of a mapping.
_QUOTED = re.compile(r"""(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)')(\s*:)?""")
_SEPARATOR = re.compile(r"[,;|#\n]")

_MOST_FOLDS = 20
_SPLIT_WORDS = re.compile(r"\b(splits?|k?folds?|partition)\b")
_SIDE_WORDS = re.compile(r"\b(is)?(train(ing)?|test(ing)?|val(id(ation)?)?|eval(uation)?|dev|h[oe]ld ?out)(set)?\b")
_YES_AND_NO = ({"1", "0"}, {"true", "false"}, {"yes", "no"}, {"y", "n"}, {"t", "f"}, {"x", ""})

_ID_WORDS = re.compile(
    r"\b((group|patient|subject|participant|person|individual|identity|donor|animal|case|study|exam|visit|series|scan"
    r"|lesion|specimen|slide|product|item|listing|sku|asin|mrn|video|clip|sequence|track|scene|session|shoot)s?"
    r" ?(id|no|nr|num|number|code|key|name|ref|idx|index)?|(p|s|u|uu|gu)?ids?)$"
)
_ID_VALUE, _LEAST_IDS = r"^([[:alpha:]]+[-_]?\d+|[[:xdigit:]-]{16,})$", 8  # such as `P017`, or a hash


def plain_value(value: str) -> str:
    """Return a value as it is compared: in lower case, and without the `.0` that pandas adds to whole numbers."""
    return tidy_label(value).lower().removesuffix(".0")


def unpunctuated(value: str) -> str:
    """Return a value without stray punctuation. Marks with a meaning, as in `A+`, `-1` and `1.5`, are not stray."""
    plain = _STRAY_AT_ENDS.sub("", unicodedata.normalize("NFKC", value).lower())
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(plain)) else _BETWEEN_WORDS.sub(" ", plain)


def non_labels(cells: Collection[str]) -> set[str]:
    """Return those of a column's distinct cells that mean "no label".

    -1 is one of them among codes that count from 0, but not beside 1 alone, where it means "no".
    """
    found = {cell for cell in cells if not cell or _NO_VALUE.fullmatch(cell)}
    numbers = {cell: int(match[1]) for cell in cells if len(cell) < 20 and (match := _WHOLE_NUMBER.fullmatch(cell))}
    are_codes = len(numbers) == len(cells) - len(found) and min(numbers.values(), default=0) == -1
    if are_codes and set(numbers.values()) != {-1, 1}:
        found |= {cell for cell, number in numbers.items() if number == -1}
    return found


def group_name(cell: str, *, as_written: bool = False) -> str | None:
    """Return one spelling of a group's name, so that `P1` is `p1` and `007` is `7.0`. A missing value gives None."""
    name = plain_value(cell)
    if not name or (not as_written and (name in _NO_GROUP or _NO_VALUE.fullmatch(name))):
        return None
    return name.lstrip("0") or "0" if name.isdecimal() else name


def labels_in(cells: Collection[str]) -> dict[str, list[str]]:
    """Return the labels that each of a column's distinct cells holds.

    A cell may be a list, as in `["red", "blue"]` or `{"choices": ["red"]}`. Text with separators, as in `red; blue`,
    counts as a list if one of its parts is also a label by itself. Other text, such as `salt, coarse`, is one label.
    """
    listed = {cell: _items(cell) for cell in cells}
    alone = {labels[0].lower() for labels in listed.values() if len(labels) == 1}

    def separated(label: str) -> list[str]:
        parts = [part.strip() for part in _SEPARATOR.split(label) if part.strip()]
        return parts if len(parts) > 1 and any(part.lower() in alone for part in parts) else [label]

    return {cell: separated(labels[0]) if len(labels) == 1 else labels for cell, labels in listed.items()}


def _items(cell: str) -> list[str]:
    """Return the items of a list or mapping as JSON, Python or NumPy prints one, or else the cell itself."""
    if not _BRACKETED.fullmatch(cell):
        return [cell]
    if quoted := _QUOTED.findall(cell):
        return [re.sub(r"\\(['\"\\/])", r"\1", double or single) for double, single, colon in quoted if not colon]
    parts = [part.strip() for part in cell[1:-1].split(",") if part.strip()]
    return [cell] if len(parts) == 1 else parts


def split_advice(heading: str, cells: pl.Series) -> str | None:
    """Return the keys that would make a column the split if it looks like one, and otherwise None."""
    plain = cells.drop_nulls().str.to_lowercase().str.strip_suffix(".0")
    values, words, key = set(plain.unique()), _words(heading), f"`columns: {{split: {heading}}}`"
    if 2 * plain.is_in(list(SPLIT_NAMES)).sum() > len(plain):
        return key
    if _SIDE_WORDS.search(words) and values in _YES_AND_NO:
        yes = next(value for value in values if value in ("1", "true", "yes", "y", "t", "x"))
        sides = ("train", "test") if "train" in words else ("test", "train")
        return f"{key} and `splits: {{'{yes}': {sides[0]}, '{min(values - {yes})}': {sides[1]}}}`"
    is_named = _SPLIT_WORDS.search(words) or len(_SIDE_WORDS.findall(words)) > 1
    return key if is_named and 1 < len(values) <= _MOST_FOLDS else None


def looks_like_groups(heading: str, cells: pl.Series, records: pl.DataFrame, *, makes_split: bool) -> bool:
    """Return whether a column of some `records` seems to name patients, products or the like.

    One that is headed `group` does, unless it merely numbers the pairs. If a split is about to be made, so does one
    whose heading or values are those of an id, and that has one value for several images.
    """
    is_group = bool(re.fullmatch(r"groups?( ?id)?", _words(heading)))
    has_ids = cells.n_unique() >= _LEAST_IDS and 2 * cells.str.contains(_ID_VALUE).sum() > len(cells)
    if not is_group and not (makes_split and (has_ids or _ID_WORDS.search(_words(heading)))):
        return False
    known = records.select("image", "attr", "obj", id=mapped(cells, group_name)).drop_nulls()
    is_shared = known.n_unique(["id", "image"]) > known.n_unique("id")
    return known.n_unique(["attr", "obj", "id"]) > known.n_unique(["attr", "obj"]) and (is_group or is_shared)


def _words(heading: str) -> str:
    """Return a heading's words in lower case, as in `patient id` for `PatientID`."""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", heading)).lower()
