"""The keys of a sweep file, and their defaults."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, SerializeAsAny, TypeAdapter, ValidationInfo

from orchestrator.sweepfile.search_space import Tuned, number_or_tuned
from tasks.catalog import (
    BASE_POINTS,
    DEFAULT_TEMPERATURE,
    FEASIBILITIES,
    GEOMETRIES,
    METHODS,
    SOURCES,
    TASKS,
    WEIGHTINGS,
    WHITENINGS,
    WORLDS,
)
from tasks.datasets.base import DatasetSpec
from tasks.datasets.formats import FORMATS
from tasks.datasets.prompts import Prompts
from tasks.encoders.base import ModelSpec
from tasks.encoders.kinds import ENCODERS
from tasks.encoders.plugin import PluginSpec
from tasks.errors import suggest
from tasks.plugins import as_reference
from tasks.spec import Spec, UnknownKeyError, one_of

T = TypeVar("T")

NATIVE = "native"
MAX_SEEDS = 100
MAX_K = 20

_NO = ("no", "off", "false")
_SWITCH = dict.fromkeys(_NO, "none") | dict.fromkeys(("yes", "on", "true"), "paper")


def _distinct(values: tuple[T, ...]) -> tuple[T, ...]:
    if not values:
        raise ValueError("the list is empty. Give a value, or delete the key to get its default")
    return tuple(dict.fromkeys(values))


Axis = Annotated[
    tuple[T, ...],
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
    AfterValidator(_distinct),
]


def _chosen_by(key: str, kinds: Mapping[str, type[Spec]], plugin: type[Spec] | None = None) -> BeforeValidator:
    """A validator that picks the record's class by the value of its `key`; `plugin` for a `module:Class`."""

    def build(given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            raise ValueError(f"expected keys and values, as in {{{key}: {next(iter(kinds))}, ...}}")
        if given.get(key) is None:
            known = list(dict.fromkeys(name for kind in kinds.values() for name in kind.model_fields))
            if unknown := [name for name in given if name not in known]:
                raise UnknownKeyError(unknown[0], known)
            raise ValueError(f"the key {key!r} is missing. Add it, with one of: {', '.join(kinds)}")
        name = str(given[key]).strip()
        if plugin and (reference := as_reference(name)):
            return plugin.model_validate(given | {key: reference}, context=info.context)
        if (name := name.lower()) not in kinds:
            own = " For one of your own, write module:Class." if plugin else ""
            raise ValueError(f"unknown {key} {given[key]!r}. {suggest(name, kinds)}{own}")
        return kinds[name].model_validate(given | {key: name}, context=info.context)

    return BeforeValidator(build)


def _known_or_own(choices: Iterable[str]) -> AfterValidator:
    """A validator for a name from `choices`, or a user's `module:Class`."""
    known: TypeAdapter[str] = TypeAdapter(Annotated[str, one_of(choices)])
    return AfterValidator(lambda given: as_reference(given) or known.validate_python(given))


def _seeds(given: Any) -> Any:
    count: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=1, le=MAX_SEEDS)])
    return given if isinstance(given, list | tuple) else list(range(count.validate_python(given)))


Shots = Annotated[
    Annotated[int, Field(ge=1)] | None, BeforeValidator(lambda given: None if str(given).lower() == "all" else given)
]


