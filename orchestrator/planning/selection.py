"""Implements `--only`, which narrows a plan to some of its cells and evaluations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from orchestrator.planning.plan import Plan, Subject
from orchestrator.planning.wording import option_word
from orchestrator.sweepfile.schema import Sweep
from tasks.errors import InputError, suggest
from tasks.study.axes import AXES
from tasks.study.axis import Axis, Choice
from tasks.study.geometries import NATIVE
from tasks.study.methods import METHODS
from tasks.study.tasks import TASKS, WORLDS


@dataclass(frozen=True)
class Selection:
    """The values that `--only` allows for each key that it names. A selected cell must match on every such key."""

    allowed: Mapping[str, frozenset[str]]

    @classmethod
    def parse(cls, options: Sequence[str], sweep: Sweep) -> Self:
        """Parse `--only` options, such as `model=a,b`, and check them against a sweep.

        Raises:
            InputError: On a key or a value that the sweep cannot have.
        """
        choices = {
            "experiment": list(sweep.experiments),
            "task": list(TASKS),
            "model": list(sweep.models),
            "dataset": list(sweep.datasets),
            **{name: _axis_choices(axis, sweep) for name, axis in AXES.items() if not axis.tunable},
            "world": list(WORLDS),
            "method": [*METHODS, *sweep.plugin_classes()],
            "cell": [],
        }
        return cls.among(options, choices)

    @classmethod
    def among(cls, options: Sequence[str], choices: Mapping[str, Sequence[str]]) -> Self:
        """Parse `--only` options, accepting only the keys and values of `choices`. Any cell id is accepted."""
        allowed: dict[str, frozenset[str]] = {}
        for option in options:
            key, equals, text = option.partition("=")
            key = key.strip() if key.strip() in choices else key.strip().removesuffix("s")
            if not equals:
                raise InputError(f"--only {option}: expected KEY=VALUE,VALUE, as in --only model={choices['model'][0]}")
            if key not in choices:
                raise InputError(f"--only {option}: unknown key. {suggest(key, choices)}")
            # A name may itself contain a comma.
            values = [text] if text in choices[key] else [value.strip() for value in text.split(",")]
            for value in values:
                if key != "cell" and value not in choices[key]:
                    raise InputError(f"--only {option}: unknown {key} {value!r}. {suggest(value, choices[key])}")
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
        """Return the selected part of a plan."""
        narrowed = (
            replace(entry, evaluations=tuple(e for e in entry.evaluations if self.admits(vars(e))))
            for entry in plan.entries
        )
        entries = tuple(entry for entry in narrowed if entry.evaluations and self.admits(entry.describe()))
        return Plan(entries, tuple(omission for omission in plan.omissions if self.admits(omission.describe())))

    def admits(self, values: Mapping[str, object]) -> bool:
        """Return whether `values` passes the selection. Keys that `values` lacks are not checked."""
        return all(option_word(key, values[key]) in allowed for key, allowed in self.allowed.items() if key in values)


def _axis_choices(axis: Axis, sweep: Sweep) -> list[str]:
    """List the values that `--only` accepts for an axis: all its valid names, and any others that the sweep uses."""
    grids = (sweep.asked(experiment, dataset) for experiment in sweep.experiments for dataset in sweep.datasets)
    words = [option_word(axis.name, value) for grid in grids for value in grid[axis.name] or ()]
    if isinstance(axis.values, Choice):
        words = [*axis.values.names, *(sweep.plugin_classes() if axis.values.takes_plugins else ()), *words]
    return [word for word in dict.fromkeys(words) if word != NATIVE]
