"""The base of every validated record in a sweep file, and the kinds of value that they share."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator

from tasks.errors import suggest

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^{}]*))?\}")
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class UnknownKeyError(ValueError):
    """A key that its record does not have."""

    def __init__(self, key: str, known: Iterable[str]) -> None:
        super().__init__(f"unknown key {key!r}. {suggest(key, known)}")
        self.key = key


class Unquoted(str):
    """A value that stood without quotes, and so may mean a number or a switch."""

    __slots__ = ()


def typed(given: Any) -> Any:
    """What a value means where no schema tells: unquoted numbers, `true` and `false` are such, and the rest is text."""
    if isinstance(given, dict):
        return {key: typed(value) for key, value in given.items()}
    if isinstance(given, list):
        return list(map(typed, given))
    if not isinstance(given, Unquoted):
        return given
    if _NUMBER.fullmatch(given):
        return int(given) if given.lstrip("+-").isdigit() else float(given)
    return {"true": True, "false": False}.get(given.lower(), str(given))


class Spec(BaseModel):
    """An immutable record that refuses unknown keys. A key without a value takes its default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in cls.model_fields:
                raise UnknownKeyError(key, cls.model_fields)
        return {key: value for key, value in given.items() if value is not None}


def one_of(choices: Iterable[str], aliases: Mapping[str, str] | None = None) -> AfterValidator:
    """A validator for a name from `choices`, in any letter case."""

    def check(given: str) -> str:
        name = given.strip().lower()
        name = (aliases or {}).get(name, name)
        if name not in choices:
            raise ValueError(f"unknown value {given!r}. {suggest(given, choices)}")
        return name

    return AfterValidator(check)


def expand(text: str) -> str:
    """Fill in `${VAR}` and `${VAR:-default}`."""

    def value(match: re.Match[str]) -> str:
        name, default = match.groups()
        if not os.environ.get(name) and default is None:
            raise ValueError(f"the variable {name} is not set. Export it, or give a default: ${{{name}:-some/folder}}")
        return os.environ.get(name) or default

    return _VARIABLE.sub(value, text)


def locate(text: str, info: ValidationInfo) -> Path:
    """The absolute path that `text` means in the sweep file whose `folder` is in the validation context."""
    if not text.strip() or "\0" in text:
        raise ValueError("expected a path")
    folder = (info.context or {}).get("folder", Path.cwd())
    return folder / os.path.expanduser(expand(text).replace("\\", "/"))  # noqa: PTH111 - an unknown ~user stays


def _as_path(given: Any, info: ValidationInfo) -> Path:
    if not isinstance(given, str | Path):
        raise ValueError("expected a path; put it in quotes if it starts with a brace or a bracket")
    return locate(str(given), info)


SweepPath = Annotated[Path, BeforeValidator(_as_path)]
