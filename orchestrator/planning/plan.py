"""A plan, as plain data."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

from orchestrator.cache.keys import digest_of
from tasks.cell_data.inputs import Evaluation, Settings
from tasks.datasets.prompts import Prompts

Subject = tuple[str, str]  # a model's name and a dataset's
Search = tuple[tuple[str, tuple[float, ...]], ...]  # settings, each with the values to try


@dataclass(frozen=True)
class Cell:
    """One fit of one model on one dataset. `prompts` is None unless the cell reads some.

    The numbers that are `tuned` are None in its settings. Each of its evaluations takes the best of its `trials`.
    Its `tag` ends its label, if another cell of the plan would have the same.
    """

    model: str
    dataset: str
    settings: Settings
    prompts: Prompts | None = None
    tuned: Search = ()
    tag: str = field(default="", compare=False)

    @property
    def subject(self) -> Subject:
        return self.model, self.dataset

    @cached_property
    def definition(self) -> dict[str, Any]:
        """The settings and prompts that apply. A setting that is None is left out, so that adding one keeps ids."""
        settings = {name: value for name, value in asdict(self.settings).items() if value is not None}
        return settings | dict(self.tuned) | ({"prompts": self.prompts.definition()} if self.prompts else {})

    @cached_property
    def trials(self) -> list["Cell"]:
        """An untuned cell for each combination of the values to try."""
        names = [name for name, _ in self.tuned]
        choices: list[dict[str, Any]] = [
            dict(zip(names, each, strict=True)) for each in product(*dict(self.tuned).values())
        ]
        tags = ["/".join(filter(None, [self.tag, "tuned", _spelled(choice)])) for choice in choices]
        return [
            replace(self, settings=replace(self.settings, **choice), tuned=(), tag=tag)
            for choice, tag in zip(choices, tags, strict=True)
        ]

    @cached_property
    def id(self) -> str:
        """The same in every experiment and on every machine."""
        return digest_of([self.model, self.dataset, self.definition])[:12]

    @property
    def label(self) -> str:
        """A name for people."""
        settings = self.settings
        parts = [self.model, self.dataset, settings.geometry, settings.weighting or "zero-shot"]
        if settings.whitening != "none":
            parts.append("whitened")
        if settings.base_point not in (None, "weighted"):
            parts.append(f"{settings.base_point}-base")
        if settings.source:
            parts.append("texts")
        if settings.feasibility:
            parts.append("feasible")
        if settings.shots:
            parts.append(f"{settings.shots}-shot-{settings.seed}")
        if self.tuned:
            parts.append("tuned")
        return "/".join([*parts, self.tag] if self.tag else parts)


def distinguishing_tags(cells: Iterable[Cell]) -> dict[str, str]:
    """Return, by id, the tag that gives each cell a label of its own: the numbers that set it apart, or else its id."""
    namesakes: dict[str, dict[str, Cell]] = {}
    for cell in cells:
        namesakes.setdefault(cell.label, {})[cell.id] = cell
    tagged = {}
    for group in namesakes.values():
        numbers = [{k: v for k, v in cell.definition.items() if isinstance(v, int | float)} for cell in group.values()]
        shared = set.intersection(*(set(own.items()) for own in numbers))
        tags = [
            _spelled({name: value for name, value in own.items() if (name, value) not in shared}) for own in numbers
        ]
        counts = Counter(tags)
        for cell, tag in zip(group.values(), tags, strict=True):
            tagged[cell.id] = tag if counts[tag] == 1 else f"{tag}#{cell.id}"
    return tagged


def _spelled(numbers: Mapping[str, float]) -> str:
    return ",".join(f"{name}={value}" for name, value in numbers.items())


@dataclass(frozen=True)
class Entry:
    """What one experiment asks of one cell."""

    experiment: str
    cell: Cell
    evaluations: tuple[Evaluation, ...]

    def describe(self) -> dict[str, Any]:
        """As JSON values."""
        settings, task = self.cell.settings, self.evaluations[0].task
        return {
            "experiment": self.experiment,
            "task": task,
            "model": self.cell.model,
            "dataset": self.cell.dataset,
            **asdict(settings),
            "feasibility": (settings.feasibility or "none") if task == "czsl" else None,
            "source": (settings.source or "images") if settings.weighting else None,
            "tuned": {name: list(values) for name, values in self.cell.tuned},
            "methods": _listed(evaluation.method for evaluation in self.evaluations),
            "worlds": _listed(evaluation.world for evaluation in self.evaluations),
            "cell": self.cell.id,
        }


@dataclass(frozen=True)
class Job:
    """Evaluations of one cell that are computed together, from one fit."""

    cell: Cell
    evaluations: tuple[Evaluation, ...]

    @property
    def names(self) -> list[str | None]:
        """Its weighting and its methods, any of which may be a user's class."""
        return [self.cell.settings.weighting, *(evaluation.method for evaluation in self.evaluations)]


@dataclass(frozen=True)
class Omission:
    """Something that an experiment names but that cannot exist, for one subject or for all."""

    experiment: str
    what: str
    why: str
    subject: Subject | None = None

    def describe(self) -> dict[str, str]:
        """As JSON values."""
        about = {"model": self.subject[0], "dataset": self.subject[1]} if self.subject else {}
        return {"experiment": self.experiment, **about, "what": self.what, "why": self.why}


@dataclass(frozen=True)
class Plan:
    """Every experiment's cells, in the sweep file's order, and what was left out."""

    entries: tuple[Entry, ...]
    omissions: tuple[Omission, ...]

    def jobs(self) -> dict[Subject, list[Job]]:
        """One job for each cell, with all that any experiment asks of it."""
        merged: dict[str, Job] = {}
        for entry in self.entries:
            earlier = merged[entry.cell.id].evaluations if entry.cell.id in merged else ()
            merged[entry.cell.id] = Job(entry.cell, tuple(dict.fromkeys(earlier + entry.evaluations)))
        jobs: dict[Subject, list[Job]] = {}
        for job in merged.values():
            jobs.setdefault(job.cell.subject, []).append(job)
        return jobs


def _listed(names: Iterable[str | None]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name is not None]
