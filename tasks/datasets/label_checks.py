"""Finding the values that mean "no label", and the labels that are probably one label typed in two ways."""

import re
import unicodedata
from collections.abc import Collection, Iterator

from tasks.account import Item, Use
from tasks.datasets.labels import Labels

# What pandas, databases and spreadsheets write into an empty cell. `NA` and `None` are real labels too often.
_NO_VALUE = re.compile(r"nan|<na>|n/a|null|\\n|#(n/a|ref!|value!|div/0!|name\?|null!|num!)", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0)?")
_STRAY_AT_ENDS = re.compile(r"""^[\s,;:!?'"`*_“”\u2018\u2019]+|[\s.,;:!?'"`*_“”\u2018\u2019]+$""")
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[\s._\u2010-\u2014-]+(?=[^\W\d_])")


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


def near_twins(labels: Labels) -> Iterator[Item]:
    """Yield a doubt about each label that differs from another only by stray punctuation.

    Marks that carry meaning, as in `A+` and `A-` or in `1.5` and `15`, are not stray.
    """
    for kind, names in (("attribute", labels.attrs), ("object", labels.objs)):
        first: dict[str, str] = {}
        for name in names:
            plain = _STRAY_AT_ENDS.sub("", unicodedata.normalize("NFKC", name).lower())
            plain = number[1] if (number := _WHOLE_NUMBER.fullmatch(plain)) else _BETWEEN_WORDS.sub(" ", plain)
            if plain and (other := first.setdefault(plain, name)) != name:
                fix = "Spell them alike or, if they are two labels, set `labels_as_written: true`."
                yield Item(kind, name, Use.UNDECIDED, f"differs from {other!r} only by punctuation. {fix}")
