"""The schema of one experiment in a sweep file. The keys for its axes are generated from `tasks.study.axes`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, TypeAdapter, ValidationInfo, create_model

from orchestrator.sweepfile.methods import MethodSpec
from orchestrator.sweepfile.search_space import Listed, SearchSpec, number_or_tuned
from tasks.datasets.prompts import Prompts
from tasks.plugins import as_reference
from tasks.spec import Spec, one_of
from tasks.study.axes import AXES
from tasks.study.axis import Asked, Axis, Choice, Tuned
from tasks.study.methods import METHODS
from tasks.study.settings import Evaluation
from tasks.study.tasks import TASKS, WORLDS

MAX_SEEDS = 100
MAX_K = 20


def _known_or_plugin(names: Iterable[str], aliases: Mapping[str, str] | None = None) -> AfterValidator:
    """Return a validator that accepts one of `names`, or a user's `module:Class`."""
    known: TypeAdapter[str] = TypeAdapter(Annotated[str, one_of(names, aliases)])
    return AfterValidator(lambda given: as_reference(given) or known.validate_python(given))


def _method_name(given: str, info: ValidationInfo) -> str:
    """Accept a method of orch's, one that the sweep defines, or a user's `module:Class`."""
    defined = (info.context or {}).get("methods", ())
    return given if given in defined else _known_or_plugin([*METHODS, *defined]).func(given)  # type: ignore[call-arg]


def _known_or_matching(domain: Choice) -> AfterValidator:
    """Return a validator that accepts one of an axis's names, or a name that matches its pattern."""
    known: TypeAdapter[str] = TypeAdapter(Annotated[str, one_of((*domain.names, domain.example), domain.aliases)])

    def check(given: str) -> str:
        return name if domain.matches_pattern(name := given.strip().lower()) else known.validate_python(given)

    return AfterValidator(check)


def _count_to_seeds(given: Any) -> Any:
    """Read a single number `n` as the seeds from 0 to `n - 1`."""
    count: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=1, le=MAX_SEEDS)])
    return given if isinstance(given, list | tuple) else list(range(count.validate_python(given)))


def _value_type(axis: Axis) -> Any:
    """Return the annotation that validates one value of an axis."""
    domain = axis.values
    if isinstance(domain, Choice) and domain.pattern:
        return Annotated[str, _known_or_matching(domain)]
    if isinstance(domain, Choice):
        validator = _known_or_plugin if domain.takes_plugins else one_of
        return Annotated[str, validator(domain.names, domain.aliases)]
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
