"""The schema of an experiment, whose keys come from `tasks.study.axes`, and of the user's methods that it may name."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    TypeAdapter,
    ValidationInfo,
    create_model,
    field_validator,
)

from orchestrator.sweepfile.search_space import Listed, SearchSpec, number_or_tuned
from tasks.datasets.prompts import Prompts
from tasks.plugins import as_reference
from tasks.spec import NamedSpec, Spec, locate, one_of, typed
from tasks.study.axes import AXES
from tasks.study.axis import Asked, Axis, Choice, Tuned
from tasks.study.methods import GIVEN, METHODS, OPTION, OwnMethod
from tasks.study.settings import Evaluation
from tasks.study.tasks import TASKS, WORLDS

MAX_SEEDS = 100
MAX_K = 20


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


def _name_in(domain: Choice, given: str) -> str:
    """Return `given` in its usual spelling, if it is one of the names, or a plug-in or pattern that they allow."""
    if domain.takes_plugins and (reference := as_reference(given)):
        return reference
    if domain.pattern and re.fullmatch(domain.pattern, given.strip().lower()):
        return given.strip().lower()
    return one_of([*domain.names, *filter(None, [domain.example])], domain.aliases).func(given)  # type: ignore[call-arg]


def _method_name(given: str, info: ValidationInfo) -> str:
    """Accept a method of orch's, one that the sweep defines, or a user's `module:Class`."""
    defined = (info.context or {}).get("methods", ())
    return given if given in defined else _name_in(Choice((*METHODS, *defined), takes_plugins=True), given)


def _count_to_seeds(given: Any) -> Any:
    """Read a single number `n` as the seeds from 0 to `n - 1`."""
    count: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=1, le=MAX_SEEDS)])
    return given if isinstance(given, list | tuple) else list(range(count.validate_python(given)))


def _value_type(axis: Axis) -> Any:
    """Return the annotation that validates one value of an axis."""
    domain = axis.values
    if isinstance(domain, Choice):
        return Annotated[str, AfterValidator(lambda given: _name_in(domain, given))]
    number: Any = Annotated[domain.kind, Field(ge=domain.least, gt=domain.above, le=domain.most, allow_inf_nan=False)]
    if axis.tunable:
        return Annotated[domain.kind | Tuned, number_or_tuned(number)]
    if word := domain.no_limit:
        return Annotated[number | None, BeforeValidator(lambda given: None if str(given).lower() == word else given)]
    return number


def _key_of(axis: Axis) -> Any:
    """Return the type annotation and the default value of the sweep-file key that sets an axis."""
    listed: Any = Listed[_value_type(axis)]  # type: ignore[misc]  # the type is built at run time
    if axis.repeats:
        listed = Annotated[listed, BeforeValidator(_count_to_seeds)]
    return listed if axis.default else listed | None, axis.default


_AxisKeys = create_model(
    "_AxisKeys", __base__=Spec, **{axis.sweep_key: _key_of(axis) for axis in AXES.values() if axis.sweep_key}
)


class Experiment(_AxisKeys):  # type: ignore[misc,valid-type]  # its base is built at run time
    """A grid of settings, and what to measure at each of its points.

    If `models` or `datasets` is None, the experiment uses all that the sweep has.
    """

    task: Annotated[str, one_of(TASKS)] = "czsl"
    models: Listed[str] | None = None
    datasets: Listed[str] | None = None
    methods: Listed[Annotated[str, AfterValidator(_method_name)]] | None = None
    world: Listed[Annotated[str, one_of(WORLDS)]] = ("open",)
    top_k: Listed[Annotated[int, Field(ge=1, le=MAX_K)]] = (1,)
    intrinsic_variance: bool = False
    prompts: Prompts = Prompts()
    search: SearchSpec | None = None
    _own_methods: Mapping[str, MethodSpec] = PrivateAttr({})

    def define_methods(self, methods: Mapping[str, MethodSpec]) -> None:
        """Tell the experiment what the names of the sweep's own methods stand for."""
        self._own_methods = methods

    def asked(self) -> Asked:
        """Return the values that the experiment lists for each axis, by name. `Sweep.asked` adds a dataset's."""
        return {name: getattr(self, axis.sweep_key) if axis.sweep_key else None for name, axis in AXES.items()}

    def asked_by(self, method: str | None) -> dict[str, tuple[Any, ...]]:
        """Return the values of the settings that a method's entry in the sweep's `methods` varies, if it has one."""
        return self._own_methods[method].asked() if method and method in self._own_methods else {}

    def usable_methods(self) -> list[str]:
        """Return the experiment's methods (by default the paper's and the sweep's own) that its task can use."""
        named = self.methods or [*(name for name, entry in METHODS.items() if entry.in_paper), *self._own_methods]
        return list(filter(TASKS[self.task].can_use, named))

    def evaluations(self, methods: Sequence[str] | None = None) -> list[Evaluation]:
        """Return the experiment's evaluations for the given methods, or by default for all its usable methods."""
        task, methods = TASKS[self.task], self.usable_methods() if methods is None else methods
        if not task.predicts:
            return [Evaluation(self.task, intrinsic_variance=self.intrinsic_variance)]
        top_k = tuple(sorted(set(self.top_k) - {1})) if task.predicts_pairs else ()
        own = {name: spec.own_method() for name, spec in self._own_methods.items()}
        return [
            Evaluation(self.task, method, world, top_k, own_method=own.get(method))
            for world in (self.world if task.predicts_pairs else [None])
            for method in methods
        ]
