"""The account that a reader gives of a user's input: what it used, and what it left.

A reader only lists items. `settle` decides that an undecided one stops the run, and `unused_lines` words the others.
"""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from tasks.errors import InputError, first_few


class Use(StrEnum):
    """What became of an item. An undecided one could change a number, so the user has to say what it is."""

    USED = "used"
    UNUSED = "unused"
    UNDECIDED = "undecided"


class Item(NamedTuple):
    """One thing that the user gave.

    Attributes:
        kind: A noun such as `table`, `column`, `rows`, `file` or `key`.
        name: Its name, or for rows their number.
        use: What became of it.
        detail: What it was used as, or why it was left. For an undecided item, the doubt and what to write.
    """

    kind: str
    name: str
    use: Use
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.name} {self.kind}" if self.kind in ("row", "rows") else f"the {self.kind} {self.name!r}"


def unused_rows(count: int, why: str) -> list[Item]:
    """Return the item for so many rows that are left out, or nothing if there are none."""
    return [Item("row" if count == 1 else "rows", f"{count:,}", Use.UNUSED, why)] if count else []


def settle(origin: object, account: Iterable[Item]) -> None:
    """Raise an `InputError` that lists the undecided items of the input at `origin`, if there are any."""
    if doubts := list(dict.fromkeys(f"{item} {item.detail}" for item in account if item.use is Use.UNDECIDED)):
        raise InputError(f"{origin}: {doubts[0]}" + (f" Also:{first_few(doubts[1:])}" if len(doubts) > 1 else ""))


def unused_lines(account: Sequence[Item], *, limit: int = 5) -> list[str]:
    """Name the unused items, with one line for each kind and reason."""
    groups: dict[tuple[str, str], list[Item]] = {}
    for item in dict.fromkeys(item for item in account if item.use is Use.UNUSED):
        groups.setdefault((item.kind, item.detail), []).append(item)
    lines = []
    for (kind, why), items in groups.items():
        names = ", ".join(repr(item.name) for item in items[:limit])
        more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
        what = f"the {kind}s {names}{more}" if len(items) > 1 else str(items[0])
        lines.append(f"{what} ({why})" if why else what)
    return lines
