"""One point of the study: a cell's settings, an evaluation that is asked of it, and its formulas' versions."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pkgutil import resolve_name
from typing import Any, Self

from tasks.datasets.labels import Labels
from tasks.study.axes import AXES, POINT_AXES
from tasks.study.axis import Values
from tasks.study.methods import MethodEntry, OwnMethod, method_entry, options_of
from tasks.study.tasks import TASKS, TaskEntry

# Raise this only for a change to what all results share, such as a geometry. Methods, metrics and axes have versions of
# their own, in their tables.
SHARED_FORMULA_VERSION = 1
# Raise this with any change that alters an embedding.
EMBEDDING_VERSION = 1
# Raise this with a change that alters only the embeddings of `decoder: uint8`.
UINT8_VERSION = 2


def is_zero_shot(cell: Values) -> bool:
    """Return whether a cell's values are those of the zero-shot methods, which weight no training image.

    A cell of given scores counts too, as orch fits nothing for it.
    """
    return cell["weighting"] is None


def has_given_scores(cell: Values) -> bool:
    """Return whether a cell's values are those of scores that were computed elsewhere, which have no geometry."""
    return cell["geometry"] is None


def fits_on_images(cell: Values) -> bool:
    """Return whether a cell's methods learn from the training images, and not from prompts alone."""
    return not is_zero_shot(cell) and cell["source"] is None


class Settings(Mapping[str, Any]):
    """A cell's value of each axis. An axis that does not apply, is switched off, or is still to be chosen has None.

    The cell of a user's method also has `options.NAME` for each of its options that varies.
    """

    def __init__(self, **values: Any) -> None:
        options = {name: values.pop(name) for name in options_of(values)}
        if unknown := values.keys() - AXES.keys():
            raise TypeError(f"there is no axis {min(unknown)!r}")
        self._values = {name: values.get(name, axis.neutral) for name, axis in AXES.items()} | options

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(tuple(self._values.values()))

    def __repr__(self) -> str:
        return f"Settings({self.definition})"

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some values changed."""
        return type(self)(**self._values | changes)

    def of_points(self) -> Self:
        """Return only the settings that determine the cell's points, such as its geometry and its whitening."""
        return type(self)(**{name: self._values[name] for name in POINT_AXES})

    @property
    def definition(self) -> dict[str, Any]:
        """The values that identify it. None is left out, so that a new axis keeps existing ids and cache keys."""
        return {name: value for name, value in self._values.items() if value is not None}

    @property
    def reads_text(self) -> bool:
        """Whether fitting the cell needs the embeddings of prompts."""
        return is_zero_shot(self) or any(self[name] in axis.text_values for name, axis in AXES.items())

    def columns(self, task: str) -> dict[str, Any]:
        """Return its values as the results show them, where an axis that is switched off has its word for that."""
        shown = dict(self._values)
        for name, axis in AXES.items():
            cell_has_it = axis.per_evaluation or not is_zero_shot(self)
            task_has_it = TASKS[task].predicts_pairs or not axis.needs_pairs
            if shown[name] is None and cell_has_it and task_has_it:
                shown[name] = axis.off
        return shown

    def select_images(self, labels: Labels) -> Labels:
        """Return a dataset's labels with the split, and only those training images, that these settings choose."""
        for name, axis in AXES.items():
            if axis.selects and axis.is_used(self[name]):
                labels = resolve_name(axis.selects)(labels, self)
        return labels


@dataclass(frozen=True)
class Evaluation:
    """One set of metrics that is asked of a cell: a task, with one method in one world if the task has those.

    Attributes:
        top_k: The numbers of guesses, besides 1, for which to give metrics.
        intrinsic_variance: Whether an analysis also gives the variances of the intrinsic primitives.
        own_method: What `method` stands for, if it names an entry of a sweep's `methods`.
    """

    task: str
    method: str | None = None
    world: str | None = None
    top_k: tuple[int, ...] = ()
    intrinsic_variance: bool = False
    own_method: OwnMethod | None = None

    @property
    def definition(self) -> dict[str, Any]:
        """The JSON values that identify it in the cache. A switch counts only if it is on."""
        values = asdict(self) | ({} if self.own_method else {"own_method": False})
        return {name: value for name, value in values.items() if value is not False}

    @property
    def plugin(self) -> OwnMethod | None:
        """The user's method that it runs, whether a sweep's `methods` or a bare `module:Class` names that."""
        return self.method_entry.arguments.get("method")

    @property
    def extra_prompts(self) -> tuple[Any, ...]:
        """The kinds of prompt whose embeddings a user's method asks for."""
        return self.own_method.prompts if self.own_method else ()

    @property
    def k(self) -> int:
        """How many of an image's best seen pairs, and of its best unseen pairs, its metrics read."""
        return max(self.top_k, default=1)

    @property
    def task_entry(self) -> TaskEntry:
        return TASKS[self.task]

    @property
    def method_entry(self) -> MethodEntry:
        return self.own_method.entry if self.own_method else method_entry(self.method)


def changed_formulas(cell: Values, evaluation: Evaluation) -> list[str]:
    """Name each formula behind one result that is past its first version, with that version."""
    versions = {f"axis {name}": axis.version for name, axis in AXES.items() if axis.is_used(cell.get(name))}
    versions[f"method {evaluation.method}"] = evaluation.method_entry.version
    versions |= {f"metric {name}": version for name, version in evaluation.task_entry.metric_versions.items()}
    return sorted(f"{name}, version {version}" for name, version in versions.items() if version > 1)
