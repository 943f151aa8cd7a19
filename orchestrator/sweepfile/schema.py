"""The schema of a sweep file's top level: its keys and their defaults."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, PrivateAttr, SerializeAsAny, ValidationInfo

from orchestrator.sweepfile.experiment import Experiment, MethodName, MethodSpec
from tasks.datasets.formats import FORMATS
from tasks.datasets.prompts import Prompts
from tasks.datasets.spec import DatasetSpec
from tasks.encoders.base import ModelSpec
from tasks.encoders.kinds import ENCODERS
from tasks.encoders.plugin import PluginSpec
from tasks.errors import suggest
from tasks.plugins import as_reference
from tasks.spec import Spec, UnknownKeyError
from tasks.study.axes import AXES
from tasks.study.axis import Asked


def _chosen_by(key: str, kinds: Mapping[str, type[Spec]], plugin: type[Spec] | None = None) -> BeforeValidator:
    """Return a validator that picks a record's class from `kinds` by the value of its `key`, such as `encoder`.

    If `plugin` is given, that class validates the records whose value is a user's `module:Class`.
    """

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
            plugin_hint = " For one of your own, write module:Class." if plugin else ""
            raise ValueError(f"unknown {key} {given[key]!r}. {suggest(name, kinds)}{plugin_hint}")
        return kinds[name].model_validate(given | {key: name}, context=info.context)

    return BeforeValidator(build)


class Written(NamedTuple):
    """The `text` of a sweep file, its `name`, its `overrides`, and the `folder` at which its relative paths start."""

    name: str
    text: str
    overrides: Sequence[str]
    folder: Path


class Sweep(Spec):
    """A whole sweep file, with its paths made absolute."""

    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    models: Annotated[
        dict[str, Annotated[SerializeAsAny[ModelSpec], _chosen_by("encoder", ENCODERS, PluginSpec)]],
        Field(min_length=1),
    ]
    datasets: Annotated[
        dict[str, Annotated[SerializeAsAny[DatasetSpec], _chosen_by("format", FORMATS)]], Field(min_length=1)
    ]
    methods: dict[MethodName, MethodSpec] = {}  # noqa: RUF012 - pydantic copies it
    experiments: Annotated[
        dict[str, Annotated[Experiment, BeforeValidator(lambda given: {} if given is None else given)]],
        Field(min_length=1),
    ] = {"main": Experiment()}  # noqa: RUF012 - pydantic copies it
    prompts: Prompts = Prompts()
    skip_bad_images: bool = False
    cluster: str | None = None
    _code: Path = PrivateAttr()
    _warnings: list[str] = PrivateAttr()
    _written: Written = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        self._code = (context or {}).get("code", Path.cwd())
        self._warnings = (context or {}).get("warnings", [])
        self._written = (context or {}).get("written", Written("sweep", "", (), Path.cwd()))
        for experiment in self.experiments.values():
            experiment.define_methods(self.methods)

    @property
    def file_warnings(self) -> list[str]:
        """Warnings for the user about how the sweep file was read."""
        return self._warnings

    @property
    def written(self) -> Written:
        """The sweep as its author wrote it."""
        return self._written

    @property
    def code_folder(self) -> Path:
        """The folder that holds the sweep's plug-ins, unless they are installed as packages."""
        return self._code

    def plugin_classes(self) -> dict[str, set[str]]:
        """Map each `module:Class` that the sweep names to its roles: `method`, or the name of an axis."""
        found = {spec.plugin: {"method"} for spec in self.methods.values()}
        for experiment in self.experiments.values():
            for kind, values in {**experiment.asked(), "method": experiment.methods}.items():
                for value in values or ():
                    if isinstance(value, str) and as_reference(value):
                        found.setdefault(value, set()).add(kind)
        return found

    def has_plugins(self) -> bool:
        """Return whether running the sweep imports any code that it names."""
        return bool(self.plugin_classes()) or any(isinstance(model, PluginSpec) for model in self.models.values())

    def skips_bad_images(self, dataset: str) -> bool:
        """Return whether a dataset's bad images are skipped. The dataset's own setting overrides the sweep's."""
        of_dataset = self.datasets[dataset].skip_bad_images
        return self.skip_bad_images if of_dataset is None else of_dataset

    def subjects(self, experiment: str) -> list[tuple[str, str]]:
        """Return every (model, dataset) combination that an experiment uses."""
        models, datasets = self.experiments[experiment].models, self.experiments[experiment].datasets
        return [(model, dataset) for model in models or self.models for dataset in datasets or self.datasets]

    def asked(self, experiment: str, dataset: str) -> Asked:
        """Return the values of each axis in an experiment on one dataset, by the axis's name."""
        specs = self.datasets_behind(dataset).values()
        by_role = {
            name: next(filter(None, (getattr(spec, axis.from_dataset) for spec in specs)), None)
            for name, axis in AXES.items()
            if axis.from_dataset
        }
        return {**self.experiments[experiment].asked(), **by_role}

    def datasets_behind(self, dataset: str) -> dict[str, DatasetSpec]:
        """Return a dataset's entry by its name, followed by that of the dataset which its `train_from` names."""
        return {name: self.datasets[name] for name in (dataset, self.datasets[dataset].train_from) if name}

    def prompts_for(self, experiment: str, dataset: str) -> Prompts:
        """Return the sweep's prompts, overridden key by key by the dataset's and then by the experiment's."""
        prompts = self.prompts.overridden_by(self.datasets[dataset].prompts)
        return prompts.overridden_by(self.experiments[experiment].prompts)
