"""The errors that users can mend themselves, and help in wording them."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(Exception):
    """A mistake in what the user supplied. The message names the file, the place, the cause and the fix."""


class MissingInputError(InputError):
    """A file that is not there. A dry run goes on without it."""


class WeightsError(Exception):
    """A model's weights cannot be had or used. Only that model's cells fail."""


class NotDownloadedError(WeightsError):
    """A model's weights are not on this machine, and downloading them was not allowed."""


class DownloadError(Exception):
    """A file cannot be had from its address, or is not the right one."""


class LimitError(Exception):
    """Work took more time, or more attempts, than it may."""


class NumericalError(ArithmeticError):
    """The data admits no trustworthy answer, as when a mean does not converge."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """A question that offers the nearest of `choices`, with a space after it; or nothing if none is near."""
    names = list(choices)
    found = difflib.get_close_matches(word.lower(), names, n=1) or difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {found[0]!r}? " if found else ""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, and lists them."""
    names = list(choices)
    return f"{nearest(word, names)}Choose from: {', '.join(names)}."


def first_few(items: Sequence[str], *, limit: int = 10) -> str:
    """One indented line for each of the first items, and a count of the rest."""
    lines = [*items[:limit], *([f"... and {len(items) - limit:,} more"] if len(items) > limit else [])]
    return "".join(f"\n  {line}" for line in lines)


def counted(count: int, noun: str) -> str:
    """`1 image`, `1,200 images`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_line(error: BaseException) -> str:
    """The start of an error's message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
