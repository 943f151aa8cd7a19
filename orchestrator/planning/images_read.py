"""Working out which of a dataset's images a cell reads, so that no others are embedded, and in which order to embed."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.planning.plan import WorkUnit
from tasks.datasets.labels import Labels, Split
from tasks.encoders.base import Traits
from tasks.study.axes import AXES
from tasks.study.settings import Evaluation, is_zero_shot

# After each stage the driver reads the vectors again, so work units get a new stage only if they add a quarter.
_LEAST_GROWTH = 1.25

Stage = tuple[int, list[WorkUnit]]  # how many images are embedded by its end, and the work units that can then run


class Readers(NamedTuple):
    """Work `units` that read the same images, and an `(n,)` `mask` of those images."""

    units: list[WorkUnit]
    mask: NDArray[np.bool_]


def needs_patches(unit: WorkUnit, traits: Traits) -> bool:
    """Return whether a work unit needs image patch embeddings, which only the loaded model can supply."""
    return traits.zero_shot == "patches" and is_zero_shot(unit.cell.settings)


def readers_of(units: Iterable[WorkUnit], labels: Labels, traits: Traits) -> list[Readers]:
    """Group the work units of one subject by the images whose stored vectors they read."""
    groups: dict[Hashable, Readers] = {}
    for unit in units:
        settings, split_labels = unit.cell.settings, labels.at_seed(unit.cell.split_seed)
        splits = frozenset().union(*(_splits_read(unit, each, split_labels, traits) for each in unit.evaluations))
        key = splits, *(settings[name] for name, axis in AXES.items() if axis.selects or axis.repeats)
        if key not in groups:
            groups[key], selected = Readers([], np.zeros(len(labels.pairs), bool)), settings.select_images(labels)
            for split in splits:
                groups[key].mask[selected.rows(split)] = True
        groups[key].units.append(unit)
    return list(groups.values())


def rows_read(units: Iterable[WorkUnit], labels: Labels, traits: Traits) -> list[int]:
    """Return the rows of the images whose stored vectors any of one subject's work units reads."""
    return np.flatnonzero(np.any([group.mask for group in readers_of(units, labels, traits)], axis=0)).tolist()


def embedding_stages(groups: Sequence[Readers], keys: Sequence[str]) -> tuple[list[int], list[Stage]]:
    """Divide the images to embed into stages, so that the work units that lack the fewest can run first.

    Args:
        groups: The work units, grouped by the images that they lack.
        keys: Each image's key in the cache. Images with one key are embedded once.

    Returns:
        The rows to embed, in their order, and the stages.
    """
    rows, stages = dict[str, int](), list[Stage]()
    for units, mask in sorted(groups, key=lambda group: np.count_nonzero(group.mask)):
        for row in np.flatnonzero(mask).tolist():
            rows.setdefault(keys[row], row)
        is_new = not stages or len(rows) > _LEAST_GROWTH * stages[-1][0]
        stages.append((len(rows), list(units) if is_new else stages.pop()[1] + units))
    return list(rows.values()), stages


def _splits_read(unit: WorkUnit, evaluation: Evaluation, labels: Labels, traits: Traits) -> set[Split]:
    """Return the splits whose stored vectors one evaluation of a work unit reads."""
    settings, task, method = unit.cell.settings, evaluation.task_entry, evaluation.method_entry
    if not traits.has_vectors:
        return set()
    if not task.predicts:
        return {"train"}
    splits: set[Split] = set()
    # The paper's methods can be fitted on prompts alone. Another geometry takes its scale from the training images.
    from_prompts = settings["source"] == "texts" and method.in_paper and settings["geometry"] == traits.geometry
    if not from_prompts and (settings["feasibility"] or not is_zero_shot(settings)):
        splits.add("train")
    if needs_patches(unit, traits):
        return splits
    has_open_setting = any(settings.get(axis.name) is None for axis in method.hyperparameters)
    chooses = (task.predicts_pairs or has_open_setting) and task.can_choose(labels)  # with pairs, it chooses a bias
    if chooses or unit.cell.tuned or settings["feasibility"]:
        splits.add("val")
    return splits | {"test"}
