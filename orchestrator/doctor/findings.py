"""The findings that the checks of `orch doctor` report."""

from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    """A finding's severity: all is well, something deserves a look, or something would stop or cripple a sweep."""

    OK = "ok"
    WARNING = "warning"
    PROBLEM = "PROBLEM"


@dataclass(frozen=True)
class Finding:
    """One statement in the doctor's report. The text of a problem also says how to fix it."""

    level: Level
    text: str