class Experiment(Spec):
    """A grid. Each list is one of its axes; None stands for everything that applies, or the geometry's default."""

    task: Annotated[str, one_of(TASKS)] = "czsl"
    models: Axis[str] | None = None
    datasets: Axis[str] | None = None
    geometry: Axis[Annotated[str, one_of((NATIVE, *GEOMETRIES))]] = (NATIVE,)
    weighting: Axis[Annotated[str, _known_or_own(WEIGHTINGS)]] = ("uniform",)
    whitening: Axis[Annotated[str, one_of(WHITENINGS, _SWITCH)]] = ("none",)
    base_point: Axis[Annotated[str, one_of(BASE_POINTS)]] = ("weighted",)
    world: Axis[Annotated[str, one_of(WORLDS)]] = ("open",)
    methods: Axis[Annotated[str, _known_or_own(METHODS)]] | None = None
    temperature: Axis[Annotated[float | Tuned, number_or_tuned(gt=0)]] = (DEFAULT_TEMPERATURE,)
    shrinkage: Axis[Annotated[float | Tuned, number_or_tuned(ge=0, le=1)]] | None = None
    strength: Axis[Annotated[float | Tuned, number_or_tuned(ge=0)]] | None = None
    gls_shrinkage: Axis[Annotated[float, Field(gt=0, le=1)]] | None = None
    feasibility: Axis[Annotated[str, one_of(FEASIBILITIES, dict.fromkeys(_NO, "none"))]] = ("none",)
    source: Axis[Annotated[str, one_of(SOURCES, {"image": "images", "text": "texts"})]] = ("images",)
    shots: Axis[Shots] = (None,)
    seeds: Annotated[Axis[Annotated[int, Field(ge=0, lt=2**32)]], BeforeValidator(_seeds)] = (0, 1, 2, 3, 4)
    top_k: Axis[Annotated[int, Field(ge=1, le=MAX_K)]] = (1,)
    intrinsic_variance: bool = False
    prompts: Prompts = Prompts()


class Sweep(Spec):
    """A whole sweep file, with its paths made absolute."""

    name: Annotated[str, Field(min_length=1)]
    models: Annotated[
        dict[str, Annotated[SerializeAsAny[ModelSpec], _chosen_by("encoder", ENCODERS, PluginSpec)]],
        Field(min_length=1),
    ]
    datasets: Annotated[
        dict[str, Annotated[SerializeAsAny[DatasetSpec], _chosen_by("format", FORMATS)]], Field(min_length=1)
    ]
    experiments: Annotated[
        dict[str, Annotated[Experiment, BeforeValidator(lambda given: {} if given is None else given)]],
        Field(min_length=1),
    ] = {"main": Experiment()}  # noqa: RUF012 - pydantic copies it
    prompts: Prompts = Prompts()
    skip_bad_images: bool = False
    cluster: str | None = None
    _code: Path = PrivateAttr()
    _warnings: list[str] = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        self._code = (context or {}).get("code", Path.cwd())
        self._warnings = (context or {}).get("warnings", [])

    @property
    def file_warnings(self) -> list[str]:
        """What the user should know about how its file was read."""
        return self._warnings

    @property
    def code_folder(self) -> Path:
        """Where its plug-ins lie, unless they are installed."""
        return self._code

    def own_classes(self) -> dict[str, str]:
        """Each `module:Class` of its experiments, and whether it is a `method` or a `weighting`."""
        named = [(name, "weighting") for experiment in self.experiments.values() for name in experiment.weighting]
        named += [(name, "method") for experiment in self.experiments.values() for name in experiment.methods or ()]
        return {name: kind for name, kind in named if as_reference(name)}

    def skips_bad_images(self, dataset: str) -> bool:
        """The dataset's own setting, or else the sweep's."""
        own = self.datasets[dataset].skip_bad_images
        return self.skip_bad_images if own is None else own

    def subjects(self, experiment: str) -> list[tuple[str, str]]:
        """Every (model, dataset) of an experiment."""
        models, datasets = self.experiments[experiment].models, self.experiments[experiment].datasets
        return [(model, dataset) for model in models or self.models for dataset in datasets or self.datasets]

    def prompts_for(self, experiment: str, dataset: str) -> Prompts:
        """The sweep's prompts, overridden key by key by the dataset's and then the experiment's."""
        prompts = self.prompts.overridden_by(self.datasets[dataset].prompts)
        return prompts.overridden_by(self.experiments[experiment].prompts)
