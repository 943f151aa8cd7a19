"""Keeping users' text from acting on a terminal."""

import re
from typing import TextIO

from rich.console import Console

# Control characters, those that reorder a line, and halves of a character that no encoding can write.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """One line, with each control character spelled out."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def inert_lines(text: str) -> str:
    """The same for a message of several lines."""
    return "\n".join(map(inert, text.split("\n")))


def make_console(*, stderr: bool = False, file: TextIO | None = None, width: int | None = None) -> Console:
    """A console that finds no markup or emoji codes in what it prints."""
    return Console(stderr=stderr, file=file, width=width, markup=False, emoji=False, highlight=False)
