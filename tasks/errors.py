"""The errors that users can fix themselves, and functions that help to word their messages."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(Exception):
    """A mistake in what the user supplied. The message names the file, the place, the cause and the fix."""


class MissingInputError(InputError):
    """An input file does not exist. A dry run continues without the file."""


class NotFetchedError(MissingInputError):
    """A dataset of the Hugging Face Hub is not on this machine, and downloading it was not allowed."""


class WeightsError(Exception):
    """A model's weights cannot be obtained or used. Only that model's cells fail."""


class NotDownloadedError(WeightsError):
    """A model's weights are not on this machine, and downloading them was not allowed."""


class DownloadError(Exception):
    """A file cannot be downloaded, or the downloaded file is not the expected one."""


class LimitError(Exception):
    """Work exceeded its time limit or its limit on attempts."""


class NumericalError(ArithmeticError):
    """No reliable result can be computed from the data, for example because a mean does not converge."""


class PluginError(Exception):
    """A plug-in failed in a process of its own. The message describes the error there."""


def describe_error(error: BaseException) -> str:
    """Return an error's message, after the name of its type unless it was worded for users."""
    error = getattr(error, "cause", None) or error  # Ray wraps a worker's error
    is_worded = isinstance(error, InputError | WeightsError | NumericalError | LimitError | PluginError)
    return str(error) if is_worded else f"{type(error).__name__}: {error}"


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return "Did you mean ...? " for the choice closest to `word`, or an empty string if no choice is close."""
    names = {name.lower(): name for name in choices}
    found = difflib.get_close_matches(word.lower(), names, n=1)
    return f"Did you mean {names[found[0]]!r}? " if found else ""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a hint that lists `choices`, after suggesting the one closest to `word` if any is close."""
    names = list(choices)
    return f"{nearest(word, names)}Choose from: {', '.join(names)}."


def first_few(items: Sequence[str], *, limit: int = 10) -> str:
    """Return the first `limit` items on one indented line each, followed by a count of the rest."""
    lines = list(items[:limit])
    if len(items) > limit:
        lines.append(f"... and {len(items) - limit:,} more")
    return "".join(f"\n  {line}" for line in lines)


def counted(count: int, noun: str) -> str:
    """Return the count with its noun in the singular or plural, such as `1 image` or `1,200 images`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message without its full stop, or the error's type if it has no message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
