"""What a check has found."""

from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    """Whether something is in order, deserves a look, or would stop or cripple a sweep."""

    OK = "ok"
    WARNING = "warning"
    PROBLEM = "PROBLEM"


@dataclass(frozen=True)
class Finding:
    """One statement. That of a problem also says how to mend it."""

    level: Level
    text: str
