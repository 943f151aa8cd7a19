"""Finding the cells of a table that hold several labels, as annotation tools export them."""

import re
from collections.abc import Collection

_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\(['\"].*\)", re.DOTALL)
# A quoted text, and the colon that follows it if it is the key of a mapping.
_QUOTED = re.compile(r"""(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)')(\s*:)?""")
_SEPARATOR = re.compile(r"[,;|#\n]")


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
