"""The schema of an entry under a sweep file's `methods`: a method of the user's own, with its options."""

import json
import os
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from orchestrator.sweepfile.search_space import number_or_tuned
from tasks.plugins import as_reference
from tasks.spec import NamedSpec, locate, one_of, typed
from tasks.study.axis import Tuned
from tasks.study.methods import GIVEN, METHODS, OwnMethod


def _reference(given: str) -> str:
    if (reference := as_reference(given)) is None:
        raise ValueError(f"expected module:Class, as in mine:Network, but found {given!r}")
    return reference


def _free_name(name: str) -> str:
    if name.lower() in (*METHODS, GIVEN) or ":" in name or name != name.strip():
        raise ValueError(f"{name!r} cannot name a method of your own. Choose one that orch lacks, with no colon")
    return name


def _refuse_paths(given: Any, info: ValidationInfo) -> None:
    """Refuse an option that names a file, or a folder by a path with a slash, at any depth."""
    if isinstance(given, dict | list):
        for part in given.values() if isinstance(given, dict) else given:
            _refuse_paths(part, info)
    elif (
        isinstance(given, str)
        and given.strip()
        and (os.path.exists if "/" in given else os.path.isfile)(locate(given, info))
    ):
        raise ValueError(
            f"{given!r} is a file or a folder, and the cache would not notice a change to it. Give its values"
        )


MethodName = Annotated[str, Field(min_length=1), AfterValidator(_free_name)]


class MethodSpec(NamedSpec):
    """A user's method, whose class is made as `plugin(**options)`.

    Attributes:
        plugin: The class, as `module:Class`.
        options: Its keyword arguments. One that is `{tune: ...}` is chosen on validation data.
        prompts: The kinds of prompt whose embeddings it reads.
        seed: The seed of its random numbers.
    """

    plugin: Annotated[str, AfterValidator(_reference)]
    options: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it
    prompts: Annotated[
        tuple[Annotated[str, one_of(("pair", "attr", "obj"))], ...],
        BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
    ] = ()
    seed: Annotated[int, Field(ge=0, le=2**32 - 1)] = 0

    @field_validator("options")
    @classmethod
    def _type_options(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        def value(given: Any) -> Any:
            if isinstance(given, dict) and "tune" in given:
                return number_or_tuned(int | float).func(given, info)  # type: ignore[call-arg]
            _refuse_paths(given, info)
            return given

        return {name: value(typed(given)) for name, given in options.items()}

    def own_method(self) -> OwnMethod:
        """Return the entry in the form that travels with an evaluation."""
        tuned = {name: value.tune for name, value in self.options.items() if isinstance(value, Tuned)}
        fixed = json.dumps({name: value for name, value in self.options.items() if name not in tuned}, sort_keys=True)
        return OwnMethod(self.plugin, fixed, tuple(tuned.items()), tuple(sorted(set(self.prompts))), self.seed)
