"""The checks of `orch doctor`. They take seconds, download no weights, and embed nothing."""

from typing import Literal

# A level and a statement. A problem would stop or cripple a sweep, and its statement also says how to fix it.
Finding = tuple[Literal["ok", "warning", "PROBLEM"], str]
