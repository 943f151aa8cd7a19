"""The data classes that make up a plan: cells, what each experiment asks of them, and what was left out."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

from orchestrator.cache.keys import digest_of
from orchestrator.planning.wording import label_parts
from orchestrator.sweepfile.search_space import SearchSpec
from tasks.datasets.prompts import Prompts
from tasks.study.axis import Tuned
from tasks.study.settings import Evaluation, Settings

Subject = tuple[str, str]  # (model name, dataset name)
SearchSpace = tuple[tuple[str, Tuned], ...]  # the name of each tuned setting, with the values to try


@dataclass(frozen=True)
class Cell:
    """One fit of one model on one dataset.

    Attributes:
        model: The model's name in the sweep.
        dataset: The dataset's name in the sweep.
        settings: The value of each axis. A tuned setting is None here.
        prompts: The prompt templates, or None if the cell reads no prompts.
        tuned: The settings to choose on validation data. Each evaluation takes the best of its trials.
        search: The search that suggests the trials. Without one, every combination is tried.
        plugin: The name of the user's method that has this cell to itself, so that it cannot affect another result.
        tag: A suffix for the label, if another cell of the plan would otherwise have the same label.
    """

    model: str
    dataset: str
    settings: Settings
    prompts: Prompts | None = None
    tuned: SearchSpace = ()
    search: SearchSpec | None = None
    plugin: str | None = None
    tag: str = field(default="", compare=False)

    @property
    def subject(self) -> Subject:
        return self.model, self.dataset

    @property
    def split_seed(self) -> int | None:
        """The seed of the cell's split, if its dataset is split several times."""
        return self.settings["split_seed"]

    @cached_property
    def definition(self) -> dict[str, Any]:
        """The JSON values that define the cell: its settings, the values to try, and its prompts."""
        prompts = {"prompts": self.prompts.definition()} if self.prompts else {}
        if self.search:
            space = {name: tuned.span or tuned.tune for name, tuned in self.tuned} | {"search": dict(self.search)}
        else:
            space = {name: tuned.tune for name, tuned in self.tuned}
        return self.settings.definition | space | prompts

    @property
    def trial_count(self) -> int:
        """How many trials each evaluation has. That is 1 if nothing is tuned."""
        return self.search.trials if self.search else math.prod(len(tuned.tune) for _, tuned in self.tuned)

    @property
    def trials(self) -> list["Cell"]:
        """A trial for every combination of the tuned settings' values."""
        names, grid = [name for name, _ in self.tuned], product(*(tuned.tune for _, tuned in self.tuned))
        return [self.trial(dict(zip(names, values, strict=True))) for values in grid]

    def trial(self, values: Mapping[str, Any]) -> "Cell":
        """Return the untuned cell that has these values of the tuned settings."""
        tag = "/".join(filter(None, [self.tag, "tuned", _format_numbers(values)]))
        return replace(self, settings=self.settings.replace(**values), tuned=(), search=None, tag=tag)

    @cached_property
    def id(self) -> str:
        """A short hash of the model, dataset and definition. It is equal in every experiment and on every machine."""
        return digest_of([self.model, self.dataset, self.definition, *filter(None, [self.plugin])])[:12]

    @property
    def label(self) -> str:
        """The cell's name in messages and on the dashboard."""
        parts = [self.model, self.dataset, self.plugin, *label_parts(self.settings)]
        if self.prompts and not self.settings.reads_text:  # only its methods read them
            parts.append("with-prompts")
        return "/".join(filter(None, [*parts, "tuned" if self.tuned else "", self.tag]))


