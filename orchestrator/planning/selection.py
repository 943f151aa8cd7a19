"""Implements `--only`, which narrows a plan or some results. The same words select the same cells in both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from orchestrator.planning.plan import Plan, Subject
from orchestrator.planning.wording import TUNED, option_word
from orchestrator.sweepfile.schema import Sweep
from tasks.errors import InputError, suggest
from tasks.study.axes import AXES
from tasks.study.axis import Axis, Choice, Tuned, Values
from tasks.study.choices import NATIVE
from tasks.study.methods import GIVEN, METHODS, OPTION, options_of
from tasks.study.settings import has_given_scores, is_zero_shot
from tasks.study.tasks import TASKS, WORLDS


@dataclass(frozen=True)
class Selection:
    """The values that `--only` allows for each key that it names. A selected cell must match on every such key.

    A filter on how cells are fitted lets zero-shot cells and given scores pass, as any fit is compared with them.
    Likewise, a filter on a method's option lets the other methods pass.
    """

    allowed: Mapping[str, frozenset[str]]

    @classmethod
    def parse(cls, options: Sequence[str], sweep: Sweep) -> Self:
        """Parse `--only` options, such as `model=a,b`, and check them against a sweep.

        Raises:
            InputError: On a key or a value that the sweep cannot have.
        """
        choices: dict[str, Sequence[str] | None] = {
            "experiment": list(sweep.experiments),
            "task": list(TASKS),
            "model": list(sweep.models),
            "dataset": list(sweep.datasets),
            **{name: None if axis.tunable else _axis_choices(axis, sweep) for name, axis in AXES.items()},
            "world": list(WORLDS),
            "method": [*METHODS, GIVEN, *sweep.methods, *sweep.plugin_classes()],
            "cell": None,
        }
        for spec in sweep.methods.values():
            for name, values in spec.asked().items():
                words = (TUNED if isinstance(value, Tuned) else option_word({name: value}, name) for value in values)
                choices[name] = [*(choices.get(name) or ()), *words]
        return cls._among(options, choices)

    @classmethod
    def of_results(cls, options: Sequence[str], results: Sequence[Values]) -> Self:
        """Parse `--only` options, and check them against the values that some results have."""
        keys = ["run", "experiment", "task", "model", "dataset", *AXES, "world", "method", "group_labels"]
        keys += dict.fromkeys(name for each in results for name in options_of(each))
        words = {key: dict.fromkeys(option_word(each, key) for each in results if key in each) for key in keys}
        choices = {key: list(filter(None, found)) for key, found in words.items()}
        return cls._among(options, {**choices, "cell": None})

    @classmethod
    def _among(cls, options: Sequence[str], choices: Mapping[str, Sequence[str] | None]) -> Self:
        """Parse `--only` options, accepting only the keys and values of `choices`. None accepts any value."""
        allowed: dict[str, frozenset[str]] = {}
        for option in options:
            key, equals, text = option.partition("=")
            key = key.strip() if key.strip() in choices else key.strip().removesuffix("s")
            if not equals:
                example = next(iter(choices["model"] or ()), "NAME")
                raise InputError(f"--only {option}: expected KEY=VALUE,VALUE, as in --only model={example}")
            if key not in choices:
                raise InputError(f"--only {option}: unknown key. {suggest(key, choices)}")
            # A name may itself contain a comma.
            values = [text] if text in ((known := choices[key]) or ()) else [value.strip() for value in text.split(",")]
            for value in values:
                if known is not None and value not in known:
                    raise InputError(f"--only {option}: unknown {key} {value!r}. {suggest(value, known)}")
            allowed[key] = allowed.get(key, frozenset()).union(values)
        return cls(allowed)

    def subjects(self, sweep: Sweep) -> list[Subject]:
        """Return every (model, dataset) that a selected cell might use. This needs no plan."""
        found = (
            (model, dataset)
            for name, experiment in sweep.experiments.items()
            for model, dataset in sweep.subjects(name)
            if self.admits({"experiment": name, "task": experiment.task, "model": model, "dataset": dataset})
        )
        return list(dict.fromkeys(found))

    def narrow(self, plan: Plan) -> Plan:
        """Return the selected part of a plan. It is empty if no cell has any of the values asked for an axis."""
        entries, axes, found = [], self.allowed.keys() & AXES.keys(), set[str]()
        for entry in plan.entries:
            described = entry.describe()
            if kept := tuple(each for each in entry.evaluations if self.admits(described | vars(each))):
                entries.append(replace(entry, evaluations=kept))
            for axis in axes - found:
                if any(option_word(described | vars(each), axis) in self.allowed[axis] for each in entry.evaluations):
                    found.add(axis)
        omissions = tuple(omission for omission in plan.omissions if self.admits(omission.describe()))
        return Plan(tuple(entries) if found == axes else (), omissions)

    def admits(self, values: Values) -> bool:
        """Return whether `values` passes the selection. Keys that `values` lacks are not checked."""
        words = {key: option_word(values, key) for key in self.allowed if key in values}
        return all(
            word in self.allowed[key]
            or (key.startswith(OPTION) and not word)
            or (key in AXES and is_zero_shot(values) and (not word or has_given_scores(values)))
            for key, word in words.items()
        )


def as_options(only: Mapping[str, Any] | None) -> list[str]:
    """Return filters as `--only` takes them, given the value or the list of values to keep for each key."""
    listed = {key: values if isinstance(values, list | tuple) else [values] for key, values in (only or {}).items()}
    return [f"{key}={option_word({key: value}, key)}" for key, values in listed.items() for value in values]


def _axis_choices(axis: Axis, sweep: Sweep) -> list[str]:
    """List the values that `--only` accepts for an axis: all its valid names, and any others that the sweep uses."""
    grids = (sweep.asked(experiment, dataset) for experiment in sweep.experiments for dataset in sweep.datasets)
    words = [option_word({axis.name: value}, axis.name) for grid in grids for value in grid[axis.name] or ()]
    if isinstance(axis.values, Choice):
        words = [*axis.values.names, *(sweep.plugin_classes() if axis.values.takes_plugins else ()), *words]
    return [word for word in dict.fromkeys(words) if word != NATIVE]
