"""The schema of an entry under a sweep file's `methods`: a method of the user's own, with its options."""

import json
import os
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from orchestrator.sweepfile.search_space import Listed, number_or_tuned
from tasks.plugins import as_reference
from tasks.spec import NamedSpec, Spec, locate, one_of, typed
from tasks.study.axis import Tuned
from tasks.study.methods import GIVEN, METHODS, OPTION, OwnMethod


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


def _plain(given: Any) -> Any:
    if not isinstance(given, bool | int | float | str):
        raise ValueError(f"a value to try must be a number, a word, true or false, but found {given!r}")
    return given


_Value = Annotated[Any, AfterValidator(_plain)]


class _Each(Spec):
    each: Listed[_Value]


class MethodSpec(NamedSpec):
    """A user's method, whose class is made as `plugin(**options)`.

    Attributes:
        plugin: The class, as `module:Class`.
        options: Its keyword arguments. One that is `{tune: ...}` is chosen on validation data, and one that is
            `{each: [...]}` is an axis.
        prompts: The kinds of prompt whose embeddings it reads.
        seed: The seed of its random numbers, or several with which to repeat it.
    """

    plugin: Annotated[str, AfterValidator(_reference)]
    options: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it
    prompts: Annotated[
        tuple[Annotated[str, one_of(("pair", "attr", "obj"))], ...],
        BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
    ] = ()
    seed: Listed[Annotated[int, Field(ge=0, le=2**32 - 1)]] = (0,)

    @field_validator("options")
    @classmethod
    def _type_options(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        def value(given: Any) -> Any:
            _refuse_paths(given, info)
            if isinstance(given, dict) and "tune" in given:
                return number_or_tuned(_Value).func(given, info)  # type: ignore[call-arg]
            return _Each.model_validate(given) if isinstance(given, dict) and "each" in given else given

        return {name: value(typed(given)) for name, given in options.items()}

    def own_method(self) -> OwnMethod:
        """Return what all the method's cells have in common, in the form that travels with an evaluation."""
        fixed = {name: value for name, value in self.options.items() if not isinstance(value, Tuned | _Each)}
        seed = self.seed[0] if len(self.seed) == 1 else 0
        return OwnMethod(self.plugin, json.dumps(fixed, sort_keys=True), tuple(sorted(set(self.prompts))), seed)

    def asked(self) -> dict[str, tuple[Any, ...]]:
        """Return the values of each setting in which the method's cells differ. A tuned one has a single `Tuned`."""
        varied = {OPTION + name: value for name, value in self.options.items() if isinstance(value, Tuned | _Each)}
        asked = {name: value.each if isinstance(value, _Each) else (value,) for name, value in sorted(varied.items())}
        return asked | {"method_seed": self.seed} if len(self.seed) > 1 else asked
