"""A cell's settings in a few words."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

CHOICES = ("geometry", "weighting", "whitening", "base_point", "source", "shots", "feasibility")
SETTINGS = (*CHOICES, "temperature", "shrinkage", "strength", "gls_shrinkage", "seed")
TUNED = "tuned"


def shown_settings(cell: Mapping[str, Any]) -> dict[str, Any]:
    """A described cell, with `TUNED` for each number that is."""
    return {**cell, **dict.fromkeys(cell["tuned"], TUNED)}


def telling_apart(cells: Sequence[Mapping[str, Any]]) -> list[str]:
    """The settings in which cells differ, leaving out a number that follows from the model and the other settings."""

    def kinds(names: Sequence[str]) -> int:
        return len({tuple(cell[name] for name in names) for cell in cells})

    axes = [name for name in CHOICES if len({setting_words(name, cell[name]) for cell in cells}) > 1]
    count = kinds(["model", *axes])
    return axes + [name for name in SETTINGS if name not in CHOICES and kinds(["model", *axes, name]) > count]


def setting_words(name: str, value: Any) -> str:
    """Words that need no heading. There are none for what does not apply or is switched off."""
    match name, value:
        case "weighting", None:
            return "zero-shot"
        case (_, None) | ("whitening" | "feasibility", "none") | ("base_point", "weighted") | ("source", "images"):
            return ""
        case "feasibility", _:
            return "feasible"
        case "source", _:
            return "from texts"
        case "shots", _:
            return f"{value}-shot"
        case "whitening", _:
            return "whitened"
        case "base_point", _:
            return f"{value} base"
        case "geometry" | "weighting", _:
            return value
    return f"{name} {value if value == TUNED else format(value, 'g')}"


def aligned_settings(cells: Iterable[Mapping[str, Any]], names: Sequence[str] = SETTINGS) -> list[str]:
    """One line for each cell, with the words of each setting under each other."""
    rows = [[setting_words(name, cell[name]) for name in names] for cell in cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        " ".join(word.ljust(width) for word, width in zip(row, widths, strict=True) if width).rstrip() for row in rows
    ]
