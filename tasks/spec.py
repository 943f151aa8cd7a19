"""The base class of every validated record in a sweep file, and the value types that the records share."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from tasks.errors import suggest

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^{}]*))?\}")
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class UnknownKeyError(ValueError):
    """A record in a sweep file contains a key that its schema does not define."""

    def __init__(self, key: str, known: Iterable[str]) -> None:
        super().__init__(f"unknown key {key!r}. {suggest(key, known)}")
        self.key = key


class Unquoted(str):
    """A string that was written without quotes, and so may stand for a number or a boolean."""

    __slots__ = ()


def typed(given: Any) -> Any:
    """Convert a value that has no schema, including the values inside lists and mappings.

    Unquoted numbers become `int` or `float`, unquoted `true` and `false` become `bool`, and other text stays text.
    """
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


class NamedSpec(Spec):
    """A model's or a dataset's entry. `display_name` is its name in the tables of `orch table`."""

    display_name: Annotated[str, Field(min_length=1)] | None = None

    def definition(self) -> dict[str, Any]:
        """Return the keys that can affect a result and are not at their defaults, as JSON values."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"display_name"})


def one_of(choices: Iterable[str], aliases: Mapping[str, str] | None = None) -> AfterValidator:
    """Return a validator that accepts a name from `choices` or `aliases`, in any letter case."""

    def check(given: str) -> str:
        name = given.strip().lower()
        name = (aliases or {}).get(name, name)
        if name not in choices:
            raise ValueError(f"unknown value {given!r}. {suggest(given, choices)}")
        return name

    return AfterValidator(check)


def expand(text: str) -> str:
    """Replace `${VAR}` and `${VAR:-default}` in `text` with the values of environment variables."""

    def value(match: re.Match[str]) -> str:
        name, default = match.groups()
        if not os.environ.get(name) and default is None:
            raise ValueError(f"the variable {name} is not set. Export it, or give a default: ${{{name}:-some/folder}}")
        return os.environ.get(name) or default

    return _VARIABLE.sub(value, text)


def locate(text: str, info: ValidationInfo) -> Path:
    """Return the absolute path for a path written in a sweep file, expanding variables and `~`.

    A relative path starts from the sweep file's folder, which is `folder` in the validation context.
    """
    if not text.strip() or "\0" in text:
        raise ValueError("expected a path")
    folder = (info.context or {}).get("folder", Path.cwd())
    return folder / os.path.expanduser(expand(text).replace("\\", "/"))  # noqa: PTH111 - an unknown ~user stays


def _as_path(given: Any, info: ValidationInfo) -> Path:
    if not isinstance(given, str | Path):
        raise ValueError("expected a path; put it in quotes if it starts with a brace or a bracket")
    return locate(str(given), info)


SweepPath = Annotated[Path, BeforeValidator(_as_path)]
