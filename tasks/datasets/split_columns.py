"""Noticing a column that gives a table's split under a heading that is not recognised."""

import re
from collections import Counter
from collections.abc import Sequence

from tasks.datasets.records import SPLIT_NAMES
from tasks.datasets.row_filter import plain_value

_MOST_FOLDS = 20
_SPLIT_WORDS = re.compile(r"\b(splits?|k?folds?|partition)\b")
_SIDE_WORDS = re.compile(r"\b(is)?(train(ing)?|test(ing)?|val(id(ation)?)?|eval(uation)?|dev|h[oe]ld ?out)(set)?\b")
_YES_AND_NO = ({"1", "0"}, {"true", "false"}, {"yes", "no"}, {"y", "n"}, {"t", "f"}, {"x", ""})


def split_advice(heading: str, cells: Sequence[str]) -> str | None:
    """Return the keys that would make a column the split if it looks like one, and otherwise None."""
    counts = Counter(cells)
    values, key = set(map(plain_value, counts)), f"`columns: {{split: {heading}}}`"
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", heading)).lower()
    if 2 * sum(count for cell, count in counts.items() if plain_value(cell) in SPLIT_NAMES) > len(cells):
        return key
    if _SIDE_WORDS.search(words) and values in _YES_AND_NO:
        yes = next(value for value in values if value in ("1", "true", "yes", "y", "t", "x"))
        sides = ("train", "test") if "train" in words else ("test", "train")
        return f"{key} and `splits: {{'{yes}': {sides[0]}, '{min(values - {yes})}': {sides[1]}}}`"
    is_named = _SPLIT_WORDS.search(words) or len(_SIDE_WORDS.findall(words)) > 1
    return key if is_named and 1 < len(values) <= _MOST_FOLDS else None