def distinguishing_tags(cells: Iterable[Cell]) -> dict[str, str]:
    """Return, by cell id, a tag that makes each cell's label unique.

    The tag lists the numeric settings in which a cell differs from others with the same label. If that is not enough,
    the cell's id is added. A cell whose label is already unique gets an empty tag.
    """
    by_label: dict[str, dict[str, Cell]] = {}
    for cell in cells:
        by_label.setdefault(cell.label, {})[cell.id] = cell
    tagged = {}
    for group in by_label.values():
        numbers = [{k: v for k, v in cell.definition.items() if isinstance(v, int | float)} for cell in group.values()]
        shared = set.intersection(*(set(of_cell.items()) for of_cell in numbers))
        tags = [
            _format_numbers({name: value for name, value in of_cell.items() if (name, value) not in shared})
            for of_cell in numbers
        ]
        counts = Counter(tags)
        for cell, tag in zip(group.values(), tags, strict=True):
            tagged[cell.id] = tag if counts[tag] == 1 else f"{tag}#{cell.id}"
    return tagged


def _format_numbers(numbers: Mapping[str, float]) -> str:
    return ",".join(f"{name}={value}" for name, value in numbers.items())


@dataclass(frozen=True)
class PlanEntry:
    """One cell, with the evaluations that one experiment asks of it."""

    experiment: str
    cell: Cell
    evaluations: tuple[Evaluation, ...]

    def describe(self) -> dict[str, Any]:
        """Return the entry as JSON values, as `run.json` and `--dry-run --json` list it."""
        settings, task = self.cell.settings, self.evaluations[0].task
        return {
            "experiment": self.experiment,
            "task": task,
            "model": self.cell.model,
            "dataset": self.cell.dataset,
            **settings.columns(task),
            "tuned": {name: list(tuned.tune or (tuned.span or ())[:2]) for name, tuned in self.cell.tuned},
            "methods": _listed(evaluation.method for evaluation in self.evaluations),
            "worlds": _listed(evaluation.world for evaluation in self.evaluations),
            "cell": self.cell.id,
        }


@dataclass(frozen=True)
class WorkUnit:
    """Evaluations of one cell that are computed together, from one fit."""

    cell: Cell
    evaluations: tuple[Evaluation, ...]

    def __hash__(self) -> int:
        return hash((self.cell.id, self.evaluations))  # a cell's prompts cannot be hashed

    @property
    def names(self) -> list[str]:
        """The unit's weighting, which may name a plug-in, and the classes of the user's methods."""
        methods = [each.plugin.reference for each in self.evaluations if each.plugin]
        return [*filter(None, [self.cell.settings["weighting"]]), *methods]


@dataclass(frozen=True)
class Omission:
    """Something that an experiment asks for but the plan leaves out, for one `subject` or (if None) for all."""

    experiment: str
    what: str
    why: str
    subject: Subject | None = None

    def describe(self) -> dict[str, str]:
        """Return the omission as JSON values."""
        about = {"model": self.subject[0], "dataset": self.subject[1]} if self.subject else {}
        return {"experiment": self.experiment, **about, "what": self.what, "why": self.why}


def omission_lines(omissions: Iterable[Omission]) -> list[str]:
    """Return one line for each distinct experiment, omitted item and reason, naming the models that it affects."""
    groups: dict[tuple[str, str, str], dict[str, None]] = {}
    for omission in omissions:
        models = groups.setdefault((omission.experiment, omission.what, omission.why), {})
        models |= dict.fromkeys(omission.subject[:1] if omission.subject else ())
    return [
        f"{experiment}: {what}{' for ' if models else ''}{', '.join(models)} ({why})"
        for (experiment, what, why), models in groups.items()
    ]


@dataclass(frozen=True)
class Plan:
    """Every experiment's cells, in the sweep file's order, and what was left out."""

    entries: tuple[PlanEntry, ...]
    omissions: tuple[Omission, ...]

    def units(self) -> dict[Subject, list[WorkUnit]]:
        """Return each subject's work units: one per cell, with every evaluation that any experiment asks of it."""
        merged: dict[str, WorkUnit] = {}
        for entry in self.entries:
            earlier = merged[entry.cell.id].evaluations if entry.cell.id in merged else ()
            merged[entry.cell.id] = WorkUnit(entry.cell, tuple(dict.fromkeys(earlier + entry.evaluations)))
        units: dict[Subject, list[WorkUnit]] = {}
        for unit in merged.values():
            units.setdefault(unit.cell.subject, []).append(unit)
        return units


def _listed(names: Iterable[str | None]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name is not None]
